"""Constrained users: factors = an own part + the mean of a weight vector over the rated items.

Only the own part is regularized, so the mean is an *anchor* that the factors decay towards. It
stays fixed during an epoch, which keeps blocks independent. After the epoch, the weights take over
what the own parts of their raters have in common, and the factors stay as they are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bsvd_dask.kernels import rows
from bsvd_dask.kernels.products import add_planes
from bsvd_dask.kernels.rows import Form, Plane, Tiled
from bsvd_dask.training.sweep import Stripes, Sweeper

_PLANES = Plane.ANCHOR, Plane.WEIGHTS  # of users and of items


def _counts(stripe: np.ndarray) -> np.ndarray:
    return rows.scalars(stripe)[:, rows.COUNT, None].copy()


@dataclass(frozen=True)
class _Gather:
    """Sum into the plane of the side `axis` that of the other side, over who rated what.

    First into the items, W_i = (n_i * W_i + the sum of the raters' own parts) / (n_i + 1), with
    the own parts in the anchors' place; then into the users.
    """

    form: Form
    axis: int

    def begin(self, device: Any, stripe: np.ndarray, axis: int) -> None:
        plane = self.form.view(stripe, axis, _PLANES[axis])
        if axis == 0:
            plane[:] = self.form.view(stripe, 0) - plane if self.axis == 1 else 0
        else:
            plane *= _counts(stripe) if self.axis == 1 else 1 / (_counts(stripe) + 1)

    def run(self, device: Any, block: Tiled, users: Any, items: Any, threads: int) -> int:
        target, source = _PLANES[self.axis], _PLANES[1 - self.axis]
        add_planes(block, (users, items), self.form, self.axis, target, source)
        return 0


def _sums_to_means(stripe: np.ndarray, axis: int, form: Form) -> None:
    form.view(stripe, axis, Plane.ANCHOR)[:] /= _counts(stripe)


def refit_anchors(host: Sweeper, stripes: Stripes, form: Form) -> Stripes:
    """What follows each epoch, on the CPU."""
    for axis in (1, 0):
        stripes, _ = host.sweep(_Gather(form, axis), stripes)
    return host.change(_sums_to_means, stripes, [0], form)
