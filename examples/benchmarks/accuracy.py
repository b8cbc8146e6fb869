"""Test RMSE and fit time of every method and every peer, each with its defaults."""

import warnings
from contextlib import suppress
from functools import partial

import libmf_peer
import numpy as np
import pandas as pd
from common import data_folder, header, in_child, real_sets, row, seconds, timed
from dask.system import CPU_COUNT

from bsvd_dask import BlockSVD
from bsvd_dask.errors import DivergenceError
from bsvd_dask.factors.methods.registry import SOLVERS


def ours(method, train, test):
    if SOLVERS[method].needs_times and "timestamp" not in train:
        return None
    model = BlockSVD(method=method, ranking=False, verbose=False)
    with suppress(DivergenceError):
        model.fit(train[:5000])  # load the kernels
    try:
        return timed(model.fit, train)[0], model.predict(test)
    except DivergenceError:
        return "diverges"


def surprise_svd(train, test):
    from surprise import SVD, Dataset, Reader

    reader, model = (
        Reader(rating_scale=(train.rating.min(), train.rating.max())),
        SVD(random_state=0),
    )
    rows = Dataset.load_from_df(train[["user", "item", "rating"]], reader).build_full_trainset()
    return timed(model.fit, rows)[0], [
        model.predict(*p).est for p in zip(test.user, test.item, strict=True)
    ]


def cmfrec(train, test):
    from cmfrec import CMF

    model, rows = CMF(verbose=False), train[["user", "item", "rating"]]
    took = timed(model.fit, rows.set_axis(["UserId", "ItemId", "Rating"], axis=1))[0]
    return took, model.predict(test.user.to_numpy(), test.item.to_numpy())


def myfm(train, test):
    from myfm import MyFMRegressor
    from sklearn.preprocessing import OneHotEncoder

    sides, model = ["user", "item"], MyFMRegressor(rank=16, random_seed=0)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(train[sides])
    options = {
        "n_iter": 100,
        "n_kept_samples": 95,
        "group_shapes": list(map(len, encoder.categories_)),
    }
    took = timed(
        model.fit, encoder.transform(train[sides]), train.rating.to_numpy("f8"), **options
    )[0]
    return took, model.predict(encoder.transform(test[sides]))


def libmf(k, penalty, train, test):
    return libmf_peer.train_and_predict(train, test, k, 20, CPU_COUNT, penalty)


ENTRANTS = {f"`{method}`": partial(ours, method) for method in SOLVERS} | {
    "myFM, rank 16, 100 sweeps": myfm,
    "LIBMF, k = 64, penalty 0.06": partial(libmf, 64, 0.06),
    "LIBMF": partial(libmf, 8, 0.1),
    "Surprise SVD": surprise_svd,
    "cmfrec": cmfrec,
}


def numbered(train, test):
    """Ids from 0, with those that only the test has last."""
    both = pd.concat([train, test])
    both = both.assign(**{side: pd.factorize(both[side])[0] for side in ("user", "item")})
    return both[: len(train)], both[len(train) :]


def run(entrant, train, test):
    warnings.simplefilter("ignore")
    result = ENTRANTS[entrant](*(train, test) if "`" in entrant else numbered(train, test))
    if not isinstance(result, tuple):
        return None, result or "no times"
    errors = np.clip(result[1], train.rating.min(), train.rating.max()) - test.rating
    return result[0], f"{np.sqrt(np.mean(np.square(errors, dtype=float))):.4f}"


if __name__ == "__main__":
    sets = {name: parts for name, *parts in real_sets(data_folder(__doc__))}
    timed_on = [name for name in ("ml-100k", "ml-1m") if name in sets]
    header("Method", *sets, *(f"Fit of {name}" for name in timed_on))
    for entrant in ENTRANTS:
        results = {name: in_child(run, entrant, *parts) for name, parts in sets.items()}
        times = (results[name][0] for name in timed_on)
        row(
            entrant,
            *(rmse for _, rmse in results.values()),
            *(seconds(t) if t else "" for t in times),
        )
