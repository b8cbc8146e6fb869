"""Rows for users and items that training did not see."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from bsvd_dask.kernels.products import Liking
from bsvd_dask.kernels.sorting import tally
from bsvd_dask.model import picks
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model
from bsvd_dask.model.moments import Forest
from bsvd_dask.model.solve import Solved, Solver, penalty_shape, sum_rows
from bsvd_dask.model.timeline import Timeline
from bsvd_dask.ratings.ids import Ids, join

_ONE_SIDED = 0.7  # of training's penalty is enough where the other side cannot fit the same noise
_NOBODY = Ids(pa.array([0]), True)


def _grown(model: Model, axis: int, new: pa.Array) -> Model:
    old = model.sides[axis]
    ids = Ids.sort(join(old.ids.values, new), maybe_numbers=old.ids.numeric)
    places, sources = ids.locate(old.ids.values), np.full(len(ids), -1)
    sources[places] = np.arange(len(places))
    model = model.changed(axis, ids=ids, **old.take(sources, ids).parts)
    if axis and model.users.rated is not None:
        model = model.changed(0, rated=model.users.rated.renamed(places))
    return model


def admit(
    model: Model, ids: tuple[Ids, Ids], ratings: tuple[np.ndarray, ...]
) -> tuple[Model, Lists]:
    """The model with a blank row for each id of `ratings` that it lacks, and the users' lists.

    `ratings` are positions in the two `ids`, values and any times.
    """
    columns = []
    for axis, (given, codes) in enumerate(zip(ids, ratings, strict=False)):
        known, used = model.sides[axis].ids, tally(codes, len(given)) > 0
        spelled = known.spelled(given.values)
        if len(new := spelled.filter(used & (known.locate(spelled) < 0))):
            model = _grown(model, axis, new.unique())
        columns.append(model.sides[axis].ids.locate(spelled)[codes].astype(np.uint32))
    columns.append(ratings[2])
    if model.clock is not None:
        seconds = model.seconds(*ratings[3:])
        columns.append(np.full(len(ratings[2]), np.nan) if seconds is None else seconds)
    return model, Lists.group(model.shape, tuple(columns)).distinct()


def _with_moments(model: Model, rows: np.ndarray, lists: Lists) -> Model:
    """The model with time terms for the users at `rows`, who have none, from their `lists`."""
    if (timeline := model.timeline) is None:
        return model
    items = ((timeline.periods + model.items.baseline_bias[:, None]) / model.scale).ravel()
    found = Forest.of(lists, timeline.clock, model.units).moments(
        items, timeline.clock.ridges, model.scale
    )
    moments = Lists.join(model.shape[0], [timeline.moments, found], [slice(None), rows])
    return model.changed(0, moments=moments)


def untimed(lists: Lists, first: int, timeline: Timeline | None) -> Lists:
    """The ratings of the users from row `first` on, less what time adds to them."""
    if timeline is None:
        return lists
    pairs = lists.rows.astype(np.int64) + first, lists.others.astype(np.int64)
    terms = sum(timeline.terms(axis, rows, lists.times) for axis, rows in enumerate(pairs))
    return Lists(lists.edges, lists.others, (lists.values - terms).astype(np.float32))


def _compact(lists: Lists) -> tuple[Lists, np.ndarray]:
    """Lists that count only the others that they have, and those others."""
    others, codes = np.unique(lists.others, return_inverse=True)
    return replace(lists, others=codes.astype(np.uint32)), others


def _picks(model: Model, axis: int, lists: Lists, others: np.ndarray) -> np.ndarray:
    other, liking = model.sides[1 - axis], Liking(model.mean, model.scale)
    assert other.picks is not None
    assert model.strengths is not None
    vectors, counts = other.picks[others, : picks.RANK], other.counts[others]
    if axis:
        sums = sum_rows(lists, picks.table_of(vectors, counts, 0), liking)
        return picks.new_items(sums, model.strengths)
    if "spread" not in other.derived:
        other.derived["spread"] = picks.spread_of(other.picks, model.strengths)
    sums = sum_rows(lists, picks.table_of(vectors, counts, 1), liking)
    return picks.finish_users(sums, other.derived["spread"])


def _place(model: Model, axis: int, rows: np.ndarray, lists: Lists) -> Model:
    """Solve `rows` from their `lists`. That writes into the side's arrays, which must be new."""
    own, (lists, others) = model.sides[axis], _compact(lists)
    blank = Solved._make(np.zeros_like(getattr(own, name)[rows]) for name in Solved._fields)
    solver = Solver.of(model, axis, others)
    if (ridge := solver.ridge).settled:
        lighter = {name: getattr(ridge, name) * _ONE_SIDED for name in ("per_row", "per_rating")}
        solver = replace(solver, ridge=ridge._replace(**lighter))
    solved = solver.solve(lists, lists, blank, np.zeros(len(rows)))
    values = solved._asdict() | {"counts": lists.counts}
    if own.picks is not None:
        values["picks"] = _picks(model, axis, lists, others)
    for name, part in values.items():
        getattr(own, name)[rows] = part
    return model.changed(axis)  # without what was derived from the blank rows


def with_visitor(model: Model, rated: Lists) -> Model:
    """The model's items with one user, who has these ratings."""
    penalty_shape(model)  # from all users, and not from this one
    alone = replace(model, users=model.users.take(np.array([-1]), _NOBODY))
    return _place(alone, 0, np.array([0]), untimed(rated, 0, alone.timeline))


def fold_in(
    model: Model, ids: tuple[Ids, Ids], ratings: tuple[np.ndarray, ...]
) -> tuple[Model, int]:
    """The model with the new ones of `ids`, and how many ratings could not be used.

    One is of use if its user or its item is new, and either is known or shares a rating with
    someone who is.
    """
    codes = ratings[:2]
    old = [
        side.ids.locate(i.values)[c] >= 0
        for side, i, c in zip(model.sides, ids, codes, strict=True)
    ]
    linked = np.any([np.isin(column, column[old[0] | old[1]]) for column in codes], axis=0)
    usable = linked & ~(old[0] & old[1])
    if not usable.any():
        return model, len(usable)
    model, by_user = admit(model, ids, tuple(column[usable] for column in ratings))
    new = [np.flatnonzero(side.counts == 0) for side in model.sides]
    model = _with_moments(model, new[0], by_user.take(new[0]))
    plain = untimed(by_user, 0, model.timeline)
    # New users are solved again once the new items that they rated have values.
    for axis in (0, 1, 0) if len(new[1]) else (0,):
        if len(rows := new[axis]):
            lists = (plain.transposed(model.shape[1]) if axis else plain).take(rows)
            model = _place(model, axis, rows, lists)
    if model.users.rated is not None:
        model = model.changed(0, rated=model.users.rated.merged(by_user))
    return model, int(np.count_nonzero(~usable))
