"""Passes over users in batches, each of which comes with what its users have rated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from bsvd_dask.data.batches import TASKS_PER_THREAD, Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.gpu import DeviceRunner, Gpus
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import GpuMemoryError, InputError
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero

Result = TypeVar("Result")

ENTRIES_PER_RESULT = 8  # A row of a table of top-N lists takes the memory of this many ratings.


@dataclass(frozen=True)
class Selection:
    """The distinct users, or items, that a call asks about."""

    ids: pa.Array
    rows: np.ndarray  # each id's row in the model, or -1 if the model has not seen it

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, positions: slice) -> "Selection":
        """Return the ids at some consecutive positions."""
        return Selection(self.ids[positions], self.rows[positions])


def _rows_of(matrix: CSR | None, rows: np.ndarray) -> CSR:
    return CSR.empty(len(rows)) if matrix is None else matrix.take(rows)


def without_times(matrix: CSR) -> CSR:
    """Return the same entries, without any times."""
    return CSR(*matrix.triple, types=matrix.types)


class UserBatch(NamedTuple):
    """Some users, and what is known of them. Each matrix has a row for each user."""

    number: int  # of the batch
    rows: np.ndarray  # each user's row in the model, or -1
    history: CSR  # their ratings or events, from which their lists are computed
    marked: CSR  # items that they have seen, but that the model was not trained on

    @classmethod
    def of(cls, model: Model, users: Selection, number: int = 0) -> "UserBatch":
        """Return what the model keeps of some users."""
        history, marks = _rows_of(model.users.rated, users.rows), model.known_marks
        if model.events is None:
            history = without_times(history)
        marked = CSR.empty(len(users)) if marks is None else marks.of_users(users.ids)
        return cls(number, users.rows, history, marked)

    def excluded(self, model: Model, *, exclude_seen: bool) -> CSR:
        """Return the items to leave out of each user's list. Marks hold in either case."""
        return model.excluded(self.history, exclude_seen=exclude_seen).merged(self.marked)


def check_history(
    model: Model, rows: np.ndarray, counts: np.ndarray, noun: str, advice: str
) -> None:
    """Raise an error if `history=` is incomplete: some user has fewer pairs than in training.

    `counts[n]` is the number of pairs that it has for the user at row `rows[n]`. The message calls
    the pairs `noun`, and ends with `advice`.
    """
    learnt = take_or_zero(model.users.counts, rows)
    if len(short := np.flatnonzero(counts + model.drift.uncounted_items < learnt)):
        user = model.users.ids.values[int(rows[short[0]])].as_py()
        raise InputError(
            f"history has {counts[short[0]]:,} {noun} of the user {user!r}, but the model has "
            f"learnt from {learnt[short[0]]:,}{advice}",
            "history",
        )


def _run_batch(
    task: Callable[..., Result], batch: UserBatch, history: CSR | None, model: Model, *args: object
) -> Result:
    if history is not None:
        batch = batch._replace(history=batch.history.merged(history))
        advice = (
            ", so their list would hold items that they have seen. Pass all that the model was "
            "trained and updated on."
        )
        check_history(model, batch.rows, batch.history.counts, "items", advice)
    return task(batch, model, *args)


def _group_history(
    history: EncodedRatings, model: Model, users: Selection, batches: Batches, runner: Runner
) -> list[Handle]:
    """Return the selected users' part of `history`, as a matrix in main memory for each batch."""
    (user_ids, item_ids), events = history.ids, model.events
    codes = user_ids.locate(users.ids)
    positions = np.full(len(user_ids), -1)  # each code's position in the selection
    positions[codes[codes >= 0]] = np.flatnonzero(codes >= 0)
    grouped = ratings_by_batch(
        history,
        [positions, model.items.ids.locate(item_ids.values)],
        batches,
        runner,
        unit=events and events.time_unit,
        events=model.event_types,
    )
    return runner.download(grouped.parts)


@dataclass
class BatchedPass:
    """One attempt at a pass over the selected users, with a few batches in memory at a time.

    `map_users` makes as many attempts as it takes.
    """

    model: Model
    selection: Selection
    batches: Batches  # over the positions in `selection`
    history: EncodedRatings | None  # the users' ratings, besides those that the model keeps
    runner: Runner
    grouped: list[Handle] | None = None  # in place of `history`: its matrix for each batch

    @classmethod
    def reading(
        cls,
        model: Model,
        users: Selection,
        batches: Batches,
        history: Ratings | None,
        runner: Runner,
        device_name: str,
    ) -> "BatchedPass":
        """Read `history` for a pass. Without a cluster, the named device groups it by user."""
        if history is not None and device_name != "cpu" and not runner.remote:
            on_gpu = DeviceRunner(runner, lambda _: Gpus.single(device_name))
            with suppress(GpuMemoryError):  # The CPU gives the same matrices.
                grouped = _group_history(history.encoded(on_gpu), model, users, batches, on_gpu)
                return cls(model, users, batches, None, runner, grouped)
        return cls(
            model, users, batches, None if history is None else history.encoded(runner), runner
        )

    def _history_by_batch(self) -> Sequence[Handle | None]:
        if self.history is None:
            return self.grouped or [None] * self.batches.count
        return _group_history(self.history, self.model, self.selection, self.batches, self.runner)

    def results(
        self, task: Callable[..., Result], args: Callable[[int], Sequence[Handle]], start: int = 0
    ) -> Iterator[Result]:
        """Yield `task(batch, model, *args(batch.number))` for each `UserBatch` from `start` on."""
        runner, slices, users = self.runner, self.batches.slices, self.selection
        histories = self._history_by_batch()
        (model,) = runner.send([self.model.without_ratings], once=True)
        at_once = TASKS_PER_THREAD * runner.threads()
        for first in range(start, len(slices), at_once):
            numbers = range(first, min(first + at_once, len(slices)))
            sent = runner.send(UserBatch.of(self.model, users.cut(slices[n]), n) for n in numbers)
            graph = Graph()
            tasks = [
                graph.add(_run_batch, task, batch, histories[n], model, *args(n), placement=n)
                for n, batch in zip(numbers, sent, strict=True)
            ]
            results = runner.compute(graph, tasks)
            runner.made_progress()
            yield from results
            del results


def map_users(
    task: Callable[..., Result],
    model: Model,
    users: Selection,
    batches: Batches,
    history: Ratings | None,
    runner: Runner,
    *,
    send_inputs: Callable[[], Sequence[Sequence[Handle]]] | None = None,
    device_name: str = "cpu",
) -> Iterator[Result]:
    """Yield `task(batch, model, *inputs[batch.number])` for each `UserBatch` of `users`, in order.

    `send_inputs` returns the `inputs`, and puts them on the workers if need be. If a worker is
    lost, it is called again, `history` is read again, and the pass resumes at the first batch that
    has not been yielded. `BatchedPass.reading` describes `device_name`.
    """
    running: Iterator[Result] | None = None

    def next_result(number: int) -> Result:
        nonlocal running
        results, running = running, None  # an attempt that fails is not resumed
        if results is None:
            inputs = [()] * batches.count if send_inputs is None else send_inputs()
            attempt = BatchedPass.reading(model, users, batches, history, runner, device_name)
            results = attempt.results(task, inputs.__getitem__, number)
        result, running = next(results), results
        return result

    for number in range(batches.count):
        yield runner.retrying(partial(next_result, number))


def need_ratings(model: Model, history: Ratings | None, *, for_exclude_seen: bool = False) -> None:
    """Raise an error unless the training ratings are at hand, in the model or as `history`.

    With `for_exclude_seen`, the message also offers to turn that option off.
    """
    if history is not None or model.users.rated is not None:
        return
    message = (
        "This model does not keep its training ratings, so it does not know what each user has "
        "rated. Pass them as history=, or fit with keep_ratings=True."
    )
    if for_exclude_seen and Factors in model:
        message += " Or pass exclude_seen=False."
        raise InputError(message, "history", "keep_ratings", "exclude_seen")
    raise InputError(message, "history", "keep_ratings")


def _batch_itself(batch: UserBatch, _: Model) -> UserBatch:
    return batch


def one_user(model: Model, user: Selection, history: Ratings | None, runner: Runner) -> UserBatch:
    """Return the batch of one user, with their ratings from the model and from `history`."""
    if user.rows[0] >= 0:
        need_ratings(model, history)
    if history is None or user.rows[0] < 0:
        return UserBatch.of(model, user)
    runner = runner.for_job(history)
    return next(map_users(_batch_itself, model, user, Batches(1, 1), history, runner))
