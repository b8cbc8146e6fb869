"""Biased matrix factorization with an implicit-feedback prior on both sides.

As in SVD++ (Koren 2008) and constrained PMF (Salakhutdinov and Mnih 2008), the set of items that a
user rated says something about their taste. A user's factors and bias are regularized towards

    z_u = n_u^(-9/16) * sum of w_i over the items i that u rated

instead of towards zero, and an item's likewise. The prior means z stay fixed during an epoch, which
keeps the blocks independent. After it, the weights w take one preconditioned gradient step, with an
exact line search, on the ridge regression of the factors on who rated what
(implicit_prior.py).
"""

from functools import partial
from operator import getitem
from typing import ClassVar

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.engine.runner import add_up
from bsvd_dask.factors.methods import implicit_prior
from bsvd_dask.factors.methods.biased import Biased
from bsvd_dask.factors.methods.hyperparameters import Hyperparameters, PerGroup
from bsvd_dask.factors.methods.implicit_prior import PriorRegression
from bsvd_dask.factors.methods.prior_weights import saved_prior_weights
from bsvd_dask.factors.row_values import RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.kernels.memory import RowField, RowLayout


def _take_steps(
    stripe: np.ndarray,
    mean_direction: np.ndarray,
    weight_direction: np.ndarray,
    mean_line_search: np.ndarray,
    weight_line_search: np.ndarray,
    regression: PriorRegression,
) -> None:
    """Move a stripe's prior means by its own side's regression, and its weights by the other's."""
    step = implicit_prior.take_step
    step(stripe, mean_direction, mean_line_search, RowField.PRIOR_MEAN, regression)
    step(stripe, weight_direction, weight_line_search, RowField.PRIOR_WEIGHTS, regression)


class Compound(Biased):
    """`Biased`, regularized towards what the pattern of ratings predicts."""

    name = "compound"
    defaults = Hyperparameters(
        n_factors=64,
        learning_rate=PerGroup.all(0.16),
        regularization=PerGroup(0.04, 0.04, 0.021, 0.021),
        n_epochs=24,
        final_rate_share=1 / 15,
        ranking=True,
    )
    bias_rate_share = 0.4
    initial_norm = 0.7  # under this much regularization, small factors would never grow
    prior_count = 240
    damping_count = 80
    weight_penalty: ClassVar[float] = 11  # L2, on the weights behind the factors' prior mean
    bias_weight_penalty: ClassVar[float] = 14  # and behind the bias's

    @property
    def row_layout(self) -> RowLayout:
        prior = RowField.PRIOR_MEAN | RowField.PRIOR_WEIGHTS
        return super().row_layout._replace(users=prior, items=prior)

    def unknown_items_are_rare(self, item_counts: np.ndarray) -> bool:
        """Return False: a rare item has factors from its prior mean, unlike an unknown one."""
        return False

    def _regression(self, axis: int) -> PriorRegression:
        per_rating = self.settings.regularization.factors(axis)
        per_row = per_rating * self.prior_count
        return PriorRegression(
            self.row_layout, per_row, per_rating, self.weight_penalty, self.bias_weight_penalty
        )

    def after_sweep(self, blocks: Sweeper, stripes: Stripes) -> Stripes:
        """Take one step of both sides' regressions, as one graph of four sparse products."""
        graph = blocks.graph()
        each = partial(blocks.each, graph)
        # Each list is indexed by the side whose factors are regressed. Their weights, and so the
        # direction of the weights, belong to the rows of the other side.
        weight_directions, mean_directions, line_searches = [], [], []
        for axis in range(2):
            regression, other = self._regression(axis), 1 - axis
            residuals = each(implicit_prior.weighted_residuals, [stripes[axis]], regression)
            gradients = blocks.product(graph, other, residuals)
            found = each(implicit_prior.search_direction, [stripes[other], gradients], regression)
            weight_directions.append(each(getitem, [found], 0))
            mean_directions.append(blocks.product(graph, axis, weight_directions[axis]))
            slopes = each(getitem, [found], 1)
            curvatures = each(
                implicit_prior.curvature, [stripes[axis], mean_directions[axis]], regression
            )
            line_searches.append(graph.merge(add_up, slopes + curvatures))

        # These tasks change the stripes. Each waits for both line searches, and therefore for every
        # task that reads a stripe.
        tasks = []
        for axis in range(2):
            other = 1 - axis
            tasks += each(
                blocks.changing(_take_steps),
                [stripes[axis], mean_directions[axis], weight_directions[other]],
                line_searches[axis],
                line_searches[other],
                self._regression(axis),
            )
        return blocks.persist_stripes(graph, tasks)

    def saved_arrays(self, stripe: np.ndarray, axis: int, scale: float) -> dict[str, np.ndarray]:
        return saved_prior_weights(stripe, axis, self.row_layout, self.settings.n_factors, scale)

    def ridge_penalty(
        self, side: FactorSide, axis: int, scale: float, error: float
    ) -> RidgePenalty:
        penalty = super().ridge_penalty(side, axis, scale, error)
        return penalty._replace(count_exponent=implicit_prior.COUNT_EXPONENT, converged=True)
