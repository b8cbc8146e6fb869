"""Anchors: a row's factors decay towards a sum of weights over its ratings, and not towards zero.

Anchors stay fixed during an epoch, which keeps blocks independent. After it, the weights take over
what their raters' factors have in common, and the factors stay as they are. All of that is one
graph of products with who rated what, on the CPU.
"""

from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import add_up
from bsvd_dask.kernels import anchors, rows
from bsvd_dask.kernels.anchors import Regression
from bsvd_dask.kernels.rows import Form, Plane
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.sweep import Stripes, Sweeper


def _counts(stripe: np.ndarray) -> np.ndarray:
    return rows.scalars(stripe)[:, rows.COUNT, None].copy()


def _own_parts(stripe: Any, form: Form) -> np.ndarray:
    stripe = np.asarray(stripe)
    with np.errstate(all="ignore"):  # a fit that diverges is reported as that
        return rows.as_table(form.view(stripe, 0) - form.view(stripe, 0, Plane.ANCHOR))


def _absorb(stripe: np.ndarray, sums: np.ndarray, form: Form) -> None:
    weights = form.view(stripe, 1, Plane.WEIGHTS)
    weights += (sums - weights) / (_counts(stripe) + 1)


def _weights(stripe: np.ndarray, form: Form) -> np.ndarray:
    return rows.as_table(form.view(stripe, 1, Plane.WEIGHTS))


def _set_means(stripe: np.ndarray, sums: np.ndarray, form: Form) -> None:
    form.view(stripe, 0, Plane.ANCHOR)[:] = sums / _counts(stripe)


def _average(host: Sweeper, graph: Graph, stripes: Stripes, form: Form) -> list[Handle]:
    """For `csvd`, whose users' anchors are the means of their items' weights."""
    sums = host.product(graph, 1, graph.each(_own_parts, [stripes[0]], form))
    items = graph.each(host.changing(_absorb), [stripes[1], sums], form)
    sums = host.product(graph, 0, graph.each(_weights, [items], form))
    return graph.each(host.changing(_set_means), [stripes[0], sums], form) + items


def _advance(
    stripe: np.ndarray,
    moves: np.ndarray,
    direction: np.ndarray,
    own_sums: np.ndarray,
    other_sums: np.ndarray,
    settings: Regression,
) -> None:
    anchors.advance(stripe, moves, own_sums, Plane.ANCHOR, settings)
    anchors.advance(stripe, direction, other_sums, Plane.WEIGHTS, settings)


def _regress(host: Sweeper, graph: Graph, stripes: Stripes, recipe: Recipe) -> list[Handle]:
    """One step of the ridge regressions of kernels/anchors.py, for both sides."""
    assert recipe.ridges is not None
    here = [graph.each(np.asarray, [side]) for side in stripes]  # off the GPU, once
    directions, moves, sums = [], [], []
    for axis in range(2):
        penalty = recipe.regularization[axis]
        settings = Regression(recipe.form, penalty * recipe.prior, penalty, *recipe.ridges)
        strays = graph.each(anchors.weighted_strays, [here[axis]], settings)
        pulls = host.product(graph, 1 - axis, strays)
        found = graph.each(anchors.direction, [here[1 - axis], pulls], settings)
        direction, slopes = (graph.each(getitem, [found], n) for n in range(2))
        directions.append(direction)
        moves.append(host.product(graph, axis, direction))
        bends = graph.each(anchors.curvature, [here[axis], moves[axis]], settings)
        sums.append(graph.merge(add_up, slopes + bends))
    # Each of these waits for both sums, and so for every task that reads a stripe.
    change = host.changing(_advance)
    return [
        task
        for own, other in ((0, 1), (1, 0))
        for task in graph.each(
            change, [here[own], moves[own], directions[other]], sums[own], sums[other], settings
        )
    ]


def refit_anchors(host: Sweeper, stripes: Stripes, recipe: Recipe) -> Stripes:
    """What follows each epoch."""
    graph, n = Graph(), host.layout.n_stripes
    if recipe.ridges is None:
        tasks = _average(host, graph, stripes, recipe.form)
    else:
        tasks = _regress(host, graph, stripes, recipe)
    done = host.runner.persist(graph, tasks, crew=host.crew)
    return done[:n], done[n:]
