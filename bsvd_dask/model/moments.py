"""The time terms of some users, given those of the items.

A user's terms nest: a minute in a sitting in a day in a period in all time. Values here are
standardised, and `items` has a bias plus a term for each item and period, end to end.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bsvd_dask.kernels.sorting import tally
from bsvd_dask.kernels.spans import edges_of, sum_spans
from bsvd_dask.kernels.trees import Ridges, solve_tree, to_children
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Units
from bsvd_dask.model.timeline import Clock


@dataclass(frozen=True)
class Forest:
    """A tree for each user, over their ratings within the training period, in the order of time."""

    cells: np.ndarray  # of each rating: item * periods + period
    values: np.ndarray
    edges: list[np.ndarray]  # as in trees.py; the children of the last level are ratings
    minutes: Lists  # the leaves

    @classmethod
    def of(cls, lists: Lists, clock: Clock, units: Units) -> "Forest":
        assert lists.times is not None
        within = (lists.times >= clock.start) & (lists.times <= clock.end)
        minutes = clock.minutes(lists.times[within]).astype(np.uint32)
        lists = lists if within.all() else lists.where(within)
        users, positions = lists.rows, np.arange(len(minutes), dtype=np.uint32)
        by_time = Lists.group(
            (len(lists), clock.n_periods * clock.period), (users, minutes, positions)
        )
        order, minutes = by_time.values.view(np.uint32), by_time.others

        # Each level's nodes are the runs of the level below that share a user and a span.
        edges: list[np.ndarray] = []
        own, spans = users, minutes
        for below, width in pairwise((1, *clock.widths[::-1], 0)):
            spans = spans // np.uint32(width // below) if width else np.zeros_like(spans)
            new = np.ones(len(spans) + 1, bool)
            new[1:-1] = (spans[1:] != spans[:-1]) | (own[1:] != own[:-1])
            edges.insert(0, np.flatnonzero(new))
            own, spans = own[new[:-1]], spans[new[:-1]]
        firsts = edges[-1][:-1]
        leaves = Lists(
            edges_of(tally(users[firsts], len(lists))), minutes[firsts], np.empty(0, "f4")
        )
        cells = lists.others[order] * np.int64(clock.n_periods) + minutes // np.uint32(clock.period)
        values = units.pulled_in(lists.values[order]) - np.float32(units.mean)
        return cls(cells, values / np.float32(units.scale), edges, leaves)

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return sum(part.nbytes for part in (self.cells, self.values, *self.edges))

    def tree(self, items: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The leaves, with what `items` leaves of their ratings, and the edges above them."""
        sums = sum_spans(self.edges[-1], self.cells, self.values, items)
        return np.stack([sums, np.diff(self.edges[-1])], axis=1, dtype=np.float32), self.edges[:-1]

    def residuals(self, items: np.ndarray, ridges: Ridges) -> np.ndarray:
        """The ratings less their users' terms."""
        return self.values - to_children(solve_tree(*self.tree(items), ridges)[-1], self.edges[-1])

    def moments(self, items: np.ndarray, ridges: Ridges, scale: float) -> Lists:
        """The four terms of each minute, in rating units. The user's own bias is left out."""
        totals = solve_tree(*self.tree(items), ridges)
        starts, columns = np.arange(len(totals[-1]) + 1), [totals[-1]]
        for total, edges in zip(totals[-2::-1], self.edges[-2::-1], strict=True):
            columns.insert(0, to_children(total, starts := starts[edges]))
        terms = [(own - above) * np.float32(scale) for above, own in pairwise(columns)]
        return Lists(self.minutes.edges, self.minutes.others, np.stack(terms, axis=1))
