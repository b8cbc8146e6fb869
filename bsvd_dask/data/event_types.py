"""What the events of a pair mean, given their types and their signs.

An event's *value* is its count times its type's weight, where the heaviest type weighs 1. A pair's
*total* is the sum of its events' values. In a `CSR` of a log with types, bit n of `types` says that
the pair has an event of the n-th type.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.io.options import Reading
from bsvd_dask.kernels.dispatch import find_entries, reduce_segments
from bsvd_dask.kernels.memory import full


class EventTypes(NamedTuple):
    """A log's types of event. Without `weights`, all its events are of one type.

    Rows and pairs that carry no types are of the heaviest type.
    """

    weights: tuple[tuple[str, float], ...] = ()  # as in `Reading`, but the heaviest is 1
    seen_types: tuple[str, ...] | None = None  # None is all
    # The total that counts as one full event. It is None before a fit, and in files of 0.3.0.
    unit: float | None = None

    @classmethod
    def of(cls, reading: Reading | None, unit: float | None = None) -> "EventTypes":
        """Return the types of a source that was read in this way."""
        if reading is None or not reading.event_weights:
            return cls(unit=unit)
        weights = dict(reading.event_weights)
        heaviest = max(weights.values())
        ratios = tuple((name, float(np.float32(w / heaviest))) for name, w in weights.items())
        return cls(ratios, reading.seen_events, unit)

    @property
    def heaviest(self) -> list[str]:
        """The types that have the greatest weight."""
        return [name for name, weight in self.weights if weight == 1]

    @property
    def negative(self) -> list[str]:
        """The types that have a negative weight."""
        return [name for name, weight in self.weights if weight < 0]

    def bits(self, names: Collection[str]) -> np.uint32:
        """Return the bit mask of some types."""
        return np.uint32(sum(1 << n for n, (name, _) in enumerate(self.weights) if name in names))

    def weighed(self, events: RatingColumns) -> RatingColumns:
        """Return `events` with their values in place of counts, and with bit masks for types.

        A value is negative if the count or the weight is, as logs may mark a refund in both ways.
        """
        if not self.weights or (events.types is not None and events.types.dtype == np.uint32):
            return events
        if events.types is None:
            heaviest = self.bits(self.heaviest[:1])
            return events._replace(types=full(events.size, heaviest, np.uint32, events.items))
        by_type = np.asarray([weight for _, weight in self.weights], np.float32, like=events.types)
        weights = by_type[events.types]
        values = np.where(weights < 0, np.abs(events.ratings), events.ratings) * weights
        return events._replace(ratings=values, types=np.uint32(1) << events.types.astype(np.uint32))

    def _greatest_weights(self, pairs: CSR) -> np.ndarray:
        """Return the greatest absolute weight among each entry's types."""
        weights = np.zeros_like(pairs.data)
        for name, weight in self.weights:
            np.maximum(weights, self.has(pairs, [name]) * np.float32(abs(weight)), out=weights)
        return weights

    def totals(self, events: CSR) -> CSR:
        """Add up each pair's `events`, which may be totals themselves.

        A pair has the latest time of its weightiest events, so a view does not renew a purchase.
        """
        pairs = events.sum_duplicates()
        if pairs is events or events.times is None or events.types is None:
            return pairs
        starts, _ = find_entries(events.indptr, events.indices, pairs.rows, pairs.indices)
        sizes = np.diff(np.concatenate([starts, events.indptr[-1:]]))
        greatest = np.repeat(self._greatest_weights(pairs), sizes)
        times = np.where(self._greatest_weights(events) == greatest, events.times, np.nan)
        return CSR(*pairs.triple, reduce_segments(times, starts, np.fmax), pairs.types)

    # Each of these returns a mask of the entries of `pairs`.

    def has(self, pairs: CSR, names: Collection[str]) -> np.ndarray:
        """Mark the pairs that have an event of one of the types `names`."""
        if pairs.types is None:
            has_all = not self.weights or self.heaviest[0] in names
            return full(len(pairs.indices), has_all, bool, pairs.indices)
        marks: np.ndarray = (pairs.types & self.bits(names)) != 0
        return marks

    def seen(self, pairs: CSR) -> np.ndarray:
        """Mark the pairs whose item counts as seen, whatever their total."""
        return self.has(pairs, dict(self.weights) if self.seen_types is None else self.seen_types)

    def never_listed(self, pairs: CSR) -> np.ndarray:
        """Mark the pairs whose item stays out of the user's lists, even where seen ones do not."""
        return pairs.data < 0

    def disliked(self, pairs: CSR) -> np.ndarray:
        """Mark the pairs that push similar items down.

        Negative counts alone do not, since they may return a purchase that is older than the log.
        """
        if not self.negative:
            return np.zeros(len(pairs.indices), bool, like=pairs.indices)
        marks: np.ndarray = (pairs.data < 0) & self.has(pairs, self.negative)
        return marks

    def hits(self, pairs: CSR) -> np.ndarray:
        """Mark the pairs that have a positive total, and an event of the heaviest type."""
        marks: np.ndarray = (pairs.data > 0) & self.has(pairs, self.heaviest)
        return marks

    def excluded(self, pairs: CSR, *, exclude_seen: bool) -> CSR:
        """Return the pairs to leave out of lists, without their times and types."""
        plain = CSR(*pairs.triple)
        if exclude_seen and self.seen_types is None:
            return plain
        marks = self.never_listed(pairs)
        return plain.where(marks | self.seen(pairs) if exclude_seen else marks)
