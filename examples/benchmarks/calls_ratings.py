"""The timings of calls.py for reading, fitting, predicting, updating and files."""

import copy
import os

import implicit
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.sparse
from common import best_of, timed
from shapes import numbered, with_times
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD, load, read_ratings, write_report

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


def on_a_copy(model, method, *args, **options):
    """The seconds that a call which changes the model takes."""
    return best_of(lambda: getattr(copy.copy(model), method)(*args, **options))


def fits(ratings, k, libmf):
    plain = best_of(BlockSVD(k, verbose=False, ranking=False).fit, ratings)
    yield "fit, no ranking", plain, libmf, "LIBMF, 20 epochs"
    model = BlockSVD(k, verbose=False)
    default = best_of(model.fit, ratings)
    yield "fit", default, libmf, "the same"
    return model, default


def reading(ratings, folder):
    path = folder / "ratings.csv"
    pyarrow.csv.write_csv(pa.table(ratings), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    yield "read", best_of(read_ratings, path), best_of(arrow, path), "Arrow, with ids encoded"
    held = read_ratings(ratings)
    yield "split", best_of(held.split), best_of(train_test_split, ratings), "scikit-learn"
    ratings = with_times(ratings)
    held, cut = read_ratings(ratings), int(ratings.timestamp.quantile(0.8))

    def by_mask():
        late = ratings.timestamp >= cut
        return [(part, part.user.nunique()) for part in (ratings[~late], ratings[late])]

    yield "split at a time", best_of(lambda: held.split(at=cut)), best_of(by_mask), "pandas"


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
    yield "fold in 1% of users", on_a_copy(model, "fold_in", new), theirs, "implicit"
    day = test[: len(ratings) // 100]
    yield "update by 1%", on_a_copy(model, "update", day), refit / 5, "a fifth of a fit"
    one = new[new.user == new.user.iloc[0]]
    theirs = one_blas_thread(peer.partial_fit_users, [len(peer.user_factors)], seen[:1])
    yield (
        "fold in one user",
        on_a_copy(model, "fold_in", one),
        max(theirs, 0.005),
        "implicit, or 5 ms",
    )
    yield "forget one user", on_a_copy(model, "forget", model.user_ids_[:1]), refit, "a fit"
    yield "mark_seen of 1%", on_a_copy(model, "mark_seen", day), refit / 20, "a twentieth of a fit"


def files(model, test, folder):
    path, bare = folder / "model.bsvd", folder / "bare.npz"

    def save_bare():
        with bare.open("wb") as stream:
            np.savez(stream, **arrays)
            os.fsync(stream.fileno())

    ours, arrays = best_of(model.save, path), dict(np.load(path))
    yield "save", ours, best_of(save_bare), "NumPy's savez"
    theirs = best_of(lambda: dict(np.load(bare)))
    yield "load", best_of(load, path), theirs, "NumPy's load"
    yield "load, mapped", best_of(lambda: load(path, mmap=True)), theirs, "the same"
    ours = best_of(lambda: model.export(folder / "lists.npz", lists=True))
    arrays = dict(np.load(folder / "lists.npz"))
    yield "export lists", ours, 3 * best_of(save_bare), "3 savez of its arrays"
    arrays.clear()
    ours = best_of(lambda: model.predict(test, out=folder / "ours.parquet"))

    def predict_bare():
        test.assign(rating=numpy_predict(model, test)).to_parquet(folder / "bare.parquet")

    yield "predict to a file", ours, best_of(predict_bare), "NumPy and pandas"
    table = pd.DataFrame(np.concatenate([model.user_factors_, model.item_factors_])).add_prefix("f")
    ours = best_of(model.export, folder / "ours.parquet")
    yield "export", ours, best_of(table.to_parquet, folder / "bare.parquet"), "pandas' to_parquet"
    some = test[test.user.isin(model.user_ids_[: SCORES // len(model.item_ids_)])]
    yield "report", best_of(write_report, model, folder / "r.html", some), 3, "3 s"
