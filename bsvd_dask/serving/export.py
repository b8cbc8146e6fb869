"""A model's ids, factors and biases, as arrays or a table that need no bsvd-dask to be read.

In both functions, `sides` holds "user", "item" or both.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.io.ids import join
from bsvd_dask.model.model import Model, Side


def _side_named(model: Model, name: str) -> Side:
    return model.users if name == "user" else model.items


def as_arrays(model: Model, sides: list[str]) -> dict[str, Any]:
    """Return keyword arguments for `np.savez`. None of the arrays needs pickle.

    They are `global_mean`, `rating_range` and, for the side "user" with n users and k factors,
    `user_ids` (n,), `user_factors` (n, k) and `user_bias` (n,). Those of "item" are alike.
    """
    arrays = {"global_mean": np.asarray(model.offset), "rating_range": np.asarray(model.bounds)}
    for name in sides:
        side = _side_named(model, name)
        labels = side.labels
        arrays[f"{name}_ids"] = labels.astype(str) if labels.dtype == object else labels
        arrays[f"{name}_factors"] = side.factors
        arrays[f"{name}_bias"] = side.bias
    return arrays


def as_table(model: Model, sides: list[str]) -> pa.Table:
    """Return a row for each user or item: side, id, global_mean, bias, factor_0, factor_1, ..."""
    chosen = [_side_named(model, name) for name in sides]
    ids = join(*(side.ids.values for side in chosen))
    factors = np.concatenate([side.factors for side in chosen])
    side_of_row = np.repeat(range(len(sides)), [len(side.ids) for side in chosen])
    columns = {
        "side": pa.array(sides).take(side_of_row),
        "id": ids,
        "global_mean": np.full(len(ids), model.offset),
        "bias": np.concatenate([side.bias for side in chosen]),
    }
    return pa.table(columns | {f"factor_{n}": column for n, column in enumerate(factors.T)})
