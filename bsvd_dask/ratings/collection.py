"""`Ratings`, the one form in which the rest of the package meets its input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.engine.place import active_client, open_runner
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Piece, concatenate
from bsvd_dask.ratings.chunk import Source
from bsvd_dask.ratings.ids import Ids
from bsvd_dask.ratings.options import Options
from bsvd_dask.ratings.repeats import drop_repeats
from bsvd_dask.ratings.roles import ROLES
from bsvd_dask.ratings.sources import open_source
from bsvd_dask.ratings.split import Split, split_table
from bsvd_dask.ratings.summary import summarise
from bsvd_dask.ratings.table import Table, encode_source


class Ratings:
    """Distinct (user, item) pairs with a rating each, in partitions. Made by `read_ratings`."""

    def __init__(self, origin: Source, build: Callable[[Runner], Table]) -> None:
        self.origin = replace(origin, parts=())  # names and roles, without a hold on the data
        self._build: Callable[[Runner], Table] | None = build
        self._held: Table | None = None
        self._length: int | None = None

    @property
    def lazy(self) -> bool:
        """Whether the ratings stay at their source, to be read by whatever uses them."""
        return self.origin.lazy and self._held is None

    def load(self, runner: Runner) -> Table:
        """Read the ratings into this process, and keep them."""
        if self._held is None:
            assert self._build is not None
            table, self._build = self._build(runner.local), None
            # A column of times may be a view of the user's table, which they are free to change.
            parts = [
                tuple(np.require(column, requirements="O") for column in p) for p in table.parts
            ]
            self._held = replace(table, parts=parts)
        return self._held

    def table(self, runner: Runner) -> Table:
        """The ratings, where `runner`'s tasks can reach them. The list of parts is the caller's."""
        if self._build is not None and self.suits(runner):
            return self._build(runner)
        held = self.load(runner)
        return replace(held, parts=runner.send(held.parts, once=True))

    def suits(self, runner: Runner) -> bool:
        """Whether `runner`'s tasks should read the ratings themselves."""
        return self._held is None and self.origin.suits(runner)

    def _measure(self, measure: Callable[[Table, Runner], Any]) -> Any:
        with open_runner(local=not self.lazy) as runner:
            return runner.retrying(lambda: measure(self.table(runner), runner))

    def __len__(self) -> int:
        if self._length is None:
            self._length = self._measure(lambda table, _: len(table))
        return self._length

    def __repr__(self) -> str:
        if self._held is None:
            return f"<Ratings: lazy, from {self.origin.name}>"
        users, items = self._held.shape
        return f"<Ratings: {len(self):,} by {users:,} users of {items:,} items>"

    def collect(self, runner: Runner) -> tuple[tuple[Ids, Ids], Piece]:
        """The ids, and all ratings as one piece in this process."""

        def attempt() -> tuple[tuple[Ids, Ids], Piece]:
            table = self.table(runner)
            return table.ids, concatenate(*runner.gather(table.parts))

        runner = runner if self.suits(runner) else runner.local
        return runner.retrying(attempt)

    def _columns(self, decode: Callable[[Ids, np.ndarray], Any]) -> dict[str, Any]:
        with open_runner(local=not self.lazy) as runner:
            ids, piece = self.collect(runner)
        return dict(zip(ROLES, [*map(decode, ids, piece), *piece[2:]], strict=False))

    def to_pandas(self) -> pd.DataFrame:
        """The columns user, item, rating and, if there are times, timestamp, in source order."""
        return pd.DataFrame(self._columns(lambda ids, codes: ids.to_numpy()[codes]), copy=False)

    def to_arrow(self) -> pa.Table:
        """The same as an Arrow table. Integer ids past int64 are text."""
        columns = self._columns(lambda ids, codes: ids.values.take(codes))
        return pa.table({name: pa.array(c, from_pandas=True) for name, c in columns.items()})

    def describe(self) -> dict[str, Any]:
        """What was read and as what, how ratings and activity are spread, and what looks wrong."""
        return self._measure(lambda table, runner: summarise(self.origin, table, runner))

    def split(
        self,
        test_size: float = 0.2,
        *,
        by: str = "random",
        per_user: int | None = None,
        random_state: int = 0,
    ) -> tuple["Ratings", "Ratings"]:
        """Cut the ratings into a training part and a test part.

        Parameters
        ----------
        test_size
            The share to hold out or, as an integer, the number.
        by
            "random" draws pairs by lot, whatever the row order. "time" makes one global cut and
            holds out every rating from that time on.
        per_user
            Hold out this many ratings of each user who has more, instead of `test_size`. By time,
            they are the user's last.
        """
        return self.cut(Split(test_size, by, per_user, random_state))

    def cut(self, split: Split) -> tuple["Ratings", "Ratings"]:
        """Both parts of a split. They are lazy if these ratings are."""
        if self.lazy:

            def side(n: int) -> Ratings:
                return Ratings(self.origin, lambda run: split_table(self.table(run), split, run)[n])

            return side(0), side(1)
        with open_runner(local=True) as runner:
            train, test = self.split_on(runner, split)
            train.load(runner)
            test.load(runner)
        return train, test

    def split_on(self, runner: Runner, split: Split) -> tuple["Ratings", "Ratings"]:
        """Both parts of a split at once, for use on this `runner` alone."""
        origin = replace(self.origin, lazy=True, reachable=None)
        train, test = split_table(self.table(runner), split, runner)
        return Ratings(origin, lambda _: train), Ratings(origin, lambda _: test)


def as_ratings(source: Any, y: Any = None, options: Options | None = None) -> Ratings:
    """Any source as `Ratings`, not yet read."""
    if isinstance(source, Ratings):
        if y is not None:
            raise ValueError("y goes with a table of two id columns. Ratings have their own.")
        return source
    opened = open_source(source, options or Options(), y)
    return Ratings(opened, lambda runner: drop_repeats(encode_source(opened, runner), runner))


def read_ratings(
    source: Any,
    *,
    user: str | int | None = None,
    item: str | int | None = None,
    rating: str | int | None = None,
    timestamp: str | int | None = None,
    layout: str = "auto",
    missing: float | None = None,
    encoding: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Ratings:
    """Read ratings from files, a table or a sparse matrix.

    Parameters
    ----------
    source
        A path, folder, glob or fsspec URL; a pandas, Polars, Arrow or Dask table; an array of
        rows; a sparse matrix, or a Dask array of sparse blocks.
    user, item, rating, timestamp
        A column's name or its position from 0, where the usual names do not find it.
        `timestamp=False` leaves times out.
    layout
        "wide" for a table with a row per user and a column per item.
    missing
        A value that stands for no rating, such as 0.
    encoding
        The encoding of text files.
    storage_options
        Passed to fsspec.

    Raises
    ------
    ValueError
        For input that cannot be read without a guess. A lazy source raises when first used.
    """
    options = Options(user, item, rating, timestamp, layout, missing, encoding, storage_options)
    ratings = as_ratings(source, options=options)
    if not ratings.lazy or (ratings.origin.small and active_client() is None):
        with open_runner(local=True) as runner:
            ratings.load(runner)
    return ratings
