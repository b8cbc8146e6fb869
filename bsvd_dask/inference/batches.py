"""Users in batches, each with the lists of what its users have rated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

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
from bsvd_dask.model.model import Model

_ENTRIES = 2**21  # about the most ratings or results in a batch
_WORTH_A_TASK = 2**22  # scores
RESULT = 8  # a place in a list weighs as much as this many ratings
_MOST_BATCHES = 2**12
NO_RATINGS = (
    "This model does not keep its training ratings, so it does not know what each user has rated. "
    "Pass them as history=, or fit with keep_ratings=True."
)


@dataclass(frozen=True)
class Batches:
    """Rows from 0 to `total`, in `count` runs, which is a power of two. The last may be empty."""

    total: int
    count: int

    @classmethod
    def of(cls, total: int, entries: float, work: float, runner: Runner) -> "Batches":
        """Batches that each hold few enough `entries`, and share `work` among the threads."""
        busy = min(4 * runner.threads(), work / _WORTH_A_TASK)
        return cls(total, power_of_two(min(max(entries / _ENTRIES, busy), total, _MOST_BATCHES)))

    @property
    def size(self) -> int:
        return -(-self.total // self.count)

    @property
    def bounds(self) -> list[int]:
        return [min(n * self.size, self.total) for n in range(self.count + 1)]

    @property
    def slices(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.bounds)]


def _located(
    part: RatingColumns, places: list[np.ndarray], least: float, unit: float | None
) -> Columns:
    users, items = places[0][part.users], places[1][part.items]
    kept = np.flatnonzero((users >= 0) & (items >= 0) & (part.ratings >= np.float32(least)))
    columns = users[kept].astype(np.uint32), items[kept].astype(np.uint32), part.ratings[kept]
    if unit is None or part.times is None:
        return columns
    return *columns, to_seconds(part.times[kept], unit)


def _by_batch(piece: Columns, size: int) -> np.ndarray:
    return piece[0] // np.uint32(size)


def _lists(users: slice, n_items: int, *pieces: Columns) -> CSR:
    shifted = [(piece[0] - np.uint32(users.start), *piece[1:]) for piece in pieces]
    return CSR.from_coo(
        (users.stop - users.start, n_items), *shifted
    ).distinct()  # 5 and "5.0" are one


def ratings_by_batch(
    table: EncodedRatings,
    places: list[np.ndarray],
    batches: Batches,
    runner: Runner,
    *,
    least: float = -np.inf,
    unit: float | None = None,
) -> list[Handle]:
    """A table's ratings of at least `least`, as `CSR` for each batch.

    `places` number the table's users and items; those with -1 are left out. Times come along if
    they have a `unit`.
    """
    parts = runner.map(_located, table.parts, *runner.send([places]), least, unit)
    targets = consume_and_shuffle(runner, parts, batches.count, _by_batch, batches.size)
    slices, n_items = batches.slices, int(places[1].max()) + 1
    return consume_targets(
        runner,
        targets,
        lambda graph, n, pieces: graph.add(_lists, slices[n], n_items, *pieces, placement=n),
    )


@dataclass(frozen=True)
class Selection:
    """Distinct users, and each one's row in the model, or -1."""

    ids: pa.Array
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)


def kept_ratings(model: Model, rows: np.ndarray) -> CSR:
    """What the model keeps of these users' ratings."""
    return CSR.empty(len(rows)) if model.users.rated is None else model.users.rated.take(rows)


def _run(task: Callable[..., Any], own: tuple[Any, ...], history: CSR | None, *args: Any) -> Any:
    number, rows, kept = own
    kept = CSR(kept.indptr, kept.indices, kept.data)
    return task(number, rows, kept if history is None else kept.merged(history), *args)


@dataclass
class BatchedPass:
    """One pass over an audience, of which only a few batches are in memory at a time."""

    model: Model
    selection: Selection
    batches: Batches
    history: EncodedRatings | None
    exclude_seen: bool
    runner: Runner

    def _histories(self) -> Sequence[Handle | None]:
        if (table := self.history) is None:
            return [None] * self.batches.count
        codes, users = table.ids[0].locate(self.selection.ids), np.full(table.shape[0], -1)
        users[codes[codes >= 0]] = np.flatnonzero(codes >= 0)
        places = [users, self.model.items.ids.locate(table.ids[1].values)]
        return ratings_by_batch(table, places, self.batches, self.runner)

    def _own(self, number: int, users: slice) -> tuple[Any, ...]:
        rows = self.selection.rows[users]
        return number, rows, kept_ratings(self.model, rows if self.exclude_seen else rows * 0 - 1)

    def results(
        self, task: Callable[..., Any], args: Callable[[int], Sequence[Any]], start: int = 0
    ) -> Iterator[Any]:
        """`task(batch, rows, seen lists, model, *args(batch))` for each batch from `start` on."""
        runner, histories, slices = self.runner, self._histories(), self.batches.slices
        (model,), at_once = (
            runner.send([self.model.without_ratings], once=True),
            4 * runner.threads(),
        )
        for first in range(start, len(slices), at_once):
            graph, numbers = Graph(), range(first, len(slices))[:at_once]
            sent = runner.send(self._own(n, slices[n]) for n in numbers)
            tasks = [
                graph.add(_run, task, own, histories[n], model, *args(n), placement=n)
                for n, own in zip(numbers, sent, strict=True)
            ]
            yield from runner.compute(graph, tasks)
            runner.made_progress()


def need_ratings(model: Model, history: Ratings | None, cure: str = "") -> None:
    """Refuse to go on without the ratings that the model was trained on."""
    if history is None and model.users.rated is None:
        raise ValueError(NO_RATINGS + cure)
