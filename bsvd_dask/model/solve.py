"""The rows of one side, by ridge regression on their ratings while the other side stands still."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.products import EQUAL, Liking, sum_lists
from bsvd_dask.kernels.ridge import solve_ridges
from bsvd_dask.kernels.rows import as_table, new_table
from bsvd_dask.kernels.spans import sum_spans
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import BASELINE_RIDGE, Model, Ridge

TO_THE_END = 50  # steps; a regression converges in fewer
FARTHEST = 5  # deviations from the mean, to which a rating is pulled in
_TYPICAL_SQUARE = 0.03  # of a factor, for the preconditioner


class Solved(NamedTuple):
    """Some rows' values, in rating units."""

    factors: np.ndarray
    bias: np.ndarray
    baseline_bias: np.ndarray


def sum_rows(lists: Lists, table: np.ndarray, liking: Liking = EQUAL) -> np.ndarray:
    """For each list, the weighted sum of its rows of `table`."""
    return sum_lists(lists.edges, lists.others, lists.values, table, liking)


@dataclass(frozen=True)
class Solver:
    """What the regressions need of a model. They run on ratings of deviation 1."""

    features: np.ndarray  # of the other side's rows: factors, 1 and the bias
    weights: np.ndarray | None
    baseline_bias: np.ndarray
    k: int
    ridge: Ridge
    offset: float
    mean: float
    scale: float

    @classmethod
    def of(cls, model: Model, axis: int, others: np.ndarray | slice = slice(None)) -> "Solver":
        """The solver for the side `axis`. Its lists count within `others`."""
        other, k = model.sides[1 - axis], model.users.factors.shape[1]
        features = as_table(other.factors[others], 1.0, other.bias[others] / model.scale)
        features[:, :k] /= model.scale**0.5
        weights = None if other.weights is None else as_table(other.weights[others], 0.0)
        numbers = model.ridges[axis], model.offset, model.mean, model.scale
        return cls(features, weights, other.baseline_bias[others], k, *numbers)

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.features.nbytes * (1 + (self.weights is not None))

    def _anchors(self, lists: Lists) -> np.ndarray:
        k = self.k
        if self.weights is None:
            anchors = new_table(len(lists), k + 2)
            anchors[:, :k] = self.ridge.centre or 0
            return anchors
        anchors = sum_rows(lists, self.weights)
        anchors *= (np.maximum(lists.counts, 1) ** -self.ridge.power).astype(np.float32)[:, None]
        anchors[:, :k] /= self.scale**0.5
        anchors[:, k] /= self.scale
        return anchors

    def solve(self, lists: Lists, start: Solved, steps: np.ndarray) -> Solved:
        """Each row after its number of `steps` from `start`. A row with none stays as it is."""
        k, ridge, root = self.k, self.ridge, self.scale**0.5
        columns = new_table(3, k + 2)
        columns[:, :k] = [[ridge.per_row], [ridge.per_rating], [_TYPICAL_SQUARE]]
        columns[:, k] = np.array([ridge.bias_per_row, ridge.bias_per_rating, 1]) * ridge.has_bias
        reach = FARTHEST * self.scale
        targets = lists.values.clip(self.mean - reach, self.mean + reach)
        residuals = sum_spans(lists.edges, lists.others, targets, self.baseline_bias)
        baseline = (residuals - self.mean * lists.counts) / (lists.counts + BASELINE_RIDGE)
        targets -= self.offset
        targets /= self.scale

        x = as_table(start.factors / root, start.bias / self.scale, 1.0)
        ratings = lists.edges, lists.others, targets
        solve_ridges(ratings, self.features, x, self._anchors(lists), columns, steps)
        solved = Solved(x[:, :k] * root, x[:, k] * self.scale, baseline.astype(np.float32))
        for new, old in zip(solved, start, strict=True):
            new[steps == 0] = old[steps == 0]
        return solved
