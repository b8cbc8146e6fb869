"""Records as the JSON objects of a model file, and the check of its arrays' shapes."""

from collections.abc import Mapping

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Json


def to_json(record: object, stored_names: Mapping[str, str]) -> dict[str, Json]:
    """Return {stored name: value} for the fields of `record`. `stored_names` is by field.

    The values are not converted, so this also serves to name a record's arrays.
    """
    return {stored: getattr(record, field) for field, stored in stored_names.items()}


def from_json(values: Mapping[str, Json], stored_names: Mapping[str, str]) -> dict[str, Json]:
    """The inverse of `to_json`: return keyword arguments for the record. Lists become tuples."""
    found = {field: values[stored] for field, stored in stored_names.items()}
    return {field: tuple(v) if isinstance(v, list) else v for field, v in found.items()}


def has_shape(array: np.ndarray | CSR, n_rows: int, entry_shape: tuple[int, ...]) -> bool:
    """Whether a dense array has `n_rows` of `entry_shape`, or a CSR matrix is well formed."""
    if not isinstance(array, CSR):
        return bool(array.shape == (n_rows, *entry_shape))
    return (
        (len(array), array.indptr[0], array.data.shape[1:]) == (n_rows, 0, entry_shape)
        and (array.indices.dtype, array.data.dtype) == (np.uint32, np.float32)
        and all(len(column) == array.indptr[-1] for column in array.arrays)
        and bool((array.counts >= 0).all())
    )
