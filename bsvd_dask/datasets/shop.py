"""A synthetic shop's event log, with tastes, a long tail, seasons and repeat purchases."""

import numpy as np
import pandas as pd

from bsvd_dask import checks

_START = np.datetime64("2024-01-01T00:00:00")
_WEEKS = 26
_SECONDS_A_WEEK = 7 * 86400
_ITEMS_PER_CATEGORY = 25
_FAVOURITE_SHARES = (0.55, 0.3)  # of a user's events. The others are in any category
_SEASONAL_SHARE = 0.3  # of the items
_SEASON_WEEKS = 3  # the standard deviation of a seasonal item's demand around its peak


def make_events(
    n_users: int = 2_000, n_items: int = 500, n_events: int = 40_000, *, random_state: int = 0
) -> pd.DataFrame:
    """Generate 26 weeks of purchases from 1 January 2024, as the columns user, item and timestamp.

    The rows are in the order of time, and a pair may repeat. Items 0 to 24 are one category, 25 to
    49 the next, and so on. Each user buys mostly from two categories. User activity and item
    popularity are log-normal, and three items in ten sell only in their season.
    """
    n_users = checks.whole("n_users", n_users, 1, 2**31 - 1)
    n_items = checks.whole("n_items", n_items, 1, 2**31 - 1)
    n_events = checks.whole("n_events", n_events, 1)
    rng = np.random.default_rng(checks.seed(random_state))

    activity = rng.lognormal(0, 0.8, n_users)
    users = rng.choice(n_users, n_events, p=activity / activity.sum())
    seconds = np.sort(rng.integers(_WEEKS * _SECONDS_A_WEEK, size=n_events))
    firsts = np.arange(0, n_items, _ITEMS_PER_CATEGORY)  # each category's first item
    favourites = rng.integers(len(firsts), size=(n_users, len(_FAVOURITE_SHARES)))
    options = np.column_stack([favourites[users], rng.integers(len(firsts), size=n_events)])
    chosen = rng.choice(3, n_events, p=[*_FAVOURITE_SHARES, 1 - sum(_FAVOURITE_SHARES)])
    categories = options[np.arange(n_events), chosen]

    popularity = rng.lognormal(0, 1, n_items)
    is_seasonal, peaks = rng.random(n_items) < _SEASONAL_SHARE, rng.uniform(0, _WEEKS, n_items)
    category_of_item = np.arange(n_items) // _ITEMS_PER_CATEGORY
    items = np.empty(n_events, np.int64)
    for week in range(_WEEKS):
        season = 4 * np.exp(-0.5 * ((week - peaks) / _SEASON_WEEKS) ** 2)
        demand = popularity * np.where(is_seasonal, season, 1)
        # Each category's shares sum to 1, so category c spans c to c + 1 of the cumulative sum.
        cumulative = np.cumsum(demand / np.add.reduceat(demand, firsts)[category_of_item])
        rows = np.flatnonzero(seconds // _SECONDS_A_WEEK == week)
        items[rows] = np.searchsorted(cumulative[:-1], categories[rows] + rng.random(len(rows)))
    times = _START + seconds.astype("timedelta64[s]")
    return pd.DataFrame({"user": users, "item": items, "timestamp": times})
