"""The values that a model has learnt for some users or items."""

from typing import NamedTuple

import numpy as np


class RowValues(NamedTuple):
    """The learnt values of n rows, in rating units."""

    factors: np.ndarray  # (n, k)
    bias: np.ndarray  # (n,)
    baseline_bias: np.ndarray  # (n,)

    @classmethod
    def zeros(cls, n_rows: int, n_factors: int) -> "RowValues":
        """Return the values of rows that have learnt nothing."""
        return cls(np.zeros((n_rows, n_factors), np.float32), *np.zeros((2, n_rows), np.float32))
