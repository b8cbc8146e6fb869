"""A model's ids, factors and biases, as arrays or a table that need no bsvd-dask to be read.

In both functions, `sides` holds "user", "item" or both.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.factors.part import Factors
from bsvd_dask.io.ids import join
from bsvd_dask.model.file_names import SIDES
from bsvd_dask.model.model import Model


def as_arrays(model: Model, sides: list[str]) -> dict[str, Any]:
    """Return keyword arguments for `np.savez`. None of the arrays needs pickle.

    They are `global_mean`, `rating_range` and, for the side "user" with n users and k factors,
    `user_ids` (n,), `user_factors` (n, k) and `user_bias` (n,). Those of "item" are alike.
    """
    fitted = Factors.shown_for(model)
    arrays = {"global_mean": np.asarray(fitted.offset), "rating_range": np.asarray(fitted.bounds)}
    for name in sides:
        axis = SIDES.index(name)
        side, labels = fitted.sides[axis], model.sides[axis].labels
        arrays[f"{name}_ids"] = labels.astype(str) if labels.dtype == object else labels
        arrays[f"{name}_factors"] = side.factors
        arrays[f"{name}_bias"] = side.bias
    return arrays


def as_table(model: Model, sides: list[str]) -> pa.Table:
    """Return a row for each user or item: side, id, global_mean, bias, factor_0, factor_1, ..."""
    fitted, axes = model[Factors], [SIDES.index(name) for name in sides]
    chosen = [fitted.sides[axis] for axis in axes]
    ids = join(*(model.sides[axis].ids.values for axis in axes))
    factors = np.concatenate([side.factors for side in chosen])
    side_of_row = np.repeat(range(len(sides)), [len(side.bias) for side in chosen])
    columns = {
        "side": pa.array(sides).take(side_of_row),
        "id": ids,
        "global_mean": np.full(len(ids), fitted.offset),
        "bias": np.concatenate([side.bias for side in chosen]),
    }
    return pa.table(columns | {f"factor_{n}": column for n, column in enumerate(factors.T)})
