"""A model in forms that other tools load without this package."""

from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.io.ids import join
from bsvd_dask.model.model import Model, Side


def _rows(model: Model, side: str) -> Side:
    return model.users if side == "user" else model.items


def as_arrays(model: Model, sides: list[str]) -> dict[str, Any]:
    """Named arrays, none of which needs pickle."""
    arrays: dict[str, Any] = {"global_mean": model.offset, "rating_range": model.bounds}
    for side in sides:
        rows = _rows(model, side)
        ids = rows.labels.astype(str) if rows.labels.dtype == object else rows.labels
        arrays |= {f"{side}_ids": ids, f"{side}_factors": rows.factors, f"{side}_bias": rows.bias}
    return arrays


def as_table(model: Model, sides: list[str]) -> pa.Table:
    """A row for each user or item: side, id, global_mean, bias, factor_0, factor_1, ..."""
    chosen = [_rows(model, side) for side in sides]
    ids, factors = (
        join(*(r.ids.values for r in chosen)),
        np.concatenate([r.factors for r in chosen]),
    )
    columns = {
        "side": pa.array(sides).take(np.repeat(range(len(sides)), [len(r.ids) for r in chosen])),
        "id": ids,
        "global_mean": np.full(len(ids), model.offset),
        "bias": np.concatenate([rows.bias for rows in chosen]),
    }
    return pa.table(columns | {f"factor_{n}": column for n, column in enumerate(factors.T)})
