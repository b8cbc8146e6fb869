"""The weightings of a history: how much each of its items counts, by its order and its age."""

from collections.abc import Sequence

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.confidence import Confidence, decay
from bsvd_dask.item_item.weights import Weighting
from bsvd_dask.kernels.dispatch import latest_baskets
from bsvd_dask.kernels.memory import full

_DEPTH = 12  # Earlier baskets have faded to nothing.
_FADING = np.append(0.7 ** np.arange(_DEPTH), 0).astype(np.float32)  # by the later baskets


def basket_weights(pairs: CSR, confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weightings `FADING` and `LAST` of entries that have these `confidence` weights.

    The items of a basket share its weight, so that their sum of squares is that of one item. A row
    without times is one basket.
    """
    times = np.zeros(len(confidence), like=confidence) if pairs.times is None else pairs.times
    ranks, sizes = latest_baskets(pairs.indptr, times, confidence != 0, _DEPTH)
    fading = np.asarray(_FADING, like=ranks).take(ranks)
    fading *= confidence
    fading /= np.sqrt(sizes, out=sizes)
    return fading, fading * (ranks == 0)


def weigh(
    pairs: CSR, confidence: Confidence, half_life: float | None, wanted: Sequence[Weighting]
) -> np.ndarray:
    """Return a row of float32 weights for each `wanted` weighting. `half_life` is for `YOUNG`."""
    plain = confidence.for_scoring(pairs)
    if len(wanted) == 1 and wanted[0] == Weighting.ALL:
        return plain[None]
    found = dict.fromkeys(wanted, plain)
    if Weighting.FREQUENT in wanted:
        found[Weighting.FREQUENT] = plain * np.abs(plain * plain * plain)
    if Weighting.FADING in wanted or Weighting.LAST in wanted:
        found[Weighting.FADING], found[Weighting.LAST] = basket_weights(pairs, plain)
    young = plain
    if max(wanted) >= Weighting.YOUNG and pairs.times is not None and half_life is not None:
        assert confidence.now is not None
        found[Weighting.YOUNG] = young = plain * decay(pairs.times, confidence.now, half_life)
    if Weighting.UNSEEN in wanted:
        found[Weighting.UNSEEN] = young.clip(0) * ~confidence.types.seen(pairs)
    return np.stack([found[each] for each in wanted])


def activity(pairs: CSR, now: float | None, half_life: float | None) -> np.ndarray:
    """Return how recent each row's latest entry is: 1 at `now` or without times, and fading."""
    if pairs.times is None or now is None or half_life is None:
        return full(len(pairs), 1, np.float32, pairs.indptr)
    return decay(pairs.reduce_rows(np.fmax, pairs.times, now), now, half_life)
