"""What `fold_in`, `update`, `tune` and, on a cut by time, time terms do to the test RMSE."""

import copy

import numpy as np
import pandas as pd
from common import data_folder, header, real_sets, row, seconds, timed

from bsvd_dask import BlockSVD, read_ratings, tune


def fit(method, train):
    return BlockSVD(method=method, verbose=False).fit(train)


def new_ratings(method, train, test):
    rng, full = np.random.default_rng(0), fit(method, train)
    late = rng.permutation(train.user.unique())[: train.user.nunique() // 10]
    is_late, new, old = (
        train.user.isin(late),
        test[test.user.isin(late)],
        test[~test.user.isin(late)],
    )
    model = fit(method, train[~is_late])
    copy.copy(model).fold_in(train[is_late][:100])  # load the kernels
    took = timed(model.fold_in, train[is_late])[0]
    gaps = [full.score(new) - model.score(new)]
    # A fifth of the ratings comes in ten days: all those of the late users, and some of others'.
    lots = np.where(is_late, rng.uniform(0, 1 / 9, len(train)), rng.random(len(train)))
    days = np.argsort(np.argsort(lots)) * 50 // len(train)
    model = fit(method, train[days >= 10])
    for day in range(10):
        model.update(train[days == day])
    gaps += [full.score(part) - model.score(part) for part in (old, new)]
    row(f"`{method}`", seconds(took / len(late)), *(f"{gap:+.4f}" for gap in gaps))


if __name__ == "__main__":
    sets = {name: parts for name, *parts in real_sets(data_folder(__doc__))}
    header(
        "Method", "Fold-in, per user", "Folded users", "Updates, old users", "Updates, new users"
    )
    for method in ("biased", "compound") if "ml-1m" in sets else ():
        new_ratings(method, *sets["ml-1m"])
    header(
        "Set", "`tune`", "Its RMSE less the default's", "Cut by time: `temporal` less `compound`"
    )
    for name, (train, test) in sets.items():
        took, (model, _) = timed(tune, BlockSVD(verbose=False), train)
        gain, by_time = fit("biased", train).score(test) - model.score(test), "no times"
        if "timestamp" in train:
            early, late = read_ratings(pd.concat([train, test])).split(by="time")
            by_time = (
                f"{fit('compound', early).score(late) - fit('temporal', early).score(late):+.4f}"
            )
        row(name, seconds(took), f"{gain:+.4f}", by_time)
