"""Fitting the biases that vary with time, by turns on users and on items.

One level of each side's terms gets a lighter penalty if the ratings call for it.
"""

from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.trees import UNIT, Ridges, evidence, likeliest, solve_tree
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Units
from bsvd_dask.model.moments import Forest
from bsvd_dask.model.timeline import MINUTES_A_DAY, NO_TIMES, Clock, Timeline
from bsvd_dask.ratings.spread import widest
from bsvd_dask.training.by_user import gather_lists

_USER_RIDGES = 2, 40, 50, 18, 25  # of the bias, drift, day, sitting and minute
_ITEM_RIDGES = 2, 80
# What a lighter penalty must gain. A sitting also shares a taste, which factors explain better.
_USER_MARGIN, _ITEM_MARGIN = 0.006, 0.001
_PERIODS, _MOST_CELLS = 30, 2**23  # a large catalogue gets fewer periods
_ROUNDS = 3
_SAMPLE = 2**19  # about the most ratings from which the users' penalties are chosen
_LONGEST = 2**31 * 60  # seconds


def _span(lists: Lists) -> tuple[float, float]:
    assert lists.times is not None
    return np.fmin.reduce(lists.times, initial=np.inf), np.fmax.reduce(lists.times, initial=-np.inf)


def _squares(residuals: np.ndarray) -> float:
    return float(np.rint(np.square(residuals) * UNIT).sum(dtype=np.float64))


def _user_evidence(
    lists: Lists, rows: np.ndarray, stride: int, items: np.ndarray, *args: Any
) -> np.ndarray:
    """From every `stride`-th user. The last row has the residuals' squares and their count."""
    part = Forest.of(lists.take(np.flatnonzero(rows % stride == 0)), *args)
    found = evidence(*part.tree(items), _USER_RIDGES)
    return np.vstack([found, [_squares(part.values - items[part.cells]), len(part.values)]])


def _item_sums(part: Forest, items: np.ndarray, ridges: Ridges | None) -> np.ndarray:
    """Each cell's sum and count of what the users' terms leave, and then all their squares."""
    residuals = part.values if ridges is None else part.residuals(items, ridges)
    weights = np.rint(residuals * UNIT), None
    return np.append([np.bincount(part.cells, w, len(items)) for w in weights], _squares(residuals))


def _clock(runner: Runner, parts: list[Handle], n_items: int, unit: float) -> Clock:
    first, last = map(float, runner.reduce(_span, parts, merge=widest))
    if first > last:
        raise ValueError(NO_TIMES)
    if last - first > _LONGEST:
        raise ValueError(
            "The times span over 4,000 years. Write them all in one unit, and leave the cell "
            "empty where a rating has no time."
        )
    start = first // 86400 * 86400
    days = int((last - start) // 86400) + 1
    period = -(-days // min(max(_MOST_CELLS // n_items, 2), _PERIODS))
    return Clock(unit, start, last, period * MINUTES_A_DAY, _USER_RIDGES)


def fit_timeline(
    runner: Runner,
    parts: list[Handle],
    rows: list[Any],
    shape: tuple[int, int],
    unit: float,
    units: Units,
) -> Timeline:
    """The time terms of the `Lists` in `parts`, whose users are their `rows`.

    They are fitted beside plain biases, which are then dropped: training learns those.
    """
    clock = _clock(runner, parts, shape[1], unit)
    settings, n_periods, scale = (clock, units), clock.n_periods, units.scale
    timed, edges = runner.map(Forest.of, parts, *settings), [np.arange(shape[1] + 1) * n_periods]
    (items,) = runner.send([np.zeros(shape[1] * n_periods, np.float32)])
    ridges: Ridges | None = None
    for _ in range(_ROUNDS):
        totals = runner.reduce(_item_sums, timed, items, ridges)
        cells = (totals[:-1].reshape(2, -1).T / [UNIT, 1]).astype(np.float32, order="C")
        count, found = totals[len(cells) : -1].sum(), evidence(cells, edges, _ITEM_RIDGES)
        bias, terms = solve_tree(
            cells, edges, likeliest(_ITEM_RIDGES, found, totals[-1], count, _ITEM_MARGIN)
        )
        (items,) = runner.send([terms])
        if ridges is None:
            graph, codes = Graph(), runner.send(np.arange(shape[0])[part] for part in rows)
            tasks = graph.each(
                _user_evidence, [parts, codes], int(count // _SAMPLE + 1), items, *settings
            )
            found = np.sum(runner.compute(graph, tasks), axis=0)
            ridges = likeliest(_USER_RIDGES, found[:-1], found[-1, 0], found[-1, 1], _USER_MARGIN)
    moments = gather_lists(runner, runner.map(Forest.moments, timed, items, ridges, scale), rows)
    # A period without ratings takes the value of the last that had some.
    latest = np.where(cells[:, 1].reshape(-1, n_periods) > 0, np.arange(n_periods), 0)
    periods = (terms.reshape(-1, n_periods) - bias[:, None]) * np.float32(scale)
    return Timeline(
        clock._replace(ridges=ridges or ()),
        moments,
        np.take_along_axis(periods, np.maximum.accumulate(latest, 1), 1),
    )
