"""Taking new and changed ratings into a fitted model.

The rows that they touch move as a ridge regression would, first the users and then the items. Time
terms are fitted anew, and the ranking vectors take one more step on all ratings.
"""

import warnings
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.products import Liking
from bsvd_dask.kernels.rows import as_table
from bsvd_dask.kernels.spans import find
from bsvd_dask.model import picks
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model
from bsvd_dask.model.newcomers import admit, untimed
from bsvd_dask.model.solve import sum_rows
from bsvd_dask.model.timeline import NO_TIMES
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.table import Table
from bsvd_dask.serving.batches import Batches, kept_lists, list_table, need_ratings
from bsvd_dask.serving.evaluate import located
from bsvd_dask.serving.sides import Side
from bsvd_dask.training.by_user import gather_lists
from bsvd_dask.training.timeline import fit_timeline

_WORK_PER_RATING = 16  # in scores
_MOST_ITEM_BATCHES = 64  # each takes a piece from every batch of users


def _with_picks(model: Model, users: Side, items: Side, fresh: Lists) -> Model:
    liking, counts = Liking(model.mean, model.scale), model.items.counts
    if model.users.picks is None or model.items.picks is None:
        return model
    known = model.users.picks[:, : picks.RANK]

    def there_and_back(table: np.ndarray) -> np.ndarray:
        # The users' sums are at hand, but for the fresh ratings.
        sums, touched = as_table(known), np.flatnonzero(fresh.counts)
        sums[touched] += sum_rows(fresh.take(touched), table, liking)[:, : picks.RANK]
        picks.weigh(sums, model.users.counts, 0)
        return items.sums(sums, liking, picks.RANK)

    vectors, found = picks.iterate(model.items.picks, counts, 1, there_and_back)
    strengths = tuple(found.tolist())
    sums = users.sums(picks.table_of(vectors, counts, 1), liking, picks.RANK + 2)
    model = model.changed(0, picks=picks.finish_users(sums, picks.spread_of(vectors, strengths)))
    return replace(model.changed(1, picks=vectors), strengths=strengths)


def _overlay(
    kept: Lists, rest: tuple[Lists, np.ndarray], history: Lists | None
) -> tuple[Lists, Lists, np.ndarray]:
    """All ratings of some users, those that the model has yet to learn, and each user's doubts.

    `rest` are the new ratings, and each user's count in the model. A rating that is sent again, or
    that is older than the one there, is not learnt.
    """
    (new, learnt), earlier = rest, kept if history is None else history.merged(kept)
    # A model without ratings learnt `history`, except that this may hold the new ones already.
    known, owed = (kept, 0) if len(kept.others) else (earlier, earlier.counts - learnt)
    places, stale = find(known.edges, known.others, rows := new.rows, new.others)
    there, same = places[stale], known.values[places[stale]] == new.values[stale]
    if known.times is not None and new.times is not None:
        same = (new.times[stale] < known.times[there]) | same & ~(
            new.times[stale] > known.times[there]
        )
    stale[stale] = same
    repeats = np.bincount(rows[stale], minlength=len(new))
    fresh = new.where(~stale | (repeats <= owed)[rows])
    return earlier.merged(new.where(~stale)), fresh, (owed > 0) & (repeats > owed)


def _list_users(
    model: Model, new: Lists, history: Table | None, runner: Runner
) -> tuple[Side, Lists]:
    """All ratings by user, and those of `new` that the model has yet to learn."""
    counts, graph = model.users.counts, Graph()
    size = max(int(counts.sum()), 0 if history is None else len(history)) + len(new.others)
    batches = Batches.of(len(new), size, _WORK_PER_RATING * size, runner)
    past: list[Any] = [None] * batches.count
    if history is not None:
        unit = model.clock and model.clock.unit
        past = list_table(history, located(history, model), batches, runner, unit=unit)
    kept = runner.send(kept_lists(model, np.arange(len(new))).split(batches.bounds))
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
    return Side(runner, 0, batches, parts), gather_lists(runner, fresh, batches.slices)


def _named(model: Model, rows: np.ndarray) -> str:
    return repr(model.users.ids.values[int(rows[0])].as_py())


def _check_history(model: Model, counts: np.ndarray, history: Table | None) -> None:
    if len(short := np.flatnonzero(counts < model.users.counts)):
        raise ValueError(
            f"history has {counts[short[0]]:,} ratings of the user {_named(model, short)}, but the "
            f"model has learnt from {model.users.counts[short[0]]:,}. Pass all ratings so far, "
            "those of earlier updates too. To forget ratings, fit again."
        )
    if history is not None and (n := sum((rows < 0).sum() for rows in located(history, model))):
        warnings.warn(
            f"history has {n:,} users or items that the model has not learnt, and they are left "
            "out. Pass their ratings as new ones.",
            stacklevel=2,
        )


def _with_time_terms(model: Model, users: Side) -> tuple[Model, Side]:
    """The model with time terms fitted anew, and the ratings less those."""
    if model.clock is None:
        return model, users
    runner, graph, batches = users.runner, Graph(), users.batches
    timeline = fit_timeline(
        runner, users.parts, batches.slices, model.shape, model.clock.unit, model.units
    )
    tasks = graph.each(untimed, [users.parts, batches.bounds[:-1]], *runner.send([timeline]))
    return model.with_timeline(timeline), replace(users, parts=runner.persist(graph, tasks))


def _update(before: Model, new: Lists, history: Table | None, runner: Runner) -> Model:
    users, fresh = _list_users(before, new, history, runner)
    _check_history(before, counts := users.counts(), history)
    if not len(fresh.others):
        return before
    model = before.changed(0, counts=counts)
    if model.users.rated is not None:
        model = model.changed(0, rated=gather_lists(runner, users.parts, users.batches.slices))
    ends = np.append(
        fresh.values[fresh.values == model.units.pulled_in(fresh.values)], model.bounds
    )
    model, users = _with_time_terms(
        replace(model, bounds=(float(ends.min()), float(ends.max()))), users
    )

    items = users.transposed(Batches(model.shape[1], min(users.batches.count, _MOST_ITEM_BATCHES)))
    model, fresh = model.changed(1, counts=items.counts()), untimed(fresh, 0, model.timeline)
    model = users.solved(model, fresh, before.users.counts)
    model = items.solved(model, fresh.transposed(model.shape[1]), before.items.counts)
    return _with_picks(model, users, items, fresh)


def update(model: Model, ratings: Ratings, history: Ratings | None, runner: Runner) -> Model:
    """The model with these ratings in it. Only a lazy `history` is worked on by a cluster."""
    need_ratings(model, history)
    ids, piece = ratings.collect(runner)
    runner = runner if history is not None and history.suits(runner) else runner.local

    def attempt() -> Model:
        table = None if history is None else history.table(runner)
        if model.clock is not None and (len(piece) < 4 or (table is not None and not table.timed)):
            raise ValueError(NO_TIMES)
        return _update(*admit(model, ids, piece), table, runner)

    return runner.retrying(attempt)
