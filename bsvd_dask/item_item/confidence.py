"""Confidence weights (Hu, Koren and Volinsky 2008): how much a pair says about a user's taste.

A rating weighs more the higher it is. Events weigh more with their count, with diminishing returns,
and less with their age.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR

_MAX_HALVINGS = 20  # an old event fades no further, so that its weight never rounds to zero
_MAX_DEVIATIONS = 4  # an outlying rating counts as this far from the mean


def decay(times: np.ndarray, now: float, half_life: float) -> np.ndarray:
    """Return 2^(-age / half_life). A time after `now` has age 0, and a missing one is very old."""
    halvings = np.fmin((now - times) / half_life, _MAX_HALVINGS).clip(0)
    weights: np.ndarray = np.exp2(-halvings.astype(np.float32))
    return weights


class Confidence(NamedTuple):
    """Turns a matrix of ratings, or of event counts with their latest times, into weights."""

    events: bool
    mean: float = 0.0  # of the ratings
    scale: float = 1.0  # their standard deviation
    now: float | None = None  # for events whose times are used: the present, in seconds
    half_life: float | None = None  # of an event's weight, in seconds

    def _z_scores(self, ratings: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            z = (ratings - np.float32(self.mean)) / np.float32(self.scale)
        return np.clip(z, -_MAX_DEVIATIONS, _MAX_DEVIATIONS, out=z)

    def for_fitting(self, pairs: CSR) -> np.ndarray:
        """Return a new array with a positive float32 weight for each entry."""
        if not self.events:
            return np.clip(0.7 + 0.3 * self._z_scores(pairs.data), 0.001, 1.1)
        weights: np.ndarray = np.sqrt(np.log2(1 + pairs.data.clip(1e-4, 1e12)))
        if self.now is not None and self.half_life is not None and pairs.times is not None:
            weights *= decay(pairs.times, self.now, self.half_life)
        return weights

    def for_scoring(self, pairs: CSR) -> np.ndarray:
        """Return the weights of users' histories. A clear dislike gets a negative one."""
        if self.events:
            return self.for_fitting(pairs)
        z = self._z_scores(pairs.data)
        # The slope of `for_fitting`, doubled from 1.5 deviations below the mean, and with no floor.
        weights: np.ndarray = np.minimum(0.7 + 0.3 * z, 1.1) + 0.3 * np.minimum(z + 1.5, 0)
        return weights

    def liked(self, pairs: CSR) -> np.ndarray:
        """Mark the entries that are likes: every event, and ratings of the mean or more."""
        return pairs.data >= np.float32(0 if self.events else self.mean)
