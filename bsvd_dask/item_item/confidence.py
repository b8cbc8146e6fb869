"""Confidence weights (Hu, Koren and Volinsky 2008): how much a pair says about a user's taste.

A rating weighs more the higher it is. A pair's events weigh in proportion to their total up to one
full event, and with diminishing returns beyond it. They weigh less with their age.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_types import EventTypes

_MAX_HALVINGS = 20  # an old event fades no further, so that its weight never rounds to zero
_MAX_EVENTS = 1e12  # a greater total counts as this many events
_MAX_DEVIATIONS = 4  # an outlying rating counts as this far from the mean


def decay(times: np.ndarray, now: float, half_life: float) -> np.ndarray:
    """Return 2^(-age / half_life). A time after `now` has age 0, and a missing one is very old."""
    halvings = np.fmin((now - times) / half_life, _MAX_HALVINGS).clip(0)
    weights: np.ndarray = np.exp2(-halvings.astype(np.float32))
    return weights


class Confidence(NamedTuple):
    """Turns a matrix of ratings, or of events' totals with their latest times, into weights."""

    events: bool
    mean: float = 0.0  # of the ratings
    scale: float = 1.0  # their standard deviation
    now: float | None = None  # for events whose times are used: the present, in seconds
    half_life: float | None = None  # of an event's weight, in seconds
    types: EventTypes = EventTypes()  # of the events
    positions: bool = False  # whether the events' times only give their order

    def z_scores(self, ratings: np.ndarray) -> np.ndarray:
        """Return the ratings in standard deviations from their mean, without outliers."""
        with np.errstate(over="ignore"):
            z = (ratings - np.float32(self.mean)) / np.float32(self.scale)
        return np.clip(z, -_MAX_DEVIATIONS, _MAX_DEVIATIONS, out=z)

    def full_events(self, pairs: CSR) -> np.ndarray:
        """Return a new array with each total of events, as a signed number of full events."""
        with np.errstate(over="ignore"):
            numbers: np.ndarray = pairs.data / np.float32(self.types.unit or 1)
        return numbers.clip(-_MAX_EVENTS, _MAX_EVENTS, out=numbers)

    def _for_events(self, pairs: CSR, sizes: np.ndarray) -> np.ndarray:
        """Return the weights of `pairs` that have these numbers of full events, none negative."""
        weights: np.ndarray = np.sqrt(np.log2(1 + sizes.clip(1e-4)))
        # Below one event, the total is less than the curve. Files of 0.3.0 use the curve alone.
        np.minimum(weights, sizes if self.types.unit else (sizes > 0) * weights, out=weights)
        if self.now is not None and self.half_life is not None and pairs.times is not None:
            weights *= decay(pairs.times, self.now, self.half_life)
        return weights

    def strengths(self, pairs: CSR) -> np.ndarray | None:
        """Return how much each entry counts in degrees and popularity, or None if all count 1.

        That is from 0, for what is no event, to 1 for a rating or for one full event or more.
        """
        if not self.events or not len(pairs.data):
            return None
        if pairs.data.min() >= np.float32(self.types.unit or 1):
            return None
        if self.types.unit is None:
            return (pairs.data > 0).astype(np.float32)
        return self.full_events(pairs).clip(0, 1)

    def all_strengths(self, pairs: CSR) -> np.ndarray:
        """Return `strengths` as an array, even if all are 1."""
        strengths = self.strengths(pairs)
        return np.ones_like(pairs.data) if strengths is None else strengths

    def for_fitting(self, pairs: CSR) -> np.ndarray:
        """Return a new array with a float32 weight for each entry. What is no event gets 0."""
        if not self.events:
            return np.clip(0.7 + 0.3 * self.z_scores(pairs.data), 0.001, 1.1)
        return self._for_events(pairs, self.full_events(pairs).clip(0))

    def for_scoring(self, pairs: CSR) -> np.ndarray:
        """Return the weights of users' histories. A clear dislike gets a negative one."""
        if self.events and not self.types.negative:
            return self.for_fitting(pairs)
        if self.events:
            totals = self.full_events(pairs) * ((pairs.data > 0) | self.types.disliked(pairs))
            signed: np.ndarray = np.copysign(self._for_events(pairs, np.abs(totals)), totals)
            return signed
        z = self.z_scores(pairs.data)
        # The slope of `for_fitting`, doubled from 1.5 deviations below the mean, and with no floor.
        weights: np.ndarray = np.minimum(0.7 + 0.3 * z, 1.1) + 0.3 * np.minimum(z + 1.5, 0)
        return weights

    def liked(self, pairs: CSR) -> np.ndarray:
        """Mark the hits: events of the heaviest type, and ratings of the mean or more."""
        return self.types.hits(pairs) if self.events else pairs.data >= np.float32(self.mean)
