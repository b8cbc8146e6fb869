"""Taking new and changed ratings into a fitted model.

The rows that they touch move as a ridge regression would, first the users and then the items. Time
terms are fitted anew, and the ranking vectors take one more step on all ratings.
"""

import warnings
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.blocks.by_user import RatingsByUser
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.batches import Batches, kept_ratings, need_ratings, ratings_by_batch
from bsvd_dask.inference.evaluate import model_rows
from bsvd_dask.kernels.csr import find_entries
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.kernels.spmm import Confidence
from bsvd_dask.methods.fold_in import admit, untimed
from bsvd_dask.methods.registry import solver_of
from bsvd_dask.methods.ridge import sum_rows
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model
from bsvd_dask.model.time_bias import no_times_error
from bsvd_dask.training.update_batches import RowBatches

_WORK_PER_RATING = 16  # in scores
_MOST_ITEM_BATCHES = 64  # each takes a piece from every batch of users


def _with_picks(model: Model, users: RowBatches, items: RowBatches, fresh: CSR) -> Model:
    confidence, counts = Confidence(model.mean, model.scale), model.items.counts
    if model.users.svd_vectors is None or model.items.svd_vectors is None:
        return model
    known = model.users.svd_vectors[:, : puresvd.RANK]

    def there_and_back(table: np.ndarray) -> np.ndarray:
        # The users' sums are at hand, but for the fresh ratings.
        sums, touched = aligned_columns(known), np.flatnonzero(fresh.counts)
        sums[touched] += sum_rows(fresh.take(touched), table, confidence)[:, : puresvd.RANK]
        puresvd.scale_by_counts(sums, model.users.counts, 0)
        return items.sums(sums, confidence, puresvd.RANK)

    vectors, found = puresvd.subspace_iteration(model.items.svd_vectors, counts, 1, there_and_back)
    eigenvalues = tuple(found.tolist())
    sums = users.sums(puresvd.scaled_vectors(vectors, counts, 1), confidence, puresvd.RANK + 2)
    user_vectors = puresvd.normalise_users(sums, puresvd.score_covariance(vectors, eigenvalues))
    return replace(
        model,
        users=replace(model.users, svd_vectors=user_vectors),
        items=replace(model.items, svd_vectors=vectors),
        eigenvalues=eigenvalues,
    )


def _overlay(
    kept: CSR, rest: tuple[CSR, np.ndarray], history: CSR | None
) -> tuple[CSR, CSR, np.ndarray]:
    """All ratings of some users, those that the model has yet to learn, and each user's doubts.

    `rest` are the new ratings, and each user's count in the model. A rating that is sent again, or
    that is older than the one there, is not learnt.
    """
    (new, learnt), earlier = rest, kept if history is None else history.merged(kept)
    # A model without ratings learnt `history`, except that this may hold the new ones already.
    known, owed = (kept, 0) if len(kept.indices) else (earlier, earlier.counts - learnt)
    places, stale = find_entries(known.indptr, known.indices, rows := new.rows, new.indices)
    there, same = places[stale], known.data[places[stale]] == new.data[stale]
    if known.times is not None and new.times is not None:
        same = (new.times[stale] < known.times[there]) | same & ~(
            new.times[stale] > known.times[there]
        )
    stale[stale] = same
    repeats = np.bincount(rows[stale], minlength=len(new))
    fresh = new.where(~stale | (repeats <= owed)[rows])
    return earlier.merged(new.where(~stale)), fresh, (owed > 0) & (repeats > owed)


def _list_users(
    model: Model, new: CSR, history: EncodedRatings | None, runner: Runner
) -> tuple[RowBatches, CSR]:
    """All ratings by user, and those of `new` that the model has yet to learn."""
    counts, graph = model.users.counts, Graph()
    size = max(int(counts.sum()), 0 if history is None else len(history)) + len(new.indices)
    batches = Batches.of(len(new), size, _WORK_PER_RATING * size, runner)
    past: list[Any] = [None] * batches.count
    if history is not None:
        unit = model.time_binning and model.time_binning.unit
        past = ratings_by_batch(history, model_rows(history, model), batches, runner, unit=unit)
    kept = runner.send(kept_ratings(model, np.arange(len(new))).split(batches.bounds))
    rest = runner.send((new.cut(at.start, at.stop), counts[at]) for at in batches.slices)
    found = graph.each(_overlay, [kept, rest, past])
    done = runner.persist(
        graph, [task for n in range(3) for task in graph.each(getitem, [found], n)]
    )
    parts, fresh, doubts = (done[n * batches.count :][: batches.count] for n in range(3))
    if len(unclear := np.flatnonzero(np.concatenate(runner.gather(doubts)))):
        raise ValueError(
            f"Some new ratings of the user {_named(model, unclear)} are in history too, and the "
            "model has learnt only a part of those, so it cannot tell them apart. Pass only "
            "earlier ratings as history, or only unlearnt ones as new."
        )
    return RowBatches(runner, 0, batches, parts), RatingsByUser(
        runner, fresh, batches.slices, model.shape
    ).gather()


def _named(model: Model, rows: np.ndarray) -> str:
    return repr(model.users.ids.values[int(rows[0])].as_py())


def _check_history(model: Model, counts: np.ndarray, history: EncodedRatings | None) -> None:
    if len(short := np.flatnonzero(counts < model.users.counts)):
        raise ValueError(
            f"history has {counts[short[0]]:,} ratings of the user {_named(model, short)}, but the "
            f"model has learnt from {model.users.counts[short[0]]:,}. Pass all ratings so far, "
            "those of earlier updates too. To forget ratings, fit again."
        )
    if history is not None and (n := sum((rows < 0).sum() for rows in model_rows(history, model))):
        warnings.warn(
            f"history has {n:,} users or items that the model has not learnt, and they are left "
            "out. Pass their ratings as new ones.",
            stacklevel=2,
        )


def _by_user(model: Model, users: RowBatches) -> RatingsByUser:
    return RatingsByUser(users.runner, users.parts, users.batches.slices, model.shape)


def _with_time_terms(model: Model, users: RowBatches) -> tuple[Model, RowBatches]:
    """The model with time terms fitted anew, and the ratings less those."""
    if model.time_binning is None:
        return model, users
    runner, graph, batches = users.runner, Graph(), users.batches
    time_bias = solver_of(model).fit_time_bias(
        _by_user(model, users), model.time_binning.unit, model.rating_scale
    )
    if time_bias is None:
        return model, users
    tasks = graph.each(untimed, [users.parts, batches.bounds[:-1]], *runner.send([time_bias]))
    return model.with_time_bias(time_bias), replace(users, parts=runner.persist(graph, tasks))


def _update(before: Model, new: CSR, history: EncodedRatings | None, runner: Runner) -> Model:
    users, fresh = _list_users(before, new, history, runner)
    _check_history(before, counts := users.counts(), history)
    if not len(fresh.indices):
        return before
    model = before.with_side(0, replace(before.users, counts=counts))
    if model.users.rated is not None:
        model = model.with_side(0, replace(model.users, rated=_by_user(model, users).gather()))
    ends = np.append(
        fresh.data[fresh.data == model.rating_scale.winsorise(fresh.data)], model.bounds
    )
    model, users = _with_time_terms(
        replace(model, bounds=(float(ends.min()), float(ends.max()))), users
    )

    items = users.transposed(Batches(model.shape[1], min(users.batches.count, _MOST_ITEM_BATCHES)))
    model = model.with_side(1, replace(model.items, counts=items.counts()))
    fresh = untimed(fresh, 0, model.time_bias)
    model = users.solved(model, fresh, before.users.counts)
    model = items.solved(model, fresh.transposed(model.shape[1]), before.items.counts)
    return _with_picks(model, users, items, fresh)


def update(model: Model, ratings: Ratings, history: Ratings | None, runner: Runner) -> Model:
    """The model with these ratings in it. Only a lazy `history` is worked on by a cluster."""
    need_ratings(model, history)
    ids, piece = ratings.collect(runner)
    runner = runner.for_job(history)

    def attempt() -> Model:
        table = None if history is None else history.encoded(runner)
        if model.time_binning is not None and (
            piece.times is None or (table is not None and not table.timed)
        ):
            raise no_times_error()
        return _update(*admit(model, ids, piece), table, runner)

    return runner.retrying(attempt)
