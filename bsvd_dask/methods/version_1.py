"""The methods as they must run to finish a checkpoint of format version 1, from bsvd-dask 0.2.0.

Such a fit learnt no regularization, and some of its constants differed. Nothing else uses these
classes.
"""

from dataclasses import replace
from typing import ClassVar

from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.methods import bhavana
from bsvd_dask.methods.baseline import Baseline, fit_fixed_baseline
from bsvd_dask.methods.biased import Biased
from bsvd_dask.methods.compound import Compound
from bsvd_dask.methods.hyperparameters import PerGroup
from bsvd_dask.methods.solver import Solver
from bsvd_dask.methods.temporal import Temporal
from bsvd_dask.methods.time_bias import fit_time_bias
from bsvd_dask.model.model import FIXED_BASELINE_PENALTY, RatingScale
from bsvd_dask.model.time_bias import TimeBias


class _FixedRegularization(Biased):
    bias_rate_share: ClassVar[float] = 0.5

    def learns_bias_penalty(self, axis: int) -> bool:
        return False

    @property
    def probe_epochs(self) -> int:
        return 0

    def scheduled_damping_count(self) -> float:
        return self.damping_count


class _Biased(_FixedRegularization):
    defaults = replace(
        Biased.defaults,
        learning_rate=PerGroup.all(0.09),
        regularization=PerGroup.all(0.025),
        final_rate_share=1 / 12,
    )
    prior_count = 130
    damping_count = 100


class _Compound(_FixedRegularization, Compound):
    defaults = replace(Compound.defaults, learning_rate=PerGroup.all(0.15), final_rate_share=1 / 19)
    damping_count = 130
    weight_penalty = 15


class _Temporal(_Compound, Temporal):
    defaults = replace(_Compound.defaults, regularization=Temporal.defaults.regularization)

    def fit_time_bias(
        self, ratings: UserMatrix, unit: float, rating_scale: RatingScale
    ) -> TimeBias:
        return fit_time_bias(ratings, unit, rating_scale, (2, 2), may_raise_penalties=False)


class _BiasedSVD(bhavana.BiasedSVD):
    early_stopping = bhavana.BiasedSVD.early_stopping._replace(holds_out=False)


_REPLACEMENTS: dict[type[Solver], type[Solver]] = {
    Biased: _Biased,
    Compound: _Compound,
    Temporal: _Temporal,
    bhavana.BiasedSVD: _BiasedSVD,
}


def solver_for(solver: Solver) -> Solver:
    """Return the solver that the parameters behind `solver` used to give."""
    replacement = _REPLACEMENTS.get(type(solver))
    return solver if replacement is None else replacement.configure(solver.settings.given)


def fit_baseline(blocks: Sweeper) -> Baseline:
    """Return the baseline, on which the fingerprint of validation ratings depends."""
    return fit_fixed_baseline(blocks, FIXED_BASELINE_PENALTY, rounds=2)
