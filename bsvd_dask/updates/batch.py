"""A batch of new rows, and how a model of events recognises one that it has taken before."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.events import batch_digest
from bsvd_dask.io.ids import Ids
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero

_MAX_DIGESTS = 1000


class Batch(NamedTuple):
    """The rows that are passed to `update` or `fold_in`."""

    ids: tuple[Ids, Ids]  # of the users and of the items
    columns: RatingColumns  # its codes are positions in `ids`, and events are `weighed`
    from_file: bool


def _appended(digests: tuple[str, ...], digest: str) -> tuple[str, ...]:
    return digests if digest in digests else (*digests, digest)[-_MAX_DIGESTS:]


def with_folded(model: Model, batch: Batch) -> Model:
    """Return the model with a note that `fold_in` took `batch`, unless its times will tell."""
    if (log := model.events) is None or not (log.time_unit is None or batch.columns.times is None):
        return model
    folded = _appended(log.folded, batch_digest(batch.ids, batch.columns))
    return replace(model, events=log._replace(folded=folded))


def _folded_in(model: Model, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Mark the pairs of rows that the model holds, and whose user or item joined after the fit."""
    pairs = model.users.returned if model.users.rated is None else model.users.rated
    marks = np.zeros(len(users), bool)
    if pairs is not None:
        for side, rows in zip(model.sides, (users, items), strict=True):
            if side.fitted_counts is not None:
                marks |= side.fitted_counts[rows] == 0
        marks &= (users >= 0) & (items >= 0)
        marks[marks] = pairs.contains(*(rows[marks].astype(np.uint32) for rows in (users, items)))
    return marks


def without_applied(
    model: Model, batch: Batch, *, has_history: bool
) -> tuple[Model, RatingColumns]:
    """Return the model with a note of `batch`, and those of its rows that were not applied before.

    The rows of an id that has been forgotten since then are new again.
    """
    log, events = model.events, batch.columns
    if log is None or not (batch.from_file or (has_history and log.folded)):
        return model, events
    digest, (user_rows, item_rows) = batch_digest(batch.ids, events), model.rows_of(batch.ids)
    users, items = user_rows[events.users], item_rows[events.items]
    if batch.from_file and digest in log.digests:
        counts = take_or_zero(model.users.counts, users), take_or_zero(model.items.counts, items)
        events = events.take(np.minimum(*counts) == 0)
    elif digest in log.folded:
        events = events.take(~_folded_in(model, users, items))
    digests = _appended(log.digests, digest) if batch.from_file else log.digests
    folded = tuple(each for each in log.folded if each != digest)
    return replace(model, events=log._replace(digests=digests, folded=folded)), events
