"""`compound` with time-dependent biases, in the manner of timeSVD++ (Koren 2009).

The time biases are fitted once, before the epochs, which then fit the residuals. That order
predicts future ratings better than fitting both together.
"""

from dataclasses import replace

from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.factors.methods import time_bias
from bsvd_dask.factors.methods.compound import Compound
from bsvd_dask.factors.methods.hyperparameters import PerGroup
from bsvd_dask.factors.row_values import RatingScale
from bsvd_dask.factors.time_bias import TimeBias


class Temporal(Compound):
    """prediction = mean + b_u + b_u(t) + b_i + b_i(t) + p_u . q_i"""

    name = "temporal"
    defaults = replace(Compound.defaults, regularization=PerGroup(0.04, 0.04, 0.019, 0.019))
    needs_times = True

    def fit_time_bias(
        self, ratings: UserMatrix, unit: float, rating_scale: RatingScale
    ) -> TimeBias:
        return time_bias.fit_time_bias(ratings, unit, rating_scale, self.learnt.bias_penalties)
