"""A whole method in one class and one registration: prediction = mean + the item's damped mean.

b_i = sum over the item's ratings of (r - mean) / (n_i + DAMPING)
"""

import numpy as np

from bsvd_dask.factors.methods.hyperparameters import Hyperparameters, PerGroup
from bsvd_dask.factors.methods.registry import register
from bsvd_dask.factors.methods.solver import EpochResult, Solver
from bsvd_dask.kernels import memory

DAMPING = 5


@register
class ItemMeans(Solver):
    name = "item-means"
    defaults = Hyperparameters(0, PerGroup.all(0), PerGroup.all(0), n_epochs=1)

    def training_units(self, distribution):
        return distribution.raw(distribution.mean)  # the blocks hold r - mean

    def run_epoch(self, blocks, stripes, epoch, last_error):
        stripes, _ = blocks.sweep(self, stripes)
        return EpochResult(stripes, self.scorer(blocks).mean_squared_error(stripes, 0))

    def saved_arrays(self, stripe, axis, scale):
        return {"counts_at_fit": memory.scalars(stripe)[:, memory.COUNT]}

    def row_solver(self, model, axis, others, *, folding_in):
        solver = ItemMeans(self.settings)
        solver.axis, solver.mean = axis, model.offset
        return solver

    # The step of the sweep.

    def begin(self, stripe, axis):
        memory.scalars(stripe)[:, memory.BIAS] = 0

    def run(self, block, users, items):
        rows, residuals = block.records[1], block.records[2].view(np.float32)
        scalars = memory.scalars(items)
        shares = residuals / (scalars[rows, memory.COUNT] + DAMPING)
        np.add.at(scalars[:, memory.BIAS], rows, shares)
        return 0

    # The row solver, for fold-in and update.

    def solve(self, ratings, start, staleness):
        if self.axis == 0:
            return start
        sums = np.bincount(ratings.rows, ratings.data - self.mean, len(ratings))
        return start._replace(bias=sums / (ratings.counts + DAMPING))
