"""Ridge regression on nested groups: each node of a tree adds a term to all the leaves below it.

Leaves hold the sum and the count of some residuals. `firsts` has, for each level above them, where
each node's children start, and `ridges` has each level's penalty. Both begin at the roots.
"""

from typing import TypeAlias

import numpy as np

Ridges: TypeAlias = tuple[float, ...]

UNIT = 2**16  # of a sum; whole numbers add up to the same bits in any order


def to_children(values: np.ndarray, firsts: np.ndarray, n_children: int) -> np.ndarray:
    """Each node's value for each of its children."""
    return np.repeat(values, np.diff(firsts, append=n_children))


def _rise(
    sums: np.ndarray, counts: np.ndarray, firsts: list[np.ndarray], ridges: Ridges
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each level, the sums and counts that the terms below leave to it."""
    levels = [(sums, counts)]
    for first, ridge in zip(firsts[::-1], ridges[::-1], strict=False):
        left = ridge / (counts + ridge)
        sums, counts = np.add.reduceat(sums * left, first), np.add.reduceat(counts * left, first)
        levels.insert(0, (sums, counts))
    return levels


def solve_tree(
    sums: np.ndarray, counts: np.ndarray, firsts: list[np.ndarray], ridges: Ridges
) -> list[np.ndarray]:
    """The exact term of each node of each level."""
    levels = _rise(sums, counts, firsts, ridges)
    terms: list[np.ndarray] = []
    above = np.zeros(len(levels[0][0]))
    for depth, ((sums, counts), ridge) in enumerate(zip(levels, ridges, strict=True)):
        if depth:
            above = to_children(above + terms[-1], firsts[depth - 1], len(sums))
        terms.append((sums - counts * above) / (counts + ridge))
    return terms


def candidates(ridges: Ridges) -> list[Ridges]:
    """These ridges, and then those in which one level below the roots is freer."""
    return [ridges] + [
        (*ridges[:level], ridges[level] / by, *ridges[level + 1 :])
        for level in range(1, len(ridges))
        for by in (4, 16)
    ]


def evidence(
    sums: np.ndarray, counts: np.ndarray, firsts: list[np.ndarray], ridges: Ridges
) -> np.ndarray:
    """For each of `candidates`, the squares that it explains and the price of its freedom.

    Both are in `UNIT`s, and add up over forests.
    """
    found = []
    for tried in candidates(ridges):
        levels = list(zip(_rise(sums, counts, firsts, tried), tried, strict=True))
        explained = sum(np.rint(s * s / (n + ridge) * UNIT).sum() for (s, n), ridge in levels)
        price = sum(np.rint(np.log1p(n / ridge) * UNIT).sum() for (_, n), ridge in levels)
        found.append([explained, price])
    return np.array(found)


def likeliest(
    ridges: Ridges, found: np.ndarray, squares: float, count: float, margin: float
) -> Ridges:
    """The candidate under which `count` residuals with these `squares` are clearly the likeliest.

    It must do better than `ridges` by `margin`, which is about a share of the squared error.
    """
    deviance = np.log(np.maximum(squares - found[:, 0], 1)) + found[:, 1] / (UNIT * count)
    deviance[0] -= margin
    return candidates(ridges)[int(np.argmin(deviance))]
