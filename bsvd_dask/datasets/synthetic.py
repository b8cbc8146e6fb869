"""Synthetic ratings from a planted low-rank model, with long-tailed activity and popularity.

    rating = clip(round(3.55 + b_u + b_i + p_u . q_i + noise), 1, 5)

The biases, the factors and the noise are Gaussian. Which pairs are rated does not depend on them.
"""

import numpy as np
import pandas as pd

from bsvd_dask import checks

# (n_users, n_items, n_ratings) of MovieLens 10M, of the Netflix Prize data, and of a large shop.
SHAPES = {
    "S10M": (69_878, 10_677, 10_000_000),
    "S100M": (480_189, 17_770, 100_000_000),
    "W50M": (5_000_000, 500_000, 50_000_000),
}
_RATINGS_AT_A_TIME = 2**18


def _capped_multinomial(
    weights: np.ndarray, total: int, cap: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw counts that add up to `total`, in proportion to `weights`.

    No count exceeds `cap`. None is 0, unless `total` is too small for that.
    """
    counts = np.full(len(weights), int(total >= len(weights)))
    while remaining := total - int(counts.sum()):
        uncapped = np.where(counts < cap, weights, 0)
        counts = np.minimum(counts + rng.multinomial(remaining, uncapped / uncapped.sum()), cap)
    return counts


def _draw_items(counts: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw `counts[u]` items for each user u, by weighted sampling without replacement.

    Returns a key `u * n_items + item` for each pair.
    """
    n_items = len(weights)
    cumulative = np.cumsum(weights / weights.sum())
    keys = np.empty(0, np.int64)
    missing = counts
    # Rejection sampling: draw with replacement, drop duplicates, and draw again what is missing.
    # That would take many rounds for heavy users, who rate much of the catalogue.
    heavy = counts > n_items // 20
    while (n_draws := np.where(heavy, 0, missing)).any():
        users = np.repeat(np.arange(len(counts)), n_draws)
        items = np.minimum(np.searchsorted(cumulative, rng.random(len(users))), n_items - 1)
        keys = np.concatenate([keys, np.sort(users * n_items + items)])
        keys.sort(kind="stable")
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        missing = counts - np.diff(np.searchsorted(keys, np.arange(len(counts) + 1) * n_items))
    drawn = [keys]
    # For those, take the items with the smallest Exp(1) / weight (Efraimidis and Spirakis 2006).
    for user in np.flatnonzero(heavy):
        times = rng.standard_exponential(n_items) / weights
        chosen = np.argpartition(times, counts[user] - 1)[: counts[user]]
        drawn.append(user * n_items + np.sort(chosen))  # that order would depend on the CPU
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
    "W50M" is a large shop, with ten ratings for each of 5 million users.
    """
    n_users = checks.whole("n_users", n_users, 1, 2**31 - 1)
    n_items = checks.whole("n_items", n_items, 1, 2**31 - 1)
    cells = n_users * n_items
    n = max(cells // 24, 1) if n_ratings is None else checks.whole("n_ratings", n_ratings, 1, cells)
    checks.whole("rank", rank, 0)
    checks.number("noise", noise, zero=True)
    rng = np.random.default_rng(checks.seed(random_state))
    counts = _capped_multinomial(rng.lognormal(0, 1.15, n_users), n, n_items, rng)
    popularity = rng.lognormal(0, 1.9, n_items)

    # Later factors matter less, as in real ratings. Factor f adds a variance in proportion to
    # 1 / f to p . q, whose standard deviation is 0.55 in all.
    shares = 1 / np.arange(1, rank + 1)
    deviations = (0.55**2 * shares / shares.sum()) ** 0.25
    p = (rng.normal(size=(n_users, rank)) * deviations).astype("f4")
    q = (rng.normal(size=(n_items, rank)) * deviations).astype("f4")
    user_bias, item_bias = rng.normal(0, 0.4, n_users), rng.normal(0, 0.4, n_items)

    rows = np.empty(n, [("user", "i4"), ("item", "i4"), ("rating", "f4")])
    indptr = np.append(0, counts.cumsum())
    first = 0
    while first < n_users:  # in batches of whole users, to bound the memory
        stop = int(np.searchsorted(indptr, indptr[first] + _RATINGS_AT_A_TIME, "right")) - 1
        stop = max(stop, first + 1)
        users, items = np.divmod(_draw_items(counts[first:stop], popularity, rng), n_items)
        users += first
        products = np.einsum("nk,nk->n", p[users], q[items])
        values = 3.55 + user_bias[users] + item_bias[items] + products
        values += rng.normal(0, noise, len(values))
        batch = rows[indptr[first] : indptr[stop]]
        batch["user"], batch["item"] = users, items
        batch["rating"] = values.round().clip(1, 5)
        first = stop
    order = rng.permutation(n)
    return pd.DataFrame(
        {name: rows[name][order] for name in ("user", "item", "rating")}, copy=False
    )
