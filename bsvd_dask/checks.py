"""Checks of the numbers and choices that users pass, worded the same way everywhere."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise ValueError(f"{name} must be a whole number {span}, not {value!r}.")


def number(name: str, value: Any, *, zero: bool) -> float:
    """Return `value` if it is finite and positive, or zero where `zero` allows that."""
    if isinstance(value, Real) and not isinstance(value, bool):
        real = float(value)
        if math.isfinite(real) and (real > 0 or (zero and real == 0)):
            return real
    span = "of at least 0" if zero else "above 0"
    raise ValueError(f"{name} must be a finite number {span}, not {value!r}.")


def real(name: str, value: Any) -> float:
    """Return `value` if it is a finite number."""
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise ValueError(f"{name} must be a finite number, not {value!r}.")


def path(name: str, value: Any) -> str:
    """Return `value` if it is a path or a URL."""
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    raise ValueError(f"{name} must be a path, not a {type(value).__name__}.")


def choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Refuse a `value` that is not among those `allowed`."""
    if value not in list(allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def seed(value: Any) -> int:
    """Return a valid `random_state`."""
    return whole("random_state", value, 0, 2**64 - 1)
