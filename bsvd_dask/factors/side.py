"""The factors and biases of all users or of all items, and any prior that they include."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.row_values import RowValues
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero

_ROWS_AT_A_TIME = 2**16  # This bounds temporary arrays.


class RowPrior(Protocol):
    """What is known of each row apart from its ratings. The stored values include it."""

    def with_prior(self, values: RowValues, rows: np.ndarray, counts: np.ndarray) -> RowValues:
        """Blend the prior of `rows` into the `values` that their `counts` ratings gave them."""

    def without_prior(self, values: RowValues, rows: np.ndarray, counts: np.ndarray) -> RowValues:
        """The inverse of `with_prior`. Rows without ratings get zeros."""


class HasRowPriors:
    """A base class for the part that gives the factors and biases a `RowPrior`."""

    def row_prior(self, axis: int) -> RowPrior | None:
        """Return the prior of the users (axis 0) or the items, if they have one."""
        return None


def row_prior(model: Model, axis: int) -> RowPrior | None:
    """Return the prior that the values of the model's users (axis 0) or items include, if any."""
    part = model.get(HasRowPriors)
    return None if part is None else part.row_prior(axis)


@dataclass(frozen=True)
class FactorSide:
    """Every array has one row for each of a side's n ids. Values are in rating units."""

    factors: np.ndarray  # float32 (n, k)
    bias: np.ndarray  # float32 (n,)
    baseline_bias: np.ndarray  # float32 (n,): the bias in a model that has no factors
    counts: np.ndarray  # (n,): the number of ratings that each row's values stand for
    period_bias: np.ndarray | None = None  # items only; see `TimeBias`
    time_bins: CSR | None = None  # users only; see `TimeBias`
    # Further arrays that only the training method reads. It chooses their names.
    solver_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def arrays(self) -> dict[str, np.ndarray | CSR]:
        """The fields that hold an array or a CSR matrix, by name."""
        return {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray | CSR)}

    def __sizeof__(self) -> int:  # Dask schedules by this size
        held = *self.arrays.values(), *self.solver_arrays.values()
        return sum(getattr(each, "nbytes", None) or sys.getsizeof(each) for each in held)

    def take(self, rows: np.ndarray) -> "FactorSide":
        """Return a side that has these `rows`, in new arrays. Row -1 gives zeros."""
        taken: dict[str, Any] = {
            name: array.take(rows) if isinstance(array, CSR) else take_or_zero(array, rows)
            for name, array in self.arrays.items()
        }
        extra = {name: take_or_zero(array, rows) for name, array in self.solver_arrays.items()}
        return FactorSide(**taken, solver_arrays=extra)

    def unshared(self, other: "FactorSide") -> "FactorSide":
        """Return this side with values and counts that can be written without changing `other`."""
        if self.factors is not other.factors:
            return self
        return replace(
            self,
            factors=self.factors.copy(),
            bias=self.bias.copy(),
            baseline_bias=self.baseline_bias.copy(),
            counts=self.counts.copy(),
        )

    def read_values(self, rows: np.ndarray, prior: RowPrior | None) -> RowValues:
        """Return a copy of the factors and biases of `rows`, with any `prior` taken out."""
        values = RowValues(self.factors[rows], self.bias[rows], self.baseline_bias[rows])
        return values if prior is None else prior.without_prior(values, rows, self.counts[rows])

    def write_values(self, rows: np.ndarray, values: RowValues, prior: RowPrior | None) -> None:
        """The inverse of `read_values`. It writes in place, so the side must be `unshared`."""
        if prior is not None:
            values = prior.with_prior(values, rows, self.counts[rows])
        self.factors[rows], self.bias[rows], self.baseline_bias[rows] = values

    def change_prior(self, rows: np.ndarray, old: RowPrior | None, new: RowPrior | None) -> None:
        """Give `rows` a `new` prior in place of the `old`. The side must be `unshared`."""
        for some in np.array_split(rows, len(rows) // _ROWS_AT_A_TIME + 1):
            self.write_values(some, self.read_values(some, old), new)
