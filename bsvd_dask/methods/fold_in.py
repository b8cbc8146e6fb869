"""Rows for users and items that training did not see."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import Ids, join
from bsvd_dask.kernels.sorting import bincount
from bsvd_dask.kernels.spmm import Confidence
from bsvd_dask.methods.registry import solver_of
from bsvd_dask.methods.ridge import RowValues, penalty_shape, sum_rows
from bsvd_dask.methods.time_trees import TimeTrees
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model
from bsvd_dask.model.time_bias import TimeBias

_NOBODY = Ids(pa.array([0]), True)


def _grown(model: Model, axis: int, new: pa.Array) -> Model:
    old = model.sides[axis]
    ids = Ids.sort(join(old.ids.values, new), maybe_numbers=old.ids.numeric)
    places, sources = ids.locate(old.ids.values), np.full(len(ids), -1)
    sources[places] = np.arange(len(places))
    model = model.with_side(axis, old.take(sources, ids))
    if axis and model.users.rated is not None:
        model = model.with_side(
            0, replace(model.users, rated=model.users.rated.remap_columns(places))
        )
    return model


def admit(model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> tuple[Model, CSR]:
    """The model with a blank row for each id of `ratings` that it lacks, and the users' lists.

    `ratings` are positions in the two `ids`, values and any times.
    """
    columns = []
    for axis, (given, codes) in enumerate(zip(ids, ratings.arrays, strict=False)):
        known, used = model.sides[axis].ids, bincount(codes, len(given)) > 0
        spelled = known.spelled(given.values)
        if len(new := spelled.filter(used & (known.locate(spelled) < 0))):
            model = _grown(model, axis, new.unique())
        columns.append(model.sides[axis].ids.locate(spelled)[codes].astype(np.uint32))
    columns.append(ratings.ratings)
    if model.time_binning is not None:
        seconds = model.seconds(ratings.times)
        columns.append(np.full(len(ratings.ratings), np.nan) if seconds is None else seconds)
    return model, CSR.from_coo(model.shape, tuple(columns)).distinct()


def _with_time_bins(model: Model, rows: np.ndarray, lists: CSR) -> Model:
    """The model with time terms for the users at `rows`, who have none, from their `lists`."""
    if (time_bias := model.time_bias) is None:
        return model
    items = ((time_bias.item_periods + model.items.baseline_bias[:, None]) / model.scale).ravel()
    found = TimeTrees.of(lists, time_bias.binning, model.rating_scale).user_bins(
        items, time_bias.binning.user_penalties, model.scale
    )
    time_bins = CSR.join(model.shape[0], [time_bias.user_bins, found], [slice(None), rows])
    return model.with_side(0, replace(model.users, time_bins=time_bins))


def untimed(lists: CSR, first: int, time_bias: TimeBias | None) -> CSR:
    """The ratings of the users from row `first` on, less what time adds to them."""
    if time_bias is None:
        return lists
    pairs = lists.rows.astype(np.int64) + first, lists.indices.astype(np.int64)
    terms = sum(time_bias.terms(axis, rows, lists.times) for axis, rows in enumerate(pairs))
    return CSR(lists.indptr, lists.indices, (lists.data - terms).astype(np.float32))


def _compact(lists: CSR) -> tuple[CSR, np.ndarray]:
    """Lists that count only the others that they have, and those others."""
    others, codes = np.unique(lists.indices, return_inverse=True)
    return replace(lists, indices=codes.astype(np.uint32)), others


def _svd_vectors(model: Model, axis: int, lists: CSR, others: np.ndarray) -> np.ndarray:
    other, confidence = model.sides[1 - axis], Confidence(model.mean, model.scale)
    assert other.svd_vectors is not None
    assert model.eigenvalues is not None
    vectors, counts = other.svd_vectors[others, : puresvd.RANK], other.counts[others]
    if axis:
        sums = sum_rows(lists, puresvd.scaled_vectors(vectors, counts, 0), confidence)
        return puresvd.project_items(sums, model.eigenvalues)
    covariance = other.cached(
        "covariance", partial(puresvd.score_covariance, other.svd_vectors, model.eigenvalues)
    )
    sums = sum_rows(lists, puresvd.scaled_vectors(vectors, counts, 1), confidence)
    return puresvd.normalise_users(sums, covariance)


def _place(model: Model, axis: int, rows: np.ndarray, lists: CSR) -> Model:
    """Solve `rows` from their `lists`. That writes into the side's arrays, which must be new."""
    own, (lists, others) = model.sides[axis], _compact(lists)
    blank = RowValues._make(np.zeros_like(getattr(own, name)[rows]) for name in RowValues._fields)
    solver = solver_of(model).row_solver(model, axis, others, folding_in=True)
    solved = solver.solve(lists, lists, blank, np.zeros(len(rows)))
    values = solved._asdict() | {"counts": lists.counts}
    if own.svd_vectors is not None:
        values["svd_vectors"] = _svd_vectors(model, axis, lists, others)
    for name, part in values.items():
        getattr(own, name)[rows] = part
    return model.with_side(axis, replace(own))  # without what was derived from the blank rows


def with_visitor(model: Model, rated: CSR) -> Model:
    """The model's items with one user, who has these ratings."""
    penalty_shape(model)  # from all users, and not from this one
    alone = replace(model, users=model.users.take(np.array([-1]), _NOBODY))
    return _place(alone, 0, np.array([0]), untimed(rated, 0, alone.time_bias))


def fold_in(model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> tuple[Model, int]:
    """The model with the new ones of `ids`, and how many ratings could not be used.

    One is of use if its user or its item is new, and either is known or shares a rating with
    someone who is.
    """
    codes = ratings.users, ratings.items
    old = [
        side.ids.locate(i.values)[c] >= 0
        for side, i, c in zip(model.sides, ids, codes, strict=True)
    ]
    linked = np.any([np.isin(column, column[old[0] | old[1]]) for column in codes], axis=0)
    usable = linked & ~(old[0] & old[1])
    if not usable.any():
        return model, len(usable)
    model, by_user = admit(model, ids, ratings.take(usable))
    new = [np.flatnonzero(side.counts == 0) for side in model.sides]
    model = _with_time_bins(model, new[0], by_user.take(new[0]))
    plain = untimed(by_user, 0, model.time_bias)
    # New users are solved again once the new items that they rated have values.
    for axis in (0, 1, 0) if len(new[1]) else (0,):
        if len(rows := new[axis]):
            lists = (plain.transposed(model.shape[1]) if axis else plain).take(rows)
            model = _place(model, axis, rows, lists)
    if model.users.rated is not None:
        model = model.with_side(0, replace(model.users, rated=model.users.rated.merged(by_user)))
    return model, int(np.count_nonzero(~usable))
