"""Keeping a forgotten user's old rows out of `history=`, should that user return.

With times, nothing is kept of who was forgotten. For everybody who joins after the fit, the rows
from before their first counted event are ignored.

If a user's times are missing, lie in the future or are only positions, old rows cannot be told from
new ones. A salted hash recognises such a user on their return. All their rows in `history` are then
ignored, and the model keeps the new ones itself.
"""

import hashlib
import secrets
from dataclasses import replace
from operator import attrgetter

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.input_report import PendingReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import POSITIONS, from_seconds, to_seconds
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.ids import TEXT, match_key
from bsvd_dask.item_item.part import present_of
from bsvd_dask.model.model import Forgotten, Model

_NO_EVENT_YET = np.finfo(np.float64).max  # This is later than any time, but is not infinite.


def _hashes(model: Model, users: np.ndarray, salt: str) -> np.ndarray:
    """Return a uint64 for each of the rows `users`, the same for every spelling of its id."""
    ids = match_key(model.users.ids.values.take(users).cast(TEXT)).to_pylist()
    hashes = (hashlib.blake2b(each.encode(), digest_size=8, key=salt.encode()) for each in ids)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "<u8")


def with_forgotten(model: Model, users: np.ndarray) -> Model:
    """Return the model with the hashes of the rows `users`."""
    if not len(users):
        return model
    salt, earlier = model.forgotten or (secrets.token_hex(16), np.empty(0, np.uint64))
    hashes = np.union1d(earlier, _hashes(model, users, salt))
    return replace(model, forgotten=Forgotten(salt, hashes))


def _with_joined(model: Model, users: np.ndarray, first: np.ndarray) -> Model:
    """Set `Side.since` for `users` who had no ratings. `first` serves only a model with times."""
    first = np.full(len(users), -np.inf) if model.time_unit in (None, POSITIONS) else first.copy()
    if (forgotten := model.forgotten) is not None and len(users):
        # NumPy 2.0's other kind, a lookup table, overflows on large uint64.
        hashes = _hashes(model, users, forgotten.salt)
        first[np.isin(hashes, forgotten.hashes, kind="sort")] = np.inf
    if (first == -np.inf).all():
        return model
    since = model.users.since
    since = np.full(model.shape[0], -np.inf) if since is None else since.copy()
    since[users] = first
    return model.with_side(0, replace(model.users, since=since))


def with_featured_users(before: Model, model: Model) -> Model:
    """Return the model with `Side.since` set for the users whom features have added to `before`."""
    if model.shape[0] == before.shape[0]:
        return model
    users = np.flatnonzero(before.users.ids.locate(model.users.ids.values) < 0)
    return _with_joined(model, users, np.full(len(users), _NO_EVENT_YET))


def with_first_events(model: Model, new: CSR) -> Model:
    """Return the model with `Side.since` set for the `new` ratings, which `counts` still lack."""
    users = np.flatnonzero(new.counts)
    first, now = np.full(len(users), np.nan), present_of(model)
    if model.time_unit not in (None, POSITIONS) and new.times is not None:
        first = np.fmin.reduceat(new.times, new.indptr[users])
        first[np.isnan(first)] = -np.inf if now is None else now
        if model.users.since is not None:  # a late event may be the first
            since = model.users.since.copy()
            since[users] = np.where(since[users] < np.inf, np.minimum(since[users], first), np.inf)
            model = model.with_side(0, replace(model.users, since=since))
    joins = model.users.counts[users] == 0
    return _with_joined(model, users[joins], first[joins])


def _rows_since(part: RatingColumns, since: np.ndarray, unit: float | None) -> RatingColumns:
    starts = since[part.users]
    if unit is None or part.times is None:
        return part.take(starts < np.inf)
    return part.take((starts < np.inf) & ~(to_seconds(part.times, unit) < starts))


def _returned_rows(model: Model, history: EncodedRatings) -> RatingColumns | None:
    """Return `Side.returned` in the codes of `history`, less the ids that `history` lacks."""
    if (pairs := model.users.returned) is None:
        return None
    users = history.ids[0].locate(model.users.ids.values.take(pairs.rows))
    items = history.ids[1].locate(model.items.ids.values.take(pairs.indices))
    times = np.full(len(users), np.nan) if history.timed else None
    if history.timed and pairs.times is not None and model.time_unit is not None:
        times = from_seconds(pairs.times, model.time_unit)
    codes = users.astype(np.uint32), items.astype(np.uint32)
    rows = RatingColumns(*codes, pairs.data, times, pairs.types)
    return rows.take((users >= 0) & (items >= 0))


def counted_history(history: Ratings, model: Model) -> Ratings:
    """Return the rows of `history` that count for `model`."""
    if (since := model.users.since) is None:
        return history
    model = model.without_ratings

    def read(runner: Runner) -> EncodedRatings:
        encoded = history.encoded(runner)
        rows = model.users.ids.locate(encoded.ids[0].values)
        starts = runner.send([np.where(rows >= 0, since[rows], -np.inf)])
        parts = runner.map(_rows_since, encoded.parts, *starts, model.time_unit)
        if (returned := _returned_rows(model, encoded)) is not None:
            parts += runner.send([returned])
        sizes = runner.gather(runner.map(attrgetter("size"), parts))
        return replace(encoded, parts=parts, sizes=sizes)

    origin = replace(history.origin, lazy=history.lazy)
    return Ratings(origin, read, Resources(), PendingReport(), events=history.events)
