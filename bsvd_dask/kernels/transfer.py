"""Arrays that stay on a GPU between tasks, and finding the arrays within a task's values."""

import dataclasses
import sys
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


class DeviceArray:
    """A CuPy array. Whenever Dask transfers or spills it, it becomes a NumPy array."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def nbytes(self) -> int:
        """Its size in the GPU's memory."""
        return int(self.array.nbytes)

    def get(self) -> np.ndarray:
        """Return a copy in main memory."""
        return np.asarray(self.array.get())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.get(), dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self.get(),)

    def __sizeof__(self) -> int:
        """The size from which Dask's scheduler prices a transfer."""
        return self.nbytes

    @property
    def __cuda_array_interface__(self) -> object:
        """This makes dask-cuda count the array as GPU memory, and not as main memory."""
        return self.array.__cuda_array_interface__


def map_arrays(convert: Callable[[Any], object], value: Any, kinds: type | tuple[type, ...]) -> Any:
    """Return `value` with `convert(array)` in place of each array of numbers of these `kinds`.

    It looks into lists, tuples, named tuples, dicts and dataclasses, and copies only those that
    hold such an array.
    """
    if isinstance(value, kinds):
        return value if getattr(value, "dtype", None) == np.dtype(object) else convert(value)
    if isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    converted = {key: map_arrays(convert, part, kinds) for key, part in parts.items()}
    if all(converted[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, dict):
        return converted
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(converted.values())
    return dataclasses.replace(value, **converted)


def to_host(value: Any) -> Any:
    """Return `value` with each of its `DeviceArray`s and CuPy arrays in main memory."""
    if (cupy := sys.modules.get("cupy")) is None:
        return value
    return map_arrays(
        methodcaller("get"), value, (DeviceArray, getattr(cupy, "ndarray", DeviceArray))
    )
