"""Reproducible sums, by fixed-point arithmetic.

A floating-point sum depends on the order of its terms, and so on the grid and the threads. Here
each term is rounded to an integer first, and integers add up to the same bits in any order.
"""

FIXED_POINT_ONE = 2**28  # the integer that stands for 1.0 in a sum of errors
FIXED_POINT_MAX = 2**58  # larger terms are clipped to this


def join_halves(high: int, low: int) -> int:
    """Return a sum whose terms' upper and lower 32 bits were added apart, as one Python integer."""
    return (int(high) << 32) + int(low)
