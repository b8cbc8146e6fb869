"""Choosing the penalties of one side's time biases by their marginal likelihood (empirical Bayes).

A side's penalties are those of its static bias and then of each level of time bins.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.nested_ridge import LevelPenalties, deviances, evidence

_HEAVIER_MARGIN = -0.0002  # where the ratings cannot tell, time should have no effect


def _at_equal_static_variance(penalties: LevelPenalties) -> LevelPenalties:
    """Return `penalties` with the static one relative to the noise that the time levels leave.

    A penalty is the noise's variance over a bias's. The static one comes from the baseline, to
    which time biases are part of the noise. Left as it is, it would give each candidate another
    static variance, and on sparse ratings a time level would win just by changing that.
    """
    static, *levels = penalties
    return static / (1 + sum(1 / penalty for penalty in levels)), *levels


class PenaltySearch(NamedTuple):
    """Candidate penalties. The first is the default."""

    candidates: list[LevelPenalties]
    # What each candidate must lower the deviance per rating by, which is roughly the share of the
    # squared error that it must save.
    margins: list[float]

    @classmethod
    def around(cls, default: LevelPenalties, margin: float) -> "PenaltySearch":
        """Try each time level 4 and 16 times lighter, with this `margin`.

        Also try all time levels heavier at once, for ratings that hardly vary with time.
        """
        lighter = [
            (*default[:level], default[level] / divisor, *default[level + 1 :])
            for level in range(1, len(default))
            for divisor in (4, 16)
        ]
        candidates, margins = [default, *lighter], [0] + [margin] * len(lighter)
        for factor in 8, 4096:
            candidates.append((default[0], *(penalty * factor for penalty in default[1:])))
            margins.append(_HEAVIER_MARGIN)
        return cls(candidates, margins)

    def evidence(self, leaves: np.ndarray, indptrs: list[np.ndarray]) -> np.ndarray:
        """Return each candidate's two terms of the marginal likelihood, as (n_candidates, 2).

        The results for separate groups of users or items can be added up.
        """
        comparable = map(_at_equal_static_variance, self.candidates)
        return np.array([evidence(leaves, indptrs, each) for each in comparable])

    def best(self, terms: np.ndarray, sum_of_squares: float, count: float) -> LevelPenalties:
        """Return the most likely candidate. The arguments are those of `deviances`.

        A lighter one also pays for the parameter that it fits, as in the Bayesian information
        criterion. Among few ratings, one of them would otherwise win by chance.
        """
        margins, n = np.array(self.margins), max(count, 1)
        costs = deviances(terms, sum_of_squares, count) + margins + (margins > 0) * np.log(n) / n
        return self.candidates[int(np.argmin(costs))]
