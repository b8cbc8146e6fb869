"""Ridge regression on nested groups: each node of a tree adds a term to all the leaves below it.

Leaves hold the sum and the count of some residuals. `edges` has, for each level above them, where
each node's children start and the last one's stop. `ridges` has each level's penalty. Both begin
at the roots.
"""

from typing import TypeAlias

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only

LevelPenalties: TypeAlias = tuple[float, ...]

EVIDENCE_SCALE = 2**16  # of a sum; whole numbers add up to the same bits in any order


def to_children(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each node's value for each of its children."""
    return np.repeat(values, np.diff(edges))


@kernel
def _up(children: np.ndarray, edges: np.ndarray, ridge: float, parents: np.ndarray) -> None:
    for node in range(len(parents)):
        total = count = 0.0
        for child in range(np.uint64(edges[node]), np.uint64(edges[node + 1])):
            left = ridge / (children[child, 1] + ridge)
            total, count = total + children[child, 0] * left, count + children[child, 1] * left
        parents[node, 0], parents[node, 1] = total, count


def _rise(leaves: np.ndarray, edges: list[np.ndarray], ridges: LevelPenalties) -> list[np.ndarray]:
    """For each level, the sums and counts that the terms below leave to it."""
    levels = [leaves]
    for spans, ridge in zip(edges[::-1], ridges[::-1], strict=False):
        levels.insert(0, np.empty((len(spans) - 1, 2), np.float32))
        _up(read_only(levels[1]), read_only(spans), float(ridge), levels[0])
    return levels


@kernel
def _down(
    above: np.ndarray, edges: np.ndarray, children: np.ndarray, ridge: float, totals: np.ndarray
) -> None:
    for node in range(len(above)):
        for child in range(np.uint64(edges[node]), np.uint64(edges[node + 1])):
            totals[child] = (children[child, 0] + ridge * above[node]) / (
                children[child, 1] + ridge
            )


def solve_tree(
    leaves: np.ndarray, edges: list[np.ndarray], ridges: LevelPenalties
) -> list[np.ndarray]:
    """For each node of each level, its exact term plus those above it."""
    levels, totals = _rise(leaves, edges, ridges), [np.zeros(1, np.float32)]
    for spans, nodes, ridge in zip(
        [np.array([0, len(levels[0])]), *edges], levels, ridges, strict=True
    ):
        totals.append(np.empty(len(nodes), np.float32))
        _down(totals[-2], read_only(spans), read_only(nodes), float(ridge), totals[-1])
    return totals[1:]


def candidates(ridges: LevelPenalties) -> list[LevelPenalties]:
    """These ridges, and then those in which one level below the roots is freer."""
    return [ridges] + [
        (*ridges[:level], ridges[level] / by, *ridges[level + 1 :])
        for level in range(1, len(ridges))
        for by in (4, 16)
    ]


def evidence(leaves: np.ndarray, edges: list[np.ndarray], ridges: LevelPenalties) -> np.ndarray:
    """For each of `candidates`, the squares that it explains and the price of its freedom.

    Both are in `EVIDENCE_SCALE`s, and add up over forests.
    """
    found = []
    for tried in candidates(ridges):
        levels = list(
            zip((n.T.astype("f8") for n in _rise(leaves, edges, tried)), tried, strict=True)
        )
        explained = sum(
            np.rint(s * s / (n + ridge) * EVIDENCE_SCALE).sum() for (s, n), ridge in levels
        )
        price = sum(np.rint(np.log1p(n / ridge) * EVIDENCE_SCALE).sum() for (_, n), ridge in levels)
        found.append([explained, price])
    return np.array(found)


def most_likely_penalties(
    ridges: LevelPenalties, found: np.ndarray, squares: float, count: float, margin: float
) -> LevelPenalties:
    """The candidate under which `count` residuals with these `squares` are clearly the likeliest.

    It must do better than `ridges` by `margin`, which is about a share of the squared error.
    """
    deviance = np.log(np.maximum(squares - found[:, 0], 1)) + found[:, 1] / (
        EVIDENCE_SCALE * max(count, 1)
    )
    deviance[0] -= margin
    return candidates(ridges)[int(np.argmin(deviance))]
