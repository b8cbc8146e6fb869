"""What the order of events tells of each item: its trends, and how often it is taken again.

A trend is the item's share of recent events over its share of all events, so it is 1 for an item
that keeps pace with all items. The first trend counts each user's last baskets, which needs only an
order. With real times, three more decay exponentially with an event's age. A user counts once for
an item, at their latest time, so that nobody can push one by repeating it.

A repeat rate is likewise the item's share of repeated events over its share of all users.
"""

from typing import TypedDict

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import Period
from bsvd_dask.item_item.confidence import Confidence, decay
from bsvd_dask.kernels.dispatch import column_sums, latest_baskets

HALF_LIFE_SHARE = 1 / 24  # of the log's length. Each further trend has a quarter of the one before.
_PRIOR = 8  # Each item counts as having this many more users, who are like those of all items.
_HALVED = np.append(0.5 ** np.arange(8), 0).astype(np.float32)  # by the user's later baskets
_MOST_REPEATS = 8  # More events of one pair count as this many.
_NEGLIGIBLE = np.float32(2**-20)  # Powers of smaller weights would be slow subnormal numbers.


def trend_sums(
    pairs: CSR, n_items: int, confidence: Confidence, period: Period | None, half_life: float | None
) -> np.ndarray:
    """Return each item's number of users: plain, by their repeats, and by each trend's weights.

    The sums of several matrices add up. With a `period`, ages count from its end, and only the
    pairs from its lowest time to just before its horizon count.
    """
    assert pairs.times is not None
    weights = np.empty((3 if period is None else 6, len(pairs.times)), np.float32, like=pairs.times)
    weights[0] = confidence.all_strengths(pairs)
    if period is not None and half_life is not None:
        weights[0] *= ~((pairs.times < period.lowest) | (pairs.times >= period.horizon))
        weights[3] = decay(pairs.times, period.end, half_life)
        for row in 4, 5:
            np.square(np.square(np.maximum(weights[row - 1], _NEGLIGIBLE)), out=weights[row])
    np.log2(confidence.full_events(pairs).clip(1, _MOST_REPEATS), out=weights[1])
    later_baskets, _ = latest_baskets(pairs.indptr, pairs.times, weights[0] > 0, len(_HALVED) - 1)
    weights[2] = np.asarray(_HALVED, like=weights).take(later_baskets)
    weights[1:] *= weights[0]
    return column_sums(pairs.indices, weights, n_items)


class Trends(TypedDict):
    """Two fields of a `ListModel`."""

    repeat_rates: np.ndarray
    trends: np.ndarray


def trends_from(sums: np.ndarray) -> Trends:
    """Return the items' repeat rates and trends, from the `trend_sums` of all pairs."""
    counts, weighted = np.hsplit(sums.clip(0), [1])
    weighted = weighted * (counts.sum() / weighted.sum(axis=0).clip(1e-30))
    ratios = ((weighted + _PRIOR) / (counts + _PRIOR)).astype(np.float32)
    return Trends(repeat_rates=ratios[:, 0].copy(), trends=ratios[:, 1:].copy())
