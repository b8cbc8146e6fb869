"""Mini-batch processing of users, so that a job on millions of them needs bounded memory.

`Batches` cuts a range of rows into equal parts. `ratings_by_batch` shuffles a data set into one CSR
matrix for each. `BatchedPass` runs a task on each batch of users, with what they have rated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import to_seconds
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.errors import InputError
from bsvd_dask.model.model import Model, take_or_zero

Result = TypeVar("Result")

# Memory is counted in entries. A rating is one entry.
_ENTRIES = 2**21  # about the most in one batch
ENTRIES_PER_RESULT = 8  # for each row of a table of top-N lists
_SCORES_WORTH_A_TASK = 2**22
_MAX_BATCHES = 2**12
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Batches:
    """The rows 0 to `total` - 1, cut into `count` consecutive ranges.

    `count` is a power of two. The last batches may be smaller than the others, or empty.
    """

    total: int
    count: int

    @classmethod
    def of(cls, total: int, entries: float, work: float, runner: Runner) -> "Batches":
        """Choose enough batches to bound the memory of each, and to keep all threads busy.

        `entries` is the memory that all rows need together, and `work` is their number of scores.
        """
        for_memory = entries / _ENTRIES
        for_threads = min(_TASKS_PER_THREAD * runner.threads(), work / _SCORES_WORTH_A_TASK)
        return cls(total, power_of_two(min(max(for_memory, for_threads), total, _MAX_BATCHES)))

    @property
    def size(self) -> int:
        """The number of rows in a full batch."""
        return -(-self.total // self.count)

    @property
    def bounds(self) -> list[int]:
        """Batch n has the rows `bounds[n]:bounds[n + 1]`."""
        return [min(n * self.size, self.total) for n in range(self.count + 1)]

    @property
    def slices(self) -> list[slice]:
        """The rows of each batch."""
        return [slice(start, stop) for start, stop in pairwise(self.bounds)]


def model_rows(ratings: EncodedRatings, model: Model) -> list[np.ndarray]:
    """Return the model's row for each user code, and for each item code. An unknown id gets -1."""
    sides = zip(model.sides, ratings.ids, strict=True)
    return [side.ids.locate(ids.values) for side, ids in sides]


def _renumber(
    part: RatingColumns, positions: list[np.ndarray] | None, unit: float | None
) -> Columns:
    """Convert a partition to COO columns: row, column, value and, if `unit` is set, seconds.

    `ratings_by_batch` describes `positions` and `unit`.
    """
    kept: slice | np.ndarray = slice(None)
    columns = part.users, part.items, part.ratings
    if positions is not None:
        users, items = positions[0][part.users], positions[1][part.items]
        kept = np.flatnonzero((users >= 0) & (items >= 0))
        columns = users[kept].astype(np.uint32), items[kept].astype(np.uint32), part.ratings[kept]
    if unit is None:
        return columns
    if part.times is None:  # ratings without a time count as the most recent
        return *columns, np.full(len(columns[0]), np.inf)
    return *columns, to_seconds(part.times[kept], unit)


def _batch_of_user(columns: Columns, batch_size: int) -> np.ndarray:
    return columns[0] // np.uint32(batch_size)


def _batch_matrix(users: slice, n_items: int, events: bool, *parts: Columns) -> CSR:
    """Build one batch's matrix. Its row 0 is the user `users.start`."""
    shifted = [(part[0] - np.uint32(users.start), *part[1:]) for part in parts]
    matrix = CSR.from_coo((users.stop - users.start, n_items), *shifted)
    if events:
        return matrix.sum_duplicates()
    return matrix.distinct()  # two ids of a source, such as 5 and "5.0", may be one in the model


def ratings_by_batch(
    ratings: EncodedRatings,
    positions: list[np.ndarray] | None,
    batches: Batches,
    runner: Runner,
    *,
    unit: float | None = None,
    events: bool = False,
) -> list[Handle]:
    """Group ratings by user. Return a handle to a `CSR` matrix for each batch of users.

    `positions[0][code]` is a user's row among all batches, and `positions[1][code]` is an item's
    column. Ratings of a user or an item at position -1 are left out. Without `positions`, the
    codes themselves serve. If `unit` is given, the matrices keep the times; see `to_seconds`. With
    `events`, the counts of a repeated pair add up.
    """
    parts = runner.map(_renumber, ratings.parts, *runner.send([positions]), unit)
    targets = consume_and_shuffle(runner, parts, batches.count, _batch_of_user, batches.size)
    slices = batches.slices
    n_items = ratings.shape[1] if positions is None else int(positions[1].max()) + 1

    def add_task(graph: Graph, number: int, batch_parts: list[Handle]) -> Handle:
        return graph.add(
            _batch_matrix, slices[number], n_items, events, *batch_parts, placement=number
        )

    return consume_targets(runner, targets, add_task)


@dataclass(frozen=True)
class Selection:
    """The distinct users, or items, that a call asks about."""

    ids: pa.Array
    rows: np.ndarray  # each id's row in the model, or -1 if the model has not seen it

    def __len__(self) -> int:
        return len(self.rows)


def _rows_of(matrix: CSR | None, rows: np.ndarray) -> CSR:
    return CSR.empty(len(rows)) if matrix is None else matrix.take(rows)


def without_times(matrix: CSR) -> CSR:
    """Return the same entries, without any times."""
    return CSR(*matrix.triple)


class UserBatch(NamedTuple):
    """Some users, and what is known of them. Each matrix has a row for each user."""

    number: int  # of the batch
    rows: np.ndarray  # each user's row in the model, or -1
    history: CSR  # their ratings or events, from which their lists are computed
    withheld: CSR  # items that they have seen, but that the model was not trained on

    @classmethod
    def of(cls, model: Model, rows: np.ndarray, number: int = 0) -> "UserBatch":
        """Return what the model keeps of the users at `rows`."""
        history = _rows_of(model.users.rated, rows)
        if model.events is None:
            history = without_times(history)
        return cls(number, rows, history, _rows_of(model.users.withheld, rows))

    def seen(self) -> CSR:
        """Return all the items that each user is known to have."""
        return without_times(self.history).merged(self.withheld)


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


@dataclass
class BatchedPass:
    """One pass over the selected users, with only a few batches in memory at a time."""

    model: Model
    selection: Selection
    batches: Batches  # over the positions in `selection`
    history: EncodedRatings | None  # the users' ratings, besides those that the model keeps
    runner: Runner

    def _history_by_batch(self) -> Sequence[Handle | None]:
        """Return the selected users' part of `history`, as a matrix for each batch."""
        if self.history is None:
            return [None] * self.batches.count
        user_ids, item_ids = self.history.ids
        codes = user_ids.locate(self.selection.ids)
        users = np.full(len(user_ids), -1)  # each code's position in the selection
        users[codes[codes >= 0]] = np.flatnonzero(codes >= 0)
        items = self.model.items.ids.locate(item_ids.values)
        events = self.model.events
        return ratings_by_batch(
            self.history,
            [users, items],
            self.batches,
            self.runner,
            unit=events and events.time_unit,
            events=events is not None,
        )

    def results(
        self, task: Callable[..., Result], args: Callable[[int], Sequence[Handle]], start: int = 0
    ) -> Iterator[Result]:
        """Yield `task(batch, model, *args(batch.number))` for each `UserBatch` from `start` on."""
        runner, slices, rows = self.runner, self.batches.slices, self.selection.rows
        histories = self._history_by_batch()
        (model,) = runner.send([self.model.without_ratings], once=True)
        at_once = _TASKS_PER_THREAD * runner.threads()
        for first in range(start, len(slices), at_once):
            numbers = range(first, min(first + at_once, len(slices)))
            sent = runner.send(UserBatch.of(self.model, rows[slices[n]], n) for n in numbers)
            graph = Graph()
            tasks = [
                graph.add(_run_batch, task, batch, histories[n], model, *args(n), placement=n)
                for n, batch in zip(numbers, sent, strict=True)
            ]
            yield from runner.compute(graph, tasks)
            runner.made_progress()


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
    if for_exclude_seen and model.events is None:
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
        return UserBatch.of(model, user.rows)
    runner = runner.for_job(history)

    def attempt() -> UserBatch:
        users = BatchedPass(model, user, Batches(1, 1), history.encoded(runner), runner)
        return next(users.results(_batch_itself, lambda _: ()))

    return runner.retrying(attempt)
