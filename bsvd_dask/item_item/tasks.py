"""Which terms each `Task` has, and where their weights start."""

import numpy as np

from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.weights import Audience, Matrix, Task, Weighting, Weights
from bsvd_dask.model.score_spec import Horizon

_ENDS, _RECENT = 1, slice(2, None)  # kinds of popularity: see trends.py
_SIMILARITIES = [Matrix.LOW_RANK, Matrix.NEIGHBORS, Matrix.TRANSITIONS]
_BY_ORDER = [Weighting.FADING, Weighting.LAST]
# A weight that is at least this breaks ties: by taste, or for unknown users by popularity.
_TIE_BREAK = 1e-3


def tasks_of(*, ordered: bool, repeats: bool) -> list[Task]:
    """Return the tasks of a log that has an order or not, and repeated events or not."""
    horizons: list[Horizon] = ["ahead", "next"] if ordered else ["ahead"]
    tasks = [Task(horizon, again) for horizon in horizons for again in sorted({False, repeats})]
    return [*tasks, Task("unknown"), *[Task("timeless")] * ordered]


def terms_of(lists: ListModel, task: Task) -> Weights:
    """Return a mask of the weights and exponents that are learnt for `task`."""
    used, n_kinds = Weights.zeros(bool), 1 + lists.trends.shape[1]
    personal, popular, rating, exponents = used
    kinds = np.arange(len(exponents)) < (1 if task.horizon == "timeless" else n_kinds)
    kinds[_ENDS] &= task.horizon == "next" or lists.trend_half_life is None
    popular[kinds, Audience.EVERYONE], rating[0] = True, not lists.confidence.events
    if task.horizon == "unknown":
        return used
    exponents[:] = popular[:, Audience.SHORT_HISTORY] = kinds
    personal[Weighting.ALL, : Matrix.TRANSITIONS] = True
    if task.horizon == "next":
        # A held-out last event may be old. Today's trends bear only on users who are active today.
        popular[_RECENT] = exponents[_RECENT] = False
        popular[_RECENT, Audience.ACTIVE] = kinds[_RECENT]
    learns_fading = task.horizon == "ahead" and lists.confidence.half_life is None
    if n_kinds > 1 and (task.horizon == "next" or learns_fading):
        personal[_BY_ORDER, : Matrix.BACKWARD] = True
        personal[Weighting.FADING, Matrix.BACKWARD] = task.horizon == "next"
        personal[Weighting.YOUNG, : Matrix.TRANSITIONS] = learns_fading and n_kinds > 2
        personal[Weighting.ALL, Matrix.TRANSITIONS] = task.horizon == "next"
        personal[Weighting.ALL + 1 :, Matrix.FLAT] = False
    if not lists.n_neighbors:  # That asks for a score that an export can hold.
        personal[:, Matrix.TRANSITIONS : Matrix.IDENTITY] = False
    if task.repeats:
        personal[:, Matrix.IDENTITY] = personal.any(axis=1)
        personal[Weighting.FREQUENT, Matrix.IDENTITY] = True
        personal[[Weighting.ALL, Weighting.FREQUENT], Matrix.REPEAT_RATES] = n_kinds > 1
    personal[Weighting.UNSEEN, Matrix.IDENTITY] = lists.confidence.types.seen_types is not None
    return used


def start_of(lists: ListModel, task: Task) -> Weights:
    """Return the weights that `task` has before any evidence."""
    start, used = Weights.zeros(), terms_of(lists, task)
    personal, popular, _, exponents = start
    personal[Weighting.ALL, [Matrix.LOW_RANK, Matrix.NEIGHBORS]] = 1, lists.settings.sparse
    personal[Weighting.FADING, : Matrix.BACKWARD] = 1 if task.horizon == "next" else 0.3
    personal[Weighting.FREQUENT, Matrix.IDENTITY] = 0.7 * task.repeats
    exponents[0], exponents[_RECENT] = 0.2 if lists.confidence.events else 0.15, 0.3
    popular[[0, _ENDS, _RECENT.start + 1], Audience.SHORT_HISTORY] = 0.4
    if task.horizon == "unknown":
        popular[:, Audience.EVERYONE] = popular.sum(axis=1)
    start = Weights.from_vector(start.to_vector() * used.to_vector())
    start.rating[:] = 0 if lists.confidence.events else 0.4
    return start


def only_popular(lists: ListModel, start: Weights) -> Weights:
    """Return the weights under which lists are the most popular items, of the kinds in `start`."""
    weights = Weights.zeros()
    weights.popular[:, Audience.EVERYONE] = start.popular.sum(axis=1) / start.popular.sum()
    weights.personal[:] = _TIE_BREAK * start.personal * lists.confidence.events
    return weights


def lowest_of(task: Task) -> Weights:
    """Return the lower bounds of the weights of `task`."""
    lowest = Weights(*(each - np.inf for each in Weights.zeros()))
    lowest.personal[:, _SIMILARITIES] = lowest.rating[:] = 0
    lowest.personal[Weighting.ALL, Matrix.LOW_RANK] = _TIE_BREAK
    lowest.popular[0, Audience.SHORT_HISTORY] = 0
    if task.horizon == "unknown":
        lowest.popular[:], lowest.popular[0] = 0, _TIE_BREAK
    return lowest
