"""Fitting the biases that vary with time, by turns on users and on items.

A user's terms nest: a minute in a sitting in a day in a period in all time. So do an item's: a
period in all time. One level of each side gets a lighter penalty if the ratings call for it.
"""

from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.spans import edges_of
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.solve import FARTHEST
from bsvd_dask.model.timeline import MINUTES_A_DAY, NO_TIMES, Clock, Timeline
from bsvd_dask.training.by_user import gather_lists
from bsvd_dask.training.trees import UNIT, Ridges, evidence, likeliest, solve_tree, to_children

_USER_RIDGES = 2, 40, 50, 18, 25  # of the bias, drift, day, sitting and minute
_ITEM_RIDGES = 2, 80
# What a lighter penalty must gain. A sitting also shares a taste, which factors explain better.
_USER_MARGIN, _ITEM_MARGIN = 0.006, 0.001
_PERIODS, _MOST_CELLS = 30, 2**23  # a large catalogue gets fewer periods
_ROUNDS = 3
_LONGEST = 2**31 * 60  # seconds


class _Part(NamedTuple):
    """Some users' ratings that have times, in the order of user and time."""

    cells: np.ndarray  # item * periods + period
    values: np.ndarray  # standardised
    firsts: list[np.ndarray]  # the users' tree; the last level's children are ratings
    minutes: Lists  # the tree's leaves


def _span(lists: Lists) -> tuple[float, float]:
    assert lists.times is not None
    return np.fmin.reduce(lists.times, initial=np.inf), np.fmax.reduce(lists.times, initial=-np.inf)


def _widest(*spans: tuple[float, float]) -> tuple[float, float]:
    return min(span[0] for span in spans), max(span[1] for span in spans)


def _by_time(lists: Lists, clock: Clock, n_periods: int, mean: float, scale: float) -> _Part:
    assert lists.times is not None
    lists = lists.where(~np.isnan(lists.times))
    minutes = clock.minutes(lists.times).astype(np.uint32)  # type: ignore[arg-type]
    shape, cargo = (
        (len(lists), int(minutes.max(initial=0)) + 1),
        np.arange(len(minutes), dtype="u4"),
    )
    by_time = Lists.group(shape, (users := lists.rows, minutes, cargo))
    order, minutes = by_time.values.view(np.uint32), by_time.others

    starts = np.arange(len(order))
    firsts: list[np.ndarray] = []
    for width in (*clock.widths[::-1], 2**32 - 1):
        spans = minutes[starts] // np.uint32(width)
        new = np.ones(len(starts), bool)
        new[1:] = (spans[1:] != spans[:-1]) | (users[starts[1:]] != users[starts[:-1]])
        firsts.insert(0, np.flatnonzero(new))
        starts = starts[firsts[0]]
    edges = edges_of(np.bincount(users[firsts[-1]], minlength=len(lists)))
    cells = lists.others[order].astype(np.int64) * n_periods + minutes // clock.period
    values = ((lists.values[order] - np.float64(mean)) / scale).clip(-FARTHEST, FARTHEST)
    leaves = Lists(edges, minutes[firsts[-1]], np.empty(0, np.float32))
    return _Part(cells, values.astype(np.float32), firsts, leaves)


def _forest(part: _Part, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    *firsts, leaves = part.firsts
    sums = np.add.reduceat(residuals, leaves, dtype=np.float64)
    return sums, np.diff(leaves, append=len(residuals)), firsts


def _squares(residuals: np.ndarray) -> float:
    return float(np.rint(np.square(residuals, dtype=np.float64) * UNIT).sum())


def _user_evidence(part: _Part, items: np.ndarray) -> np.ndarray:
    """The last row has the residuals' squares and their count."""
    residuals = part.values - items[part.cells]
    found = evidence(*_forest(part, residuals), _USER_RIDGES)
    return np.vstack([found, [_squares(residuals), len(residuals)]])


def _user_terms(part: _Part, items: np.ndarray, ridges: Ridges) -> list[np.ndarray]:
    """The five terms of each minute, given the items' terms."""
    sums, counts, firsts = _forest(part, part.values - items[part.cells])
    terms, nodes = solve_tree(sums, counts, firsts, ridges), np.arange(len(sums))
    for depth in reversed(range(len(firsts))):
        parents = to_children(np.arange(len(firsts[depth])), firsts[depth], len(terms[depth + 1]))
        nodes = parents[nodes]
        terms.append(terms[depth][nodes])
    return [*terms[: len(firsts) : -1], terms[len(firsts)]]


def _item_sums(part: _Part, items: np.ndarray, ridges: Ridges | None) -> np.ndarray:
    """Each cell's sum and count of what the users' terms leave, and then all their squares."""
    residuals = part.values
    if ridges is not None:
        explained = np.sum(_user_terms(part, items, ridges), axis=0)
        residuals = residuals - to_children(explained, part.firsts[-1], len(residuals))
    weights = np.rint(residuals * UNIT), None
    return np.append([np.bincount(part.cells, w, len(items)) for w in weights], _squares(residuals))


def _moments(part: _Part, items: np.ndarray, ridges: Ridges, scale: float) -> Lists:
    terms = np.stack(_user_terms(part, items, ridges)[1:], axis=1, dtype=np.float32) * np.float32(
        scale
    )
    return Lists(part.minutes.edges, part.minutes.others, terms)


def _clock(runner: Runner, parts: list[Handle], n_items: int, unit: float) -> tuple[Clock, int]:
    first, last = map(float, runner.reduce(_span, parts, merge=_widest))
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
    return Clock(unit, start, last, period * MINUTES_A_DAY), -(-days // period)


def fit_timeline(
    runner: Runner,
    parts: list[Handle],
    rows: list[Any],
    shape: tuple[int, int],
    unit: float,
    mean: float,
    scale: float,
) -> Timeline:
    """The time terms of the `Lists` in `parts`, whose users are their `rows`.

    They are fitted beside plain biases, which are then dropped: training learns those.
    """
    clock, n_periods = _clock(runner, parts, shape[1], unit)
    timed = runner.map(_by_time, parts, clock, n_periods, mean, scale)
    items = runner.send([np.zeros(shape[1] * n_periods, np.float32)])[0]
    firsts = [np.arange(shape[1]) * n_periods]
    ridges: Ridges | None = None
    for _ in range(_ROUNDS):
        totals = runner.reduce(_item_sums, timed, items, ridges)
        sums, counts = totals[:-1].reshape(2, -1) / [[UNIT], [1]]
        found = evidence(sums, counts, firsts, _ITEM_RIDGES)
        chosen = likeliest(_ITEM_RIDGES, found, totals[-1], counts.sum(), _ITEM_MARGIN)
        bias, periods = solve_tree(sums, counts, firsts, chosen)
        (items,) = runner.send([(np.repeat(bias, n_periods) + periods).astype(np.float32)])
        if ridges is None:
            found = runner.reduce(_user_evidence, timed, items)
            ridges = likeliest(_USER_RIDGES, found[:-1], found[-1, 0], found[-1, 1], _USER_MARGIN)
    moments = gather_lists(runner, runner.map(_moments, timed, items, ridges, scale), rows)
    # A period without ratings takes the value of the last that had some.
    latest = np.where(counts.reshape(-1, n_periods) > 0, np.arange(n_periods), 0)
    periods = np.take_along_axis(
        periods.reshape(-1, n_periods), np.maximum.accumulate(latest, 1), 1
    )
    return Timeline(clock, moments, (periods * scale).astype(np.float32))
