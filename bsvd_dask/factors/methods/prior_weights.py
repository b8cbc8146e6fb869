"""The saved weights of an implicit-feedback prior, which `compound` and `csvd` share."""

import numpy as np

from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import multiply
from bsvd_dask.kernels.memory import RowField, RowLayout

PRIOR_WEIGHTS = "weights"  # the name in `FactorSide.solver_arrays`, and so in users' files


def saved_prior_weights(
    stripe: np.ndarray, axis: int, row_layout: RowLayout, n_factors: int, scale: float
) -> dict[str, np.ndarray]:
    """Return a stripe's prior weights in rating units, as `Solver.saved_arrays` does.

    The array has shape (rows, n_factors + 1): what one rating adds to the other side's prior mean,
    for each factor and then for the bias.
    """
    weights = np.empty((len(stripe) - 1, n_factors + 1), np.float32, like=stripe)
    factors = row_layout.view(stripe, axis, RowField.PRIOR_WEIGHTS)[:, :n_factors]
    multiply(factors, np.float32(scale**0.5), out=weights[:, :n_factors])
    biases = memory.scalars(stripe)[:, memory.BIAS_PRIOR_WEIGHT]
    multiply(biases, np.float32(scale), out=weights[:, n_factors])
    return {PRIOR_WEIGHTS: weights}
