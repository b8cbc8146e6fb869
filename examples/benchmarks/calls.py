"""Every call from Python, on every shape, beside the fastest peer or a bound."""

import argparse
import copy
import os
import tempfile
import warnings
from pathlib import Path

import implicit
import libmf_peer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.sparse
from common import best_of, header, in_child, row, seconds, timed
from dask.system import CPU_COUNT
from shapes import SHAPES, numbered, shape
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD, load, read_ratings, write_report
from bsvd_dask.cli import main as command

SCORES = 4 * 10**8  # lists are for as many users or items as make this many scores


def arrow(path):
    table = pyarrow.csv.read_csv(path)
    return [table[side].dictionary_encode() for side in ("user", "item")]


def numpy_predict(model, pairs):
    users = pd.Index(model.user_ids_).get_indexer(pairs.user)
    items = pd.Index(model.item_ids_).get_indexer(pairs.item)
    scores = model.global_mean_ + model.user_bias_[users] + model.item_bias_[items]
    for start in range(0, len(pairs), 2**12):
        at = slice(start, start + 2**12)
        p, q = model.user_factors_[users[at]], model.item_factors_[items[at]]
        scores[at] += np.einsum("nk,nk->n", p, q)
    return scores.clip(1, 5)


def as_implicit(model):
    """`implicit`'s ALS with our factors and item biases, and our ratings as it takes them."""
    with threadpool_limits(1, "blas"):
        peer = implicit.als.AlternatingLeastSquares(model.user_factors_.shape[1] + 1)
    peer.user_factors = np.c_[model.user_factors_, np.ones(len(model.user_ids_), "f4")]
    peer.item_factors = np.c_[model.item_factors_, model.item_bias_]
    rated = model._model.users.rated
    return peer, scipy.sparse.csr_matrix(
        (rated.data, rated.indices, rated.indptr), model._model.shape
    )


def one_blas_thread(function, *args):
    """As `implicit` asks to be run."""
    with threadpool_limits(1, "blas"):
        return timed(function, *args)[0]


def fits(ratings, k, libmf):
    def fit(**options):
        return best_of(lambda: BlockSVD(k, verbose=False, **options).fit(ratings))

    plain, default = fit(ranking=False), fit()
    yield (
        "fit, no ranking",
        plain,
        libmf,
        "LIBMF, 20 epochs",
    )
    yield "fit", default, 1.6 * plain, "1.6 fits without ranking"
    compound = fit(method="compound")
    yield "fit compound", compound, 4 * default, "4 default fits"
    ratings = ratings.assign(
        timestamp=10**9 + np.random.default_rng(7).integers(0, 10**8, len(ratings))
    )
    yield "fit temporal", fit(method="temporal"), 2 * compound, "2 compound fits"
    return default


def reading(ratings, folder):
    path = folder / "ratings.csv"
    pyarrow.csv.write_csv(pa.table(ratings), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    yield "read", best_of(read_ratings, path), best_of(arrow, path), "Arrow, with ids encoded"
    held = read_ratings(ratings)
    yield "split", best_of(held.split), best_of(train_test_split, ratings), "scikit-learn"


def serving(model, test):
    bare = best_of(numpy_predict, model, test)
    yield "predict", best_of(model.predict, test), bare, "NumPy and pandas"
    yield "evaluate", best_of(model.evaluate, test), 2 * bare, "twice that"
    (peer, seen), count = as_implicit(model), SCORES // len(model.item_ids_)
    users, items = (np.arange(min(count, size)) for size in seen.shape)
    theirs = one_blas_thread(peer.recommend, users, seen[users], 10)
    for by in ("rating", "blend"):
        ours = best_of(lambda by=by: model.recommend(model.user_ids_[users], by=by))
        yield f"recommend by {by}", ours, theirs, "implicit"
    some = test[test.user.isin(model.user_ids_[users])]
    yield "evaluate lists", best_of(lambda: model.evaluate(some, n=10)), theirs, "implicit's lists"
    ours = best_of(lambda: model.similar_items(model.item_ids_[items], by="rating"))
    yield "similar by rating", ours, one_blas_thread(peer.similar_items, items), "implicit"
    return peer, seen


def learning(model, ratings, test, refit, peer, seen):
    users = np.arange(0, seen.shape[0], 100)
    new = numbered(ratings)[["user"]].assign(item=ratings.item, rating=ratings.rating)
    new = new[new.user % 100 == 0]
    new["user"] = "new" + new.user.astype(str) if ratings.user.dtype.kind != "i" else -1 - new.user
    theirs = one_blas_thread(
        peer.partial_fit_users, seen.shape[0] + np.arange(len(users)), seen[users]
    )
    yield "fold in 1% of users", best_of(lambda: copy.copy(model).fold_in(new)), theirs, "implicit"
    ours = best_of(lambda: copy.copy(model).update(test[: len(ratings) // 100]))
    yield "update by 1%", ours, refit / 5, "a fifth of a fit"


def files(model, test, folder):
    path, bare = folder / "model.bsvd", folder / "bare.npz"

    def save_bare():
        with bare.open("wb") as stream:
            np.savez(stream, **arrays)
            os.fsync(stream.fileno())

    ours, arrays = best_of(model.save, path), dict(np.load(path))
    yield "save", ours, best_of(save_bare), "NumPy's savez"
    yield "load", best_of(load, path), best_of(lambda: dict(np.load(bare))), "NumPy's load"
    table = pd.DataFrame(np.concatenate([model.user_factors_, model.item_factors_])).add_prefix("f")
    ours = best_of(command, ["export", str(path), "--out", str(folder / "ours.parquet")])
    yield "export", ours, best_of(table.to_parquet, folder / "bare.parquet"), "pandas' to_parquet"
    some = test[test.user.isin(model.user_ids_[: SCORES // len(model.item_ids_)])]
    yield "report", best_of(write_report, model, folder / "r.html", some), 3, "3 s"


def parts(ratings):
    tested = np.random.default_rng(7).random(len(ratings)) < 0.1
    return ratings[~tested], ratings[tested].sample(frac=1, random_state=7)


def timings(ratings, k, libmf, folder):
    train, test = parts(ratings)
    yield from reading(ratings, folder)
    refit = yield from fits(train, k, libmf)
    model = BlockSVD(k, verbose=False).fit(train)
    peer, seen = yield from serving(model, test)
    yield from learning(model, train, test, refit, peer, seen)
    yield from files(model, test, folder)


def time_libmf(name):
    """Apart from the other peers, since it hangs in a process that has used OpenMP."""
    ratings, k = shape(name)
    return libmf_peer.fit(numbered(parts(ratings)[0]), None, k, 20, CPU_COUNT)[0]


def measure(name, libmf):
    warnings.simplefilter("ignore")
    ratings, k = shape(name)
    with tempfile.TemporaryDirectory() as folder:
        list(timings(shape("small")[0][:5000], k, libmf, Path(folder)))  # load the kernels
        return list(timings(ratings, k, libmf, Path(folder)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    names = parser.parse_args().shapes
    results = {name: in_child(measure, name, time_libmf(name), start="spawn") for name in names}
    for some in (names[n : n + 6] for n in range(0, len(names), 6)):
        header("Call", "Against", *some)
        for cells in zip(*(results[name] for name in some), strict=True):
            figures = (f"{seconds(ours)} ({ours / peer:.2g})" for _, ours, peer, _ in cells)
            row(cells[0][0], cells[0][3], *figures)


if __name__ == "__main__":
    main()
