"""Learning to rank: the weights of a sum of terms that minimize a softmax loss, by L-BFGS.

A smoothed NDCG (Qin, Liu and Li 2010) gave lists that were no better, and has so many local optima
that a rounding error in the terms could move the weights by a tenth.
"""

import numpy as np

from bsvd_dask.kernels.cpu.softmax_loss import RankingProblem, softmax_loss
from bsvd_dask.tuning.metrics import LIST_LENGTH

# In standard deviations of a user's scores. It is high, because their distribution has a long tail.
_TEMPERATURE = 4
# The strength of a Gaussian prior around the start. The loss is a sum over users, so the fewer
# there are, the closer the weights stay to the start.
_PRIOR = 12
_MAX_ITERATIONS = 20
# A term that is nearly absent from the sample must not get a weight that would swamp other users.
_MAX_UNIT = 10
_MEASURED_USERS = 256  # The sizes of the terms are estimated from so many users.


def ndcg_per_dcg(n_relevant: np.ndarray) -> np.ndarray:
    """Return what turns the DCG of users with these numbers of relevant items into their NDCG."""
    ideal = np.cumsum(1 / np.log2(np.arange(LIST_LENGTH) + 2))
    return np.asarray(1 / ideal[n_relevant.clip(1, LIST_LENGTH) - 1])


def _units(problem: RankingProblem, start: np.ndarray) -> np.ndarray:
    """Return the weight at which each term has the root mean square of the scores under `start`."""
    n_linear = problem.ends[1]
    rows = np.flatnonzero(problem.worth)
    rows = rows[:: len(rows) // _MEASURED_USERS + 1]
    values = problem.values[rows[:, None], problem.terms[:n_linear]]
    values *= problem.allowed[rows, None]
    sizes = np.sqrt(np.einsum("utc,utc->t", values, values), dtype=np.float64)
    whole = np.linalg.norm(np.einsum("utc,t->uc", values, start[:n_linear].astype(np.float32)))
    units = np.ones(len(start))  # An exponent has no unit.
    units[:n_linear] = np.minimum(whole / sizes.clip(1e-30), _MAX_UNIT)
    return units


def ndcg_under(problem: RankingProblem, weights: np.ndarray) -> np.ndarray:
    """Return each user's `worth` times their DCG among the candidates. Ties share their ranks."""
    scores = np.where(problem.allowed, np.float32(0), np.float32(-np.inf))
    softmax_loss(problem, weights, _TEMPERATURE, scores)
    users, columns = np.nonzero(problem.hits)
    ranks = (np.sign(scores[users] - scores[users, columns, None]) + 1).sum(axis=1) / 2 + 0.5
    return np.asarray(np.bincount(users, 1 / np.log2(1 + ranks), len(scores)) * problem.worth)


def gain_in_errors(ours: np.ndarray, theirs: np.ndarray, margin: float = 0) -> float:
    """Return by how many standard errors the users' NDCG `ours` exceeds `theirs`.

    With a `margin`, the latter counts as lower by that share, as in a test of non-inferiority.
    """
    gain = ours.sum() - (1 - margin) * theirs.sum()
    return float(gain / max(float(np.linalg.norm(ours - theirs)), 1e-30))


def learn_weights(problem: RankingProblem, start: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Return the most probable weights, under a prior around `start`.

    `lowest` has a lower bound for each weight. The loss ignores the scale of the scores, so the
    result keeps about that of its start.
    """
    from scipy.optimize import Bounds, minimize  # slow to import

    units = _units(problem, start)

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = softmax_loss(problem, start + steps * units, _TEMPERATURE)
        return value + _PRIOR * steps @ steps, gradient * units + 2 * _PRIOR * steps

    # A fixed number of iterations, unlike a tolerance, does not depend on rounding.
    options = {"maxiter": min(2 * len(start), _MAX_ITERATIONS), "ftol": 0}
    bounds = Bounds((lowest - start) / units.clip(1e-30))
    found = minimize(loss, np.zeros(len(start)), jac=True, bounds=bounds, options=options)
    return np.asarray(start + found.x * units)
