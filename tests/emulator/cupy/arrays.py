"""CuPy's arrays, computed by NumPy.

They are stricter than CuPy's. They refuse to mix with NumPy's arrays, or with those of another
thread's device. They have only the functions and options listed here, all of which CuPy has. As in
CuPy, float32 arithmetic flushes subnormal numbers to zero.
"""

import weakref
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .state import Device, allocate, free, gpu, gpu_call

# Each name with the keywords that it may be given.
_CREATORS = {"arange": "dtype", "full": "", "zeros": "", "empty": ""}
_FUNCTIONS = {
    **dict.fromkeys(["argsort", "ascontiguousarray", "broadcast_to", "diff"], ""),
    **dict.fromkeys(["count_nonzero", "empty_like", "flatnonzero", "searchsorted", "unique"], ""),
    **dict.fromkeys(["bincount", "einsum", "ones_like", "repeat", "where", "zeros_like"], ""),
    **{"clip": "out", "concatenate": "axis", "sort": "kind", "stack": "axis", "take": "axis"},
}
_METHODS = {
    **dict.fromkeys(["all", "any", "astype", "copy", "fill", "max", "min"], ""),
    **dict.fromkeys(["ravel", "reshape", "sort", "transpose", "view"], ""),
    **{"clip": "out", "cumsum": "dtype out", "sum": "axis", "take": "axis"},
}
# These only move their values, and so do not flush them.
_MOVING = {"ascontiguousarray", "broadcast_to", "concatenate", "copy", "empty_like", "fill"}
_MOVING |= {"ravel", "repeat", "reshape", "stack", "take", "transpose", "view", "where"}
_SORT_SCRATCH = 24  # bytes for each key, beside the result


def values_of(array):
    """The NumPy array behind a device array, which must be on this thread's device."""
    assert isinstance(array, ndarray), "CuPy takes no array from main memory here"
    assert array.device_id == Device().id, "the array is on another device"
    return array.values


def _flushed(values):
    if getattr(values, "dtype", None) != np.float32:
        return values
    is_subnormal = (values != 0) & (abs(values) < np.finfo(np.float32).tiny)
    return np.where(is_subnormal, values * 0, values) if is_subnormal.any() else values


def _unwrapped(value, convert=lambda values: values):
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(part, convert) for part in value)
    return convert(values_of(value) if isinstance(value, np.ndarray | ndarray) else value)


def _wrapped(result, inputs):
    """Wrap a result. As in CuPy, a reduction gives an array, and not a number."""
    if result is None:
        return None
    result = np.asarray(result)
    for array in inputs:
        if isinstance(array, ndarray) and np.may_share_memory(result, array.values):
            return ndarray(result, array if array.base is None else array.base)
    return ndarray(result)


def _emulated(name, function, keywords):
    @gpu_call
    def call(*args, **options):
        assert set(options) <= set(keywords.split()), f"{name} is not emulated with {options}"
        convert = (lambda values: values) if name in _MOVING else _flushed
        plain = {key: _unwrapped(value) for key, value in options.items()}
        if name in ("argsort", "sort", "unique"):
            if gpu.used + _SORT_SCRATCH * args[0].size > gpu.memory:
                raise MemoryError("std::bad_alloc")  # Thrust's error, and not CuPy's own
            plain |= {} if name == "unique" else {"kind": "stable"}
        result = function(*_unwrapped(args, convert), **plain)
        if name in ("empty", "empty_like"):
            result.fill(123)
        return options["out"] if "out" in options else _wrapped(convert(result), args)

    return call


FUNCTIONS = {
    name: _emulated(name, getattr(np, name), keywords)
    for name, keywords in (_CREATORS | _FUNCTIONS).items()
}


@gpu_call
def _asarray(values, dtype=None):
    """The one function that takes an array from main memory."""
    if isinstance(values, ndarray):
        return values if dtype is None else values.astype(dtype)
    values = np.array(values, dtype)
    gpu.uploaded += values.nbytes
    return ndarray(values)


FUNCTIONS["asarray"] = _asarray


class ndarray(NDArrayOperatorsMixin):
    """Like CuPy's, it is no NumPy array. Unlike CuPy's, it refuses pickle: Dask must not see it."""

    def __init__(self, values, base=None):
        assert values.dtype.kind in "biuf", f"CuPy has no {values.dtype}"
        self.values, self.base = values, base
        for name in "dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides":
            setattr(self, name, getattr(values, name))
        self.device_id = Device().id if base is None else base.device_id
        if base is None:
            allocate(values.nbytes)
            weakref.finalize(self, free, values.nbytes)

    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__

    @property
    def data(self):
        return SimpleNamespace(ptr=values_of(self).ctypes.data)

    @property
    def T(self):
        return _wrapped(self.values.T, [self])

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        assert len(self) <= 4, "a loop over a device array makes a call for each element"
        return (self[n] for n in range(len(self)))

    @gpu_call
    def __getitem__(self, key):
        key = _unwrapped(key if isinstance(key, tuple) else (key,))
        whole = key if any(part is ... for part in key) else (*key, ...)  # so that it is an array
        result = values_of(self)[whole]
        is_view = not any(isinstance(part, np.ndarray) for part in key)
        return ndarray(result, (self if self.base is None else self.base) if is_view else None)

    @gpu_call
    def __setitem__(self, key, value):
        value = _unwrapped(value)
        converts = getattr(value, "dtype", self.dtype) != self.dtype
        values_of(self)[_unwrapped(key)] = _flushed(value.astype(self.dtype)) if converts else value

    @gpu_call
    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        assert method == "__call__"
        with np.errstate(all="ignore"):
            result = _flushed(ufunc(*_unwrapped(inputs, _flushed)))
        if out is None:
            return ndarray(np.asarray(result))
        np.copyto(values_of(out[0]), result, casting="same_kind")
        return out[0]

    def __array_function__(self, function, types, args, options):
        return FUNCTIONS[function.__name__](*args, **options)

    @gpu_call
    def set(self, values):
        own = values_of(self)
        assert own.flags.c_contiguous
        assert (type(values), values.shape, values.dtype) == (np.ndarray, own.shape, own.dtype)
        gpu.uploaded += values.nbytes
        own[...] = values

    @gpu_call
    def get(self):
        gpu.downloaded += self.nbytes
        return self.values.copy()

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def __bool__(self):
        return bool(self.item())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        raise TypeError("A device array was about to leave its process.")


for _name, _keywords in _METHODS.items():
    setattr(ndarray, _name, _emulated(_name, getattr(np.ndarray, _name), _keywords))
