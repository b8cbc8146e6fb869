"""Synthetic inputs of awkward shapes, none of which any setting was chosen on."""

import numpy as np
import pandas as pd
from common import cached, synthetic

from bsvd_dask import datasets


def _made(users, items, ratings):
    return datasets.make_ratings(users, items, ratings, random_state=7)


def _plain():
    return _made(40_000, 8000, 3_000_000)


def _text():
    ratings = _plain()
    names = {"user": "A{:013X}".format, "item": "B0{:08X}".format}
    for side, name in names.items():
        ids = pd.Series([name(n * 2654435761 % 2**32) for n in range(ratings[side].max() + 1)])
        ratings[side] = ids.take(ratings[side]).array
    return ratings


def _two_each(n_users=5_000_000, n_items=20_000):
    rng = np.random.default_rng(7)
    first = (n_items * rng.random(n_users) ** 3).astype("i4")
    second = (first + 1 + ((n_items - 1) * rng.random(n_users) ** 3).astype("i4")) % n_items
    users, items = np.tile(np.arange(n_users, dtype="i4"), 2), np.append(first, second)
    values = 3.5 + rng.normal(0, 0.5, n_users)[users] + rng.normal(0, 0.5, n_items)[items]
    values = rng.normal(values, 0.8).round().clip(1, 5).astype("f4")
    return _shuffled(pd.DataFrame({"user": users, "item": items, "rating": values}))


def _shuffled(ratings):
    return ratings.sample(frac=1, random_state=7).reset_index(drop=True)


def _hit():
    ratings = _made(500_000, 8000, 2_500_000)
    return _shuffled(
        pd.concat([ratings, ratings.drop_duplicates("user").assign(item=np.int32(8000))])
    )


def _sorted():
    return _plain().sort_values(["user", "item"]).reset_index(drop=True)


# How to make each, and its number of factors.
SHAPES = {
    "small": (lambda: _made(1000, 1700, 100_000), 64),
    "S10M": (None, 64),
    "text ids": (_text, 64),
    "5M users": (_two_each, 64),
    "100 items": (lambda: _made(150_000, 100, 3_000_000), 64),
    "many items": (lambda: _made(10_000, 1_000_000, 3_000_000), 64),
    "one hit": (_hit, 64),
    "sorted": (_sorted, 64),
    **{f"k = {k}": (_plain, k) for k in (1, 100, 512)},
}


def shape(name):
    """The ratings of a shape, and its number of factors."""
    make, k = SHAPES[name]
    label = "plain" if make is _plain else name.replace(" ", "-")
    return synthetic(name) if make is None else cached(label, make), k


def with_times(ratings):
    """The ratings with random times over three years, in seconds."""
    times = 10**9 + np.random.default_rng(7).integers(0, 10**8, len(ratings))
    return ratings.assign(timestamp=times)


def numbered(ratings):
    """The ratings with ids that count from 0, as LIBMF needs them."""
    codes = {
        side: pd.factorize(ratings[side], sort=True)[0].astype("i4") for side in ("user", "item")
    }
    return ratings.assign(**codes)
