"""The listwise softmax loss of learning to rank (ListNet; Cao and others 2007), with its gradient.

Each user has some candidate items, and each candidate has a value for every term of the score::

    score = exp(exponents . logs) (weights . personal) + weights . additive

The scores of a user are standardized, so the loss ignores their scale. A softmax turns them into
probabilities, and the loss is the cross-entropy of the user's hits.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import add_row, dot_rows, fetch_row

# Reassociation lets LLVM vectorize the sums over candidates.
_vectorized = partial(kernel, fastmath={"reassoc", "contract", "nsz", "nnan", "arcp"})

# The rows of the scratch space. Each has a number for every candidate.
_PERSONAL, _SCORES, _LIFTS, _MASK, _HITS, _SLOPES, _N_ROWS = range(7)
_ONE = np.float32(1)


class RankingProblem(NamedTuple):
    """What the loss is computed from. The number of candidates is a multiple of `LANES`."""

    values: np.ndarray  # float32 (users, terms, candidates)
    terms: np.ndarray  # int64: the terms to use. First the personal, then additive ones, then logs
    ends: tuple[int, int]  # where in `terms` the personal and the additive ones end
    allowed: np.ndarray  # bool (users, candidates): whether a candidate may be listed
    hits: np.ndarray  # likewise: whether it is allowed and relevant
    worth: np.ndarray  # float64 (users,): what multiplies each user's loss. At 0 they are skipped


@partial(_vectorized, inline="always")
def _exp(x: np.float32) -> np.float32:
    """Return about exp(x), for x clipped to 16 either way, by scaling and squaring.

    Unlike a call of `np.exp`, this can be vectorized.
    """
    y = min(max(x, np.float32(-16)), np.float32(16)) * np.float32(1 / 32)
    tail = np.float32(1 / 6) + y * (np.float32(1 / 24) + y * np.float32(1 / 120))
    y = _ONE + y * (_ONE + y * (np.float32(1 / 2) + y * tail))
    y *= y
    y *= y
    y *= y
    y *= y
    return y * y


@partial(_vectorized, inline="always")
def _cross_entropy(width: int, rows: np.ndarray, temperature: np.float32) -> float:
    """Return the loss of the row `_SCORES`, and write its gradient to `_SLOPES`."""
    scores, mask, hits, slopes = rows[_SCORES], rows[_MASK], rows[_HITS], rows[_SLOPES]
    count = dot_rows(width, rows, _MASK, rows, _MASK)
    add_row(width, rows, _SCORES, rows, _MASK, -dot_rows(width, rows, _MASK, rows, _SCORES) / count)
    for c in range(width):
        scores[c] *= mask[c]
    squares = dot_rows(width, rows, _SCORES, rows, _SCORES) + np.float32(1e-10)
    sharpness = np.sqrt(count / squares) / temperature
    for c in range(width):
        slopes[c] = mask[c] * _exp(scores[c] * sharpness)
    n_hits = dot_rows(width, rows, _HITS, rows, _MASK)
    total = dot_rows(width, rows, _SLOPES, rows, _MASK)
    for c in range(width):
        slopes[c] = (slopes[c] * (n_hits / total) - hits[c]) * sharpness
    stretch = dot_rows(width, rows, _SLOPES, rows, _SCORES) / squares  # which standardizing undoes
    add_row(width, rows, _SLOPES, rows, _SCORES, -stretch)
    of_hits = dot_rows(width, rows, _HITS, rows, _SCORES) * sharpness
    return float(n_hits * np.log(np.float64(total)) - of_hits)


@cache
def _kernel(width: int) -> Callable[..., float]:
    def loss(
        problem: RankingProblem,
        users: np.ndarray,
        weights: np.ndarray,
        temperature: np.float32,
        out: np.ndarray,
        gradient: np.ndarray,
    ) -> float:
        values, terms, (a, b), allowed, hits, worth = problem
        rows, n_terms, total = np.zeros((_N_ROWS, width), np.float32), values.shape[1], 0.0
        personal, scores, lifts = rows[_PERSONAL], rows[_SCORES], rows[_LIFTS]
        slopes = rows[_SLOPES]
        for at, user in enumerate(users):
            first, following = user * n_terms, users[min(at + 1, len(users) - 1)] * n_terms
            for c in range(width):
                personal[c], scores[c], lifts[c] = 0, 0, 0
                rows[_MASK, c], rows[_HITS, c] = allowed[user, c], hits[user, c]
            for n, term in enumerate(terms):
                add_row(width, rows, (n >= a) + (n >= b), values, first + term, weights[n])
                fetch_row(width, values, following + term)
            for c in range(width):
                lifts[c] = _exp(lifts[c])
                scores[c] += personal[c] * lifts[c]
            if len(out):
                add_row(width, out, user, rows, _SCORES, _ONE)
            total += worth[user] * _cross_entropy(width, rows, temperature)
            for c in range(width):  # Each of the three rows becomes the slope of its own sum.
                scores[c], lifted = slopes[c], lifts[c] * slopes[c]
                personal[c], lifts[c] = lifted, lifted * personal[c]
            for n, term in enumerate(terms):
                slope = dot_rows(width, rows, (n >= a) + (n >= b), values, first + term)
                gradient[n] += worth[user] * slope
        return total

    return _vectorized(loss, width)


def softmax_loss(
    problem: RankingProblem, weights: np.ndarray, temperature: float, out: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    """Return the sum over users of `worth` times their loss, and its gradient.

    `weights` has a weight or an exponent for each of `problem.terms`. `temperature` is in standard
    deviations of a user's scores. The scores are added to `out`, float32 (users, candidates).
    """
    width, gradient = problem.values.shape[2], np.zeros(len(weights))
    inputs = np.flatnonzero(problem.worth), weights.astype(np.float32), np.float32(temperature)
    out = np.empty((0, width), np.float32) if out is None else out
    arrays = problem._replace(values=read_only(problem.values))
    return _kernel(width)(arrays, *inputs, out, gradient), gradient
