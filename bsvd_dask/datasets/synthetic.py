"""Generated ratings, with the shape of real ones."""

import numpy as np
import pandas as pd

from bsvd_dask import checks

SHAPES = {"S10M": (69_878, 10_677, 10_000_000), "S100M": (480_189, 17_770, 100_000_000)}
_BATCH = 2**18


def _share_out(weights: np.ndarray, total: int, cap: int, rng: np.random.Generator) -> np.ndarray:
    """Counts by `weights` that add up to `total`: none over `cap` and, if possible, none 0."""
    counts = np.full(len(weights), int(total >= len(weights)))
    while left := total - int(counts.sum()):
        room = np.where(counts < cap, weights, 0)
        counts = np.minimum(counts + rng.multinomial(left, room / room.sum()), cap)
    return counts


def _draw_items(counts: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Distinct items for each of some users, by weight, as sorted keys `user * n_items + item`."""
    n_items, cumulative = len(weights), np.cumsum(weights / weights.sum())
    keys, wanted = np.empty(0, np.int64), counts
    # Drawing again for those who drew an item twice is quick, except for the busiest users.
    busy = counts > n_items // 20
    while (short := np.where(busy, 0, wanted)).any():
        users = np.repeat(np.arange(len(counts)), short)
        items = np.minimum(np.searchsorted(cumulative, rng.random(len(users))), n_items - 1)
        keys = np.concatenate([keys, np.sort(users * n_items + items)])
        keys.sort(kind="stable")
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        wanted = counts - np.diff(np.searchsorted(keys, np.arange(len(counts) + 1) * n_items))
    drawn = [keys]
    for user in np.flatnonzero(busy):  # the first to finish an exponential race
        times = rng.standard_exponential(n_items) / weights
        drawn.append(user * n_items + np.argpartition(times, counts[user] - 1)[: counts[user]])
    return np.concatenate(drawn)


def make_ratings(
    n_users: int = 6_000,
    n_items: int = 4_000,
    n_ratings: int | None = None,
    *,
    rank: int = 24,
    noise: float = 0.72,
    random_state: int = 0,
) -> pd.DataFrame:
    """Generate ratings of 1 to 5 stars, as the columns user, item and rating.

    Pairs are distinct and in shuffled order. User activity and item popularity are log-normal,
    with sigmas of 1.15 and 1.9. A rating is a planted model of biases and `rank` factors, plus
    Gaussian `noise`, rounded. Without `n_ratings`, one cell in 24 is rated.

    `make_ratings(*SHAPES["S10M"])` has the shape of MovieLens 10M, and "S100M" that of Netflix.
    """
    cells = checks.whole("n_users", n_users, 1, 2**31 - 1) * checks.whole(
        "n_items", n_items, 1, 2**31 - 1
    )
    n = max(cells // 24, 1) if n_ratings is None else checks.whole("n_ratings", n_ratings, 1, cells)
    checks.whole("rank", rank, 0)
    checks.number("noise", noise, zero=True)
    rng = np.random.default_rng(checks.seed(random_state))
    counts = _share_out(rng.lognormal(0, 1.15, n_users), n, n_items, rng)
    popularity = rng.lognormal(0, 1.9, n_items)

    # Later factors matter less, as in real ratings. Together they have a deviation of 0.55.
    strength = 1 / np.arange(1, rank + 1)
    strength = (0.55**2 * strength / strength.sum()) ** 0.25
    p, q = ((rng.normal(size=(size, rank)) * strength).astype("f4") for size in (n_users, n_items))
    user_bias, item_bias = rng.normal(0, 0.4, n_users), rng.normal(0, 0.4, n_items)

    rows = np.empty(n, [("user", "i4"), ("item", "i4"), ("rating", "f4")])
    edges, first = np.append(0, counts.cumsum()), 0
    while first < n_users:
        stop = max(int(np.searchsorted(edges, edges[first] + _BATCH, "right")) - 1, first + 1)
        users, items = np.divmod(_draw_items(counts[first:stop], popularity, rng), n_items)
        users += first
        values = (
            3.55 + user_bias[users] + item_bias[items] + np.einsum("nk,nk->n", p[users], q[items])
        )
        values += rng.normal(0, noise, len(values))
        batch = rows[edges[first] : edges[stop]]
        batch["user"], batch["item"], batch["rating"] = users, items, values.round().clip(1, 5)
        first = stop
    order = rng.permutation(n)
    return pd.DataFrame(
        {name: rows[name][order] for name in ("user", "item", "rating")}, copy=False
    )
