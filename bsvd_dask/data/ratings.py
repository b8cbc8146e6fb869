"""`Ratings`: the data set, in the one form in which the rest of the package meets its input."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings, consume_moving_to
from bsvd_dask.data.encoding import encode_source
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.events import consume_dropping_zeros, with_superseded
from bsvd_dask.data.input_report import InputReport, PendingReport, make_report
from bsvd_dask.data.positions import times_are_positions
from bsvd_dask.data.repeats import consume_dropping_repeats
from bsvd_dask.data.split import Split, train_test_split
from bsvd_dask.data.summary import summarise
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.sources import open_source
from bsvd_dask.io.roles import EVENT_COUNT, MATRIX_ROLES
from bsvd_dask.io.times import comparable

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")


class CollectedRatings(NamedTuple):
    """All ratings of a data set, in this process."""

    ids: tuple[Ids, Ids]  # of the users and of the items
    columns: RatingColumns  # its codes are positions in `ids`


class Ratings:
    """Distinct (user, item) pairs with a rating each, in partitions. Made by `read_ratings`.

    Or events, if `events` is True: rows with a count each, whose pairs may repeat.

    The public methods run on the `client` and `n_jobs` that the ratings were read with. An
    estimator that is given the ratings uses its own.
    """

    def __init__(
        self,
        origin: Source,
        read: Callable[[Runner], EncodedRatings],
        resources: Resources,
        report: PendingReport,
        *,
        events: bool = False,
    ) -> None:
        self.events = events
        self.event_types = EventTypes.of(origin.reading)
        # Makes the result of `as_events`, where that needs rows which these ratings lack.
        self._make_events: Callable[[], Ratings] | None = None
        self.origin = replace(origin, parts=())  # names and roles, without a reference to the data
        self._read: Callable[[Runner], EncodedRatings] | None = read
        self._resources = resources
        self._report = report
        self._reads_source = False  # True unless these are a part, or a view, of other ratings
        self._reads_on_device = False  # whether `read` takes a runner that may use a GPU
        self._loaded: EncodedRatings | None = None
        self._length: int | None = None

    @property
    def lazy(self) -> bool:
        """Whether the ratings stay at their source, to be read by whatever uses them."""
        return self.origin.lazy and self._loaded is None

    @property
    def report(self) -> InputReport | None:
        """What was read from the source, or None until it has been read."""
        return self._report.value

    @property
    def positions(self) -> bool:
        """Whether the times only order each user's events. It is certain once they are read."""
        return self.origin.reading.positions or bool(self.report and self.report.found_positions)

    def readable_on(self, runner: Runner) -> bool:
        """Whether `runner`'s tasks can read the ratings from their source."""
        return self._loaded is None and self.origin.readable_on(runner)

    def load(self, runner: Runner) -> EncodedRatings:
        """Read the ratings into this process, and keep them."""
        if self._loaded is None:
            assert self._read is not None
            encoded, self._read = self._read(runner.local), None
            # A column of times may be a view of the user's table, which they are free to change.
            parts = [
                part._replace(times=np.require(part.times, requirements="O"))
                if encoded.timed
                else part
                for part in encoded.parts
            ]
            self._loaded = replace(encoded, parts=parts)
            if self._reads_source:  # let go of it, since `superseded` has what events would add
                self._make_events = None
        return self._loaded

    def as_events(self) -> "Ratings":
        """Return the rows of the source as events, with each rating taken as a count.

        Every row of a repeated pair is there. A matrix's cells that hold zero are not.
        """
        if self.events:
            return self
        if self._make_events is not None:
            events = copy.copy(self._make_events())
            events._resources = self._resources
            return events

        def read_rows(runner: Runner) -> EncodedRatings:
            return with_superseded(self.load(runner))

        origin = replace(self.origin, lazy=False)
        events = _events(origin, read_rows, self._resources, self._report)
        events._reads_on_device = False
        return events

    def for_reuse(self, resources: Resources) -> "Ratings":
        """Return these ratings, ready for many uses on `resources`.

        They are read now, unless they are lazy and either large or read by a cluster's workers.
        """
        with resources.open() as runner:
            if not self.lazy or (self.origin.small and not runner.remote):
                self.load(runner)
        bound = copy.copy(self)
        bound._resources = resources
        return bound

    def encoded(self, runner: Runner) -> EncodedRatings:
        """Return the ratings as partitions that `runner`'s tasks can use.

        The list of partitions is a new one, which the caller may consume.
        """
        if self._read is None or not self.readable_on(runner.host):
            loaded = self.load(runner)
            ratings = replace(loaded, parts=runner.send(loaded.parts, once=True))
        elif self._reads_on_device:
            return self._read(runner)
        else:
            ratings = self._read(runner.host)
        return consume_moving_to(ratings, runner)

    def run_pass(self, runner: Runner, job: Callable[[EncodedRatings, Runner], Result]) -> Result:
        """Run `job` on the encoded ratings, where they are, and again if a worker is lost."""
        runner = runner.for_job(self)
        return runner.retrying(lambda: job(self.encoded(runner), runner))

    def collect(self, runner: Runner) -> CollectedRatings:
        """Bring the ids and all the ratings into this process."""
        return self.run_pass(runner, _collect)

    def __len__(self) -> int:
        if self._length is None:
            with self._resources.open() as runner:
                self._length = self.run_pass(runner, lambda encoded, _: len(encoded))
        return self._length

    def __repr__(self) -> str:
        if self._loaded is None:
            return f"<Ratings: lazy, from {self.origin.name}>"
        users, items = self._loaded.shape
        size = f"{len(self):,} events" if self.events else f"{len(self):,}"
        return f"<Ratings: {size} by {users:,} users of {items:,} items>"

    def _decoded(self, decode: Callable[[Ids, np.ndarray], object]) -> dict[str, object]:
        """The columns by role, with `decode(ids, codes)` in place of the users and the items."""
        with self._resources.open() as runner:
            (users, items), columns = self.collect(runner)
        named = {"user": decode(users, columns.users), "item": decode(items, columns.items)}
        reading = self.origin.reading
        if not reading.events:
            named["rating"] = columns.ratings
        if columns.times is not None:
            named["position" if reading.positions else "timestamp"] = columns.times
        if columns.types is not None:
            named["event"] = np.array([*dict(reading.event_weights)], object)[columns.types]
        return named

    def to_pandas(self) -> pd.DataFrame:
        """The columns user, item, rating, and any timestamp or position and event, in source order.

        Events that were read without a count have no rating column.
        """
        return pd.DataFrame(self._decoded(lambda ids, codes: ids.to_numpy()[codes]), copy=False)

    def read_like(self, table: pd.DataFrame) -> "Ratings":
        """Read some rows of the result of `to_pandas` as the ratings or events that they are."""
        reading = self.origin.reading
        order = "position" if reading.positions else "timestamp"
        options = Options(
            rating="rating" if "rating" in table else False,
            position=order if self.positions and order in table else None,
            event_weights=reading.event_weights or None,
            seen_events=reading.seen_events,
        )
        ratings = as_ratings(table, options=options)
        return ratings.as_events() if self.events else ratings

    def to_arrow(self) -> pa.Table:
        """The same as an Arrow table. Integer ids past int64 are text."""
        columns = self._decoded(lambda ids, codes: ids.values.take(codes))
        return pa.table({name: pa.array(c, from_pandas=True) for name, c in columns.items()})

    def describe(self) -> dict[str, Any]:
        """What was read and as what, how ratings and activity are spread, and what looks wrong."""
        with self._resources.open() as runner:
            return self.run_pass(runner, self._summarise)

    def _summarise(self, encoded: EncodedRatings, runner: Runner) -> dict[str, object]:
        assert self.report is not None  # reading `encoded` has made it
        return summarise(self.report, encoded, runner, events=self.events)

    def split(
        self,
        test_size: float = 0.2,
        *,
        by: str | None = None,
        per_user: int | None = None,
        random_state: int = 0,
        at: object = None,
    ) -> tuple["Ratings", "Ratings"]:
        """Split the ratings into a training part and a test part.

        Parameters
        ----------
        test_size
            The share to hold out or, as an integer, the number.
        by
            "random" draws pairs at random, whatever the row order. "time" makes one global cut and
            holds out every rating from that time on. Positions have no common clock, so there it
            holds out about that share from the end of each user's history. The default is "time"
            for events that have times or positions, and otherwise "random".
        per_user
            Hold out this many ratings of each user who has more, instead of `test_size`. By time,
            they are the user's last.
        at
            Hold out everything from this time on, such as "2024-11-01", instead of `test_size`.
            It implies `by="time"`.
        """
        by = "time" if at is not None and by in (None, "random") else self.split_order(by)
        return self.apply_split(Split(test_size, by, per_user, random_state, at=at))

    def split_order(self, by: str | None) -> str:
        """Return `by`, checked, or for None the way in which these ratings are split by default."""
        if by is not None:
            checks.choice("by", by, ("random", "time"))
            return by
        if not (self.events and self.origin.roles.labels.keys() & {"timestamp", "position"}):
            return "random"
        if self.lazy:
            return "time"
        with self._resources.open() as runner:  # the column may be empty, or hold only one time
            columns = [part.times for part in self.load(runner).parts if part.size]
        times = (comparable(column) for column in columns if column is not None)
        return "time" if len({end for t in times for end in (t.min(), t.max())}) > 1 else "random"

    def apply_split(self, split: Split) -> tuple["Ratings", "Ratings"]:
        """Return the training part and the test part. They are lazy if these ratings are."""
        parts = self._split(replace(split, events=self.events))
        lacks_rows = self._make_events is not None or (self._loaded and self._loaded.repeats)
        if lacks_rows and not self.events:
            # A pair's earlier rows may belong in the other part, so the events are split anew.
            for index, part in enumerate(parts):
                part._make_events = partial(self._part_of_events, split, index)
        return parts

    def _part_of_events(self, split: Split, index: int) -> "Ratings":
        return self.as_events().apply_split(split)[index]

    def _part(self, origin: Source, read: Callable[[Runner], EncodedRatings]) -> "Ratings":
        return Ratings(origin, read, self._resources, self._report, events=self.events)

    def _encoded_parts(self, split: Split, runner: Runner) -> tuple[EncodedRatings, EncodedRatings]:
        encoded = self.encoded(runner)
        return train_test_split(encoded, replace(split, positions=self.positions), runner)

    def _split(self, split: Split) -> tuple["Ratings", "Ratings"]:
        if self.lazy:

            def part(index: int) -> Ratings:
                def read(runner: Runner) -> EncodedRatings:
                    return self._encoded_parts(split, runner)[index]

                return self._part(self.origin, read)

            return part(0), part(1)
        with self._resources.open() as runner:
            train, test = self.split_on(runner.local, split)
            train.load(runner)
            test.load(runner)
        return train, test

    def split_on(self, runner: Runner, split: Split) -> tuple["Ratings", "Ratings"]:
        """Compute both parts of a split at once, for use on this `runner` alone.

        The training part stays on the runner's device, and the test part is in main memory.
        """
        origin = replace(self.origin, lazy=True, reachable=None)
        train, test = self._encoded_parts(split, runner)
        test = replace(test, parts=runner.download(test.parts))
        parts = self._part(origin, lambda _: train), self._part(origin, lambda _: test)
        parts[0]._reads_on_device = True
        return parts


def _events(
    origin: Source,
    read_rows: Callable[[Runner], EncodedRatings],
    resources: Resources,
    as_ratings: PendingReport,
) -> Ratings:
    """Return the rows that `read_rows` gives as events. `as_ratings` may have a report on them."""
    report = PendingReport()
    # A matrix has cells for pairs that never met. In a log, even a count of zero is a meeting.
    is_matrix = origin.roles == MATRIX_ROLES or origin.reading.layout == "wide"

    def read(runner: Runner) -> EncodedRatings:
        rows = read_rows(runner)
        base = report.value or as_ratings.value or make_report(origin, rows, runner)
        n_rows = len(rows)
        events = consume_dropping_zeros(rows, origin.name, runner) if is_matrix else rows
        if report.value is None:
            if "timestamp" in origin.roles.labels and times_are_positions(events, runner):
                base = base.with_positions()
            report.value = base.for_events(events, n_rows - len(events))
        return events

    ratings = Ratings(origin, read, resources, report, events=True)
    ratings._reads_on_device = True
    return ratings


def _collect(encoded: EncodedRatings, runner: Runner) -> CollectedRatings:
    return CollectedRatings(encoded.ids, RatingColumns.concatenate(runner.gather(encoded.parts)))


def as_ratings(
    source: object,
    y: object = None,
    options: Options | None = None,
    stored_ids: tuple[Ids, Ids] | None = None,
) -> Ratings:
    """Open any source as `Ratings`, without reading it yet.

    `y` may hold the rating column. Ids that are among a model's `stored_ids` take their spelling.
    """
    if isinstance(source, Ratings):
        if y is not None:
            raise ValueError("y goes with a table of two id columns. Ratings have their own.")
        return source
    opened = open_source(source, options or Options(), y)
    report = PendingReport()

    def read_rows(runner: Runner) -> EncodedRatings:
        return encode_source(opened, runner, stored_ids)

    is_counted = opened.roles.labels.get("rating") == EVENT_COUNT and not (
        options and options.rating
    )
    reading = opened.reading
    if reading.events or reading.event_weights or reading.positions or is_counted:
        return _events(opened, read_rows, Resources(), report)

    def read(runner: Runner) -> EncodedRatings:
        encoded = consume_dropping_repeats(read_rows(runner), runner)
        report.value = report.value or make_report(opened, encoded, runner)
        return encoded

    ratings = Ratings(opened, read, Resources(), report)
    ratings._reads_source = ratings._reads_on_device = True
    ratings._make_events = partial(_events, opened, read_rows, Resources(), PendingReport())
    return ratings


def read_ratings(
    source: object,
    *,
    user: str | int | None = None,
    item: str | int | None = None,
    rating: str | int | None = None,
    timestamp: str | int | None = None,
    position: str | int | None = None,
    event: str | int | None = None,
    event_weights: Mapping[Any, float] | None = None,
    seen_events: Iterable[object] | None = None,
    missing_ids: Iterable[object] | None = None,
    layout: str = "auto",
    missing: float | str | Iterable[float | str] | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    storage_options: dict[str, object] | None = None,
    n_jobs: int | None = None,
    client: "Client | None" = None,
) -> Ratings:
    """Read ratings from files, a table or a sparse matrix.

    Parameters
    ----------
    source
        A path, folder, glob, fsspec URL or open file; a pandas, Polars, Arrow or Dask table; an
        array of rows; a sparse matrix, or a Dask array of sparse blocks.
    user, item, rating, timestamp
        A column's name or its position from 0, where the usual names do not find it.
        `timestamp=False` leaves times out. `rating=False` reads each row as an event, such as a
        click. A source with only users, items and perhaps times is read so anyway.
    position
        In place of times, a column of numbers that only order each user's events.
    event
        The column of each event's type. `event=False` counts all rows alike.
    event_weights
        The weight of each type, such as `{"view": 1, "purchase": 5, "dislike": -5}`. Only ratios
        matter. Rows of other types are skipped. A log with several types needs weights.
    seen_events
        The types after which an item counts as seen. By default, all.
    missing_ids
        Ids that stand for nobody or nothing, such as "NA". Their rows are skipped.
    layout
        "wide" for a table with a row per user and a column per item.
    missing
        A number or a word that stands for no rating, such as 0, or a list of them.
    encoding
        The encoding of text files.
    skip_rows
        The number of lines above the table in a text file or a sheet.
    storage_options
        Passed to fsspec.
    n_jobs, client
        Where reading and the result's own methods run, as for `BlockSVD`.

    Raises
    ------
    ValueError
        For input that cannot be read without a guess. A lazy source raises when first used.
    """
    options = Options(
        *(user, item, rating, timestamp, layout, missing, encoding, storage_options, skip_rows),
        *(event, event_weights, seen_events, missing_ids, position),
    )
    return as_ratings(source, options=options).for_reuse(Resources(client, n_jobs))
