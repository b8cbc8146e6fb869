"""Users' time biases as a multilevel (nested random-effects) model, given the items' biases.

Each user is a tree: the user, then their periods, days, sessions and minutes, and at the bottom
their ratings. Every node adds a bias to the ratings below it. kernels/cpu/nested_ridge.py solves
such trees exactly. Ratings here are standardised. `item_bias` is the flattened (items, periods)
table of each item's static bias plus its bias in that period.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.row_values import RatingScale
from bsvd_dask.factors.time_bias import TimeBinning
from bsvd_dask.kernels.cpu.csr import residual_row_sums
from bsvd_dask.kernels.cpu.nested_ridge import LevelPenalties, solve_tree, to_children
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.kernels.memory import indptr_from_counts


@dataclass(frozen=True)
class TimeTrees:
    """The trees of some users, over their ratings within the training period in time order."""

    item_bins: np.ndarray  # for each rating: item * n_periods + period
    ratings: np.ndarray
    indptrs: list[np.ndarray]  # for each level from the users down: where a node's children start
    minutes: CSR  # users x minutes, with an entry and no data for each minute node

    @classmethod
    def of(cls, by_user: CSR, binning: TimeBinning, rating_scale: RatingScale) -> "TimeTrees":
        """Build the trees from a users x items matrix that has times."""
        assert by_user.times is not None
        within = (by_user.times >= binning.start) & (by_user.times <= binning.end)
        minutes = binning.minutes(by_user.times[within]).astype(np.uint32)
        by_user = by_user if within.all() else by_user.where(within)

        # Sort each user's ratings by minute.
        users, positions = by_user.rows, np.arange(len(minutes), dtype=np.uint32)
        shape = len(by_user), binning.n_periods * binning.period
        by_time = CSR.from_coo(shape, (users, minutes, positions))
        order, minutes = by_time.data.view(np.uint32), by_time.indices

        # From the minutes up, a node is a run of children that share a user and a bin. The width 0
        # stands for the root, whose bin is all time.
        indptrs: list[np.ndarray] = []
        owners, bins = users, minutes
        for child_width, width in pairwise((1, *binning.widths[::-1], 0)):
            bins = bins // np.uint32(width // child_width) if width else np.zeros_like(bins)
            starts_run = np.ones(len(bins) + 1, bool)
            starts_run[1:-1] = (bins[1:] != bins[:-1]) | (owners[1:] != owners[:-1])
            indptrs.insert(0, np.flatnonzero(starts_run))
            owners, bins = owners[starts_run[:-1]], bins[starts_run[:-1]]

        first_of_minute = indptrs[-1][:-1]
        minutes_per_user = bincount(users[first_of_minute], len(by_user))
        minute_nodes = CSR(
            indptr_from_counts(minutes_per_user), minutes[first_of_minute], np.empty(0, np.float32)
        )
        periods = minutes // np.uint32(binning.period)
        item_bins = by_user.indices[order] * np.int64(binning.n_periods) + periods
        centred = rating_scale.winsorise(by_user.data[order]) - np.float32(rating_scale.mean)
        return cls(item_bins, centred / np.float32(rating_scale.scale), indptrs, minute_nodes)

    def __sizeof__(self) -> int:  # Dask schedules by this size
        return sum(array.nbytes for array in (self.item_bins, self.ratings, *self.indptrs))

    def leaves(self, item_bias: np.ndarray) -> np.ndarray:
        """Return float32 (minutes, 2): the sum and the count of each minute's residuals."""
        indptr = self.indptrs[-1]
        sums = residual_row_sums(indptr, self.item_bins, self.ratings, item_bias)
        return np.stack([sums, np.diff(indptr)], axis=1, dtype=np.float32)

    def _solve(self, item_bias: np.ndarray, penalties: LevelPenalties) -> list[np.ndarray]:
        """For each level, each node's own bias plus those of its ancestors."""
        return solve_tree(self.leaves(item_bias), self.indptrs[:-1], penalties)

    def residuals(self, item_bias: np.ndarray, penalties: LevelPenalties) -> np.ndarray:
        """Return the ratings less all of their users' fitted biases."""
        by_minute = self._solve(item_bias, penalties)[-1]
        return self.ratings - to_children(by_minute, self.indptrs[-1])

    def user_bins(self, item_bias: np.ndarray, penalties: LevelPenalties, scale: float) -> CSR:
        """Return `TimeBias.user_bins` for these users. Their static bias is left out."""
        totals = self._solve(item_bias, penalties)
        # Repeat each level's totals down to the minutes. A level's own bias is then a difference.
        minute_indptr, by_minute = np.arange(len(totals[-1]) + 1), [totals[-1]]
        for level_totals, indptr in zip(totals[-2::-1], self.indptrs[-2::-1], strict=True):
            minute_indptr = minute_indptr[indptr]
            by_minute.insert(0, to_children(level_totals, minute_indptr))
        biases = [(own - parent) * np.float32(scale) for parent, own in pairwise(by_minute)]
        return CSR(self.minutes.indptr, self.minutes.indices, np.stack(biases, axis=1))
