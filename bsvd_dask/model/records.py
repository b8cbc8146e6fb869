"""Records as the JSON objects of a model file, and its arrays by their stored names."""

from collections.abc import Mapping

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive, Json
from bsvd_dask.model.file_names import CSR_ARRAYS


def to_json(record: object, stored_names: Mapping[str, str]) -> dict[str, Json]:
    """Return {stored name: value} for the fields of `record`. `stored_names` is by field.

    The values are not converted, so this also serves to name a record's arrays.
    """
    return {stored: getattr(record, field) for field, stored in stored_names.items()}


def from_json(values: Mapping[str, Json], stored_names: Mapping[str, str]) -> dict[str, Json]:
    """The inverse of `to_json`: return keyword arguments for the record. Lists become tuples."""
    found = {field: values[stored] for field, stored in stored_names.items()}
    return {field: tuple(v) if isinstance(v, list) else v for field, v in found.items()}


def name_arrays(
    arrays: Mapping[str, np.ndarray | CSR], stored_names: Mapping[str, str], prefix: str = ""
) -> dict[str, np.ndarray]:
    """Return those `arrays` whose fields are in `stored_names`, by `prefix` and stored name."""
    named: dict[str, np.ndarray] = {}
    for field, stored in stored_names.items():
        if isinstance(array := arrays.get(field), CSR):
            own = to_json(array, CSR_ARRAYS).items()
            named |= {f"{prefix}{stored}_{name}": each for name, each in own if each is not None}
        elif array is not None:
            named[prefix + stored] = array
    return named


def read_arrays(
    archive: Archive, stored_names: Mapping[str, str], prefix: str = ""
) -> dict[str, Json]:
    """The inverse of `name_arrays`: return, by field, those of the arrays that the file has."""
    present, arrays = set(archive.names()), dict[str, Json]()
    for field, stored in stored_names.items():
        if prefix + stored in present:
            arrays[field] = archive.array(prefix + stored)
        elif f"{prefix}{stored}_{CSR_ARRAYS['indptr']}" in present:
            arrays[field] = CSR(**read_arrays(archive, CSR_ARRAYS, f"{prefix}{stored}_"))
    return arrays


def has_shape(array: np.ndarray | CSR, n_rows: int, entry_shape: tuple[int, ...]) -> bool:
    """Whether a dense array has `n_rows` of `entry_shape`, or a CSR matrix is well formed."""
    if not isinstance(array, CSR):
        return bool(array.shape == (n_rows, *entry_shape))
    return (
        (len(array), array.indptr[0], array.data.shape[1:]) == (n_rows, 0, entry_shape)
        and (array.indices.dtype, array.data.dtype) == (np.uint32, np.float32)
        and (array.types is None or array.types.dtype == np.uint32)
        and all(len(column) == array.indptr[-1] for column in array.arrays)
        and bool((array.counts >= 0).all())
    )
