"""Validation of the numbers and choices that users pass, with the same wording everywhere.

Each function takes the parameter's name and its value, and raises an `InputError` for a bad one.
"""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real

from bsvd_dask.errors import InputError


def whole(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise InputError(f"{name} must be a whole number {span}, not {value!r}.", name)


def number(name: str, value: object, *, zero: bool) -> float:
    """Return `value` if it is finite and positive, or zero where `zero` allows that."""
    if isinstance(value, Real) and not isinstance(value, bool):
        real = float(value)
        if math.isfinite(real) and (real > 0 or (zero and real == 0)):
            return real
    span = "of at least 0" if zero else "above 0"
    raise InputError(f"{name} must be a finite number {span}, not {value!r}.", name)


def real(name: str, value: object) -> float:
    """Return `value` if it is a finite number."""
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise InputError(f"{name} must be a finite number, not {value!r}.", name)


def between(name: str, value: object, low: float, high: float) -> float:
    """Return `value` if it is a number from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high:
        return float(value)
    raise InputError(f"{name} must be a number from {low} to {high}, not {value!r}.", name)


def path(name: str, value: object) -> str:
    """Return `value` as text if it is a path or a URL."""
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    raise InputError(f"{name} must be a path, not a {type(value).__name__}.", name)


def choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a `value` that is not among those `allowed`."""
    if value not in list(allowed):
        choices = ", ".join(map(repr, allowed))
        raise InputError(f"{name} must be one of {choices}, not {value!r}.", name)


def seed(value: object) -> int:
    """Return a valid `random_state`."""
    return whole("random_state", value, 0, 2**64 - 1)
