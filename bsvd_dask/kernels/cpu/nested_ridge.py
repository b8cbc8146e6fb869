"""Ridge regression on nested groups: a multilevel model with a random intercept for each group.

The groups form a forest, and the observations r belong to its leaves. Each node has an intercept b,
which is added to every observation below it. The intercepts minimise

    sum over observations of (r - the b of each node above it)^2 + sum over nodes of penalty * b^2

One pass up the trees and one pass down solve this exactly (Gaussian belief propagation). The pass
up also gives the marginal likelihood, by which penalties are chosen (empirical Bayes).

The functions share three arguments. Levels are listed from the roots down.

    leaves      float32 (n_leaves, 2): the sum and the count of each leaf's observations
    indptrs     for each level but the last, where each node's children start, as in a CSR matrix
    penalties   the L2 penalty of each level
"""

from typing import TypeAlias

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only

LevelPenalties: TypeAlias = tuple[float, ...]

# Terms of a sum are multiplied by this and rounded. Whole numbers add up alike in any order.
EVIDENCE_SCALE = 2**16


def to_children(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Repeat each node's value once for each of its children."""
    return np.repeat(values, np.diff(indptr))


@kernel
def _pass_up(children: np.ndarray, indptr: np.ndarray, penalty: float, parents: np.ndarray) -> None:
    for node in range(len(parents)):
        total = count = 0.0
        for child in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            unexplained = penalty / (children[child, 1] + penalty)  # by the child's own intercept
            total += children[child, 0] * unexplained
            count += children[child, 1] * unexplained
        parents[node, 0], parents[node, 1] = total, count


def _effective_sums(
    leaves: np.ndarray, indptrs: list[np.ndarray], penalties: LevelPenalties
) -> list[np.ndarray]:
    """Pass up the trees, and return an array (n_nodes, 2) for each level.

    It has each node's effective sum and count, once the intercepts below it are eliminated.
    """
    levels = [leaves]
    for indptr, child_penalty in zip(indptrs[::-1], penalties[::-1], strict=False):
        parents = np.empty((len(indptr) - 1, 2), np.float32)
        _pass_up(read_only(levels[0]), read_only(indptr), float(child_penalty), parents)
        levels.insert(0, parents)
    return levels


@kernel
def _pass_down(
    parents: np.ndarray, indptr: np.ndarray, children: np.ndarray, penalty: float, out: np.ndarray
) -> None:
    for node in range(len(parents)):
        for child in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            total, count = children[child, 0], children[child, 1]
            out[child] = (total + penalty * parents[node]) / (count + penalty)


def solve_tree(
    leaves: np.ndarray, indptrs: list[np.ndarray], penalties: LevelPenalties
) -> list[np.ndarray]:
    """Return for each level a float32 array: each node's intercept plus those of its ancestors."""
    levels = _effective_sums(leaves, indptrs, penalties)
    # The roots are treated as the children of one node whose intercept is 0.
    parents = np.zeros(1, np.float32)
    indptrs = [np.array([0, len(levels[0])]), *indptrs]
    solution = []
    for indptr, nodes, penalty in zip(indptrs, levels, penalties, strict=True):
        fitted = np.empty(len(nodes), np.float32)
        _pass_down(parents, read_only(indptr), read_only(nodes), float(penalty), fitted)
        solution.append(fitted)
        parents = fitted
    return solution


def evidence(
    leaves: np.ndarray, indptrs: list[np.ndarray], penalties: LevelPenalties
) -> np.ndarray:
    """Return two terms of the marginal likelihood, as an array (2,).

    With s and n a node's effective sum and count, they are the explained sum of squares,
    sum(s^2 / (n + penalty)), and the log-determinant, sum(log(1 + n / penalty)). Both are
    multiplied by EVIDENCE_SCALE. The results for separate forests can be added.
    """
    explained = log_determinant = 0.0
    for nodes, penalty in zip(_effective_sums(leaves, indptrs, penalties), penalties, strict=True):
        sums, counts = nodes.T.astype(np.float64)
        explained += np.rint(sums * sums / (counts + penalty) * EVIDENCE_SCALE).sum()
        log_determinant += np.rint(np.log1p(counts / penalty) * EVIDENCE_SCALE).sum()
    return np.array([explained, log_determinant])


def deviances(terms: np.ndarray, sum_of_squares: float, count: float) -> np.ndarray:
    """Return the deviance per observation, up to a constant, for each row of `terms`.

    Each row is a result of `evidence`. There are `count` observations, and their `sum_of_squares`
    is multiplied by EVIDENCE_SCALE too. The lowest deviance is the highest marginal likelihood.
    """
    explained, log_determinant = terms.T
    unexplained = np.maximum(sum_of_squares - explained, 1)
    return np.log(unexplained) + log_determinant / (EVIDENCE_SCALE * max(count, 1))
