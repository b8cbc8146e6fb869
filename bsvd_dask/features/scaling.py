"""What the encoders learn of numbers: a spline's knots, and a vector's means and scales.

A model keeps these after `forget`, and encodes every row with them. So none is one id's own value,
and no single id can move them far.
"""

import numpy as np
import pyarrow.compute as pc
from sklearn.preprocessing import StandardScaler

from bsvd_dask.features.columns import MAX_LEVELS
from bsvd_dask.io.ids import Column

_N_KNOTS = 16
_MIN_SHARING = 5  # A value that fewer ids have is stored only roughly.
_STEPS_PER_SPREAD = 8  # Rough values are on a grid with at least so many steps in their spread.
_MAX_SAMPLED_ROWS = 2**12
_TAIL = 0.01


def _power_below(values: np.ndarray, base: float) -> np.ndarray:
    """Round positive values down to a power of `base`."""
    powers: np.ndarray = base ** np.floor(np.emath.logn(base, values))
    return powers


def _roughly(values: np.ndarray, spread: float = 0) -> np.ndarray:
    """Return the middle of each value's interval on a decimal grid.

    The grid keeps two significant digits, or more if it takes more to resolve a `spread`.
    """
    steps = np.where(values != 0, abs(values), spread or 1) / 10
    if spread:
        steps = np.minimum(steps, spread / _STEPS_PER_SPREAD)
    steps = _power_below(steps.clip(np.finfo(np.float32).tiny), 10.0)
    middles: np.ndarray = (np.floor(values / steps) + 0.5) * steps
    return middles


def learn_knots(numbers: np.ndarray, ids: Column) -> tuple[float, ...]:
    """Return the knots for a column of `numbers`: its few levels, or else its quantiles.

    Each id counts once, with its median. The lowest and the highest id do not count.
    """
    filled = np.isfinite(numbers)
    numbers, codes = numbers[filled], ids.codes[filled]
    if len(ids.codes) > len(ids.ids):
        counts = np.unique(codes, return_counts=True)[1]
        numbers = numbers[np.lexsort((numbers, codes))][counts.cumsum() - 1 - counts // 2]
    numbers = np.sort(numbers)
    inner = numbers[1:-1] if len(numbers) > 3 else numbers
    knots = np.unique(inner)
    low, high = np.quantile(knots, [0.25, 0.75], method="nearest")
    if len(knots) > MAX_LEVELS:
        knots = np.quantile(inner, np.linspace(0, 1, _N_KNOTS), method="nearest")
    sharing = np.searchsorted(numbers, knots, "right") - np.searchsorted(numbers, knots)
    knots = np.where(sharing < _MIN_SHARING, _roughly(knots, high - low), knots)
    return tuple(np.unique(knots).tolist())


def _without_outliers(vectors: np.ndarray, ids: Column) -> np.ndarray:
    """Make a gap of each value that is further outside its dimension's bulk than that is wide."""
    by_id = np.argsort(pc.rank(ids.ids).to_numpy()[ids.codes], kind="stable")
    sample = np.sort(vectors[by_id[:: len(by_id) // _MAX_SAMPLED_ROWS + 1]], axis=0)  # NaN last
    counts = np.isfinite(sample).sum(axis=0)
    cut, dimensions = np.ceil(_TAIL * counts).astype(int) * (counts > 3), np.arange(len(counts))
    low, high = sample[cut, dimensions], sample[counts - 1 - cut, dimensions]
    return np.where((vectors < 2 * low - high) | (vectors > 2 * high - low), np.nan, vectors)


def learn_scaling(vectors: np.ndarray, ids: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale of each dimension. `vectors` has NaN for gaps.

    Both are rounded, since an exact mean and the other rows would give a forgotten row away.
    """
    with np.errstate(invalid="ignore", divide="ignore"):  # a dimension may be all gaps
        scaler = StandardScaler().fit(_without_outliers(vectors, ids))
    means, scales = np.nan_to_num(scaler.mean_), _roughly(np.nan_to_num(scaler.scale_, nan=1))
    steps = _power_below(scales / _STEPS_PER_SPREAD, 2.0)
    is_shared = scaler.n_samples_seen_ >= _MIN_SHARING
    return np.where(is_shared, np.round(means / steps) * steps, _roughly(means)), scales
