"""What happens to a table of results on its way out: `titles=` and `out=`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.location import Location, PathLike, StorageOptions, locate
from bsvd_dask.io.read.metadata import read_titles, titles_of
from bsvd_dask.io.write import writers
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import Destination, IdsLike
from bsvd_dask.serving.recommend import Recommendations, similar
from bsvd_dask.serving.top_n import TopNQuery

# A table of neighbours is streamed in pieces of about this many rows.
_ROWS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Titles:
    """Appends the column `title` to results, or leaves them as they are if there are no titles."""

    column: str  # of the results; it holds item ids
    items: Ids | None = None
    titles: pa.Array | None = None  # one for each of `items`

    @classmethod
    def read(cls, path: PathLike | None, items: Ids, column: str) -> "Titles":
        """Read the titles of `items` from a table of ids and titles, if there is a `path`."""
        if path is None:
            return cls(column)
        return cls(column, items, read_titles(checks.path("titles", path), items))

    def add_to_table(self, table: pa.Table) -> pa.Table:
        """Return an Arrow table of results with their titles."""
        if self.items is None:
            return table
        for name, titles in self._columns(table, self.items).items():
            table = table.append_column(name, titles)
        return table

    def add_to_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a DataFrame of results with their titles."""
        if self.items is None:
            return frame
        names = [name for name in (self.column, "because") if name in frame]
        ids = pa.table({name: to_arrow(frame[name]) for name in names})
        added = self._columns(ids, self.items)
        return frame.assign(**{name: titles.to_pandas() for name, titles in added.items()})

    def _columns(self, table: pa.Table, items: Ids) -> dict[str, pa.Array]:
        """Return the titles for each column of items in `table`, by the name that they get."""
        names = {"title": self.column, "because_title": "because"}
        return {
            name: titles_of(to_arrow(table[column]), items, self.titles)
            for name, column in names.items()
            if column in table.column_names
        }


def _as_folder(out: Destination, storage_options: StorageOptions | None) -> Location | None:
    """Return the location of `out` if it names a folder, and otherwise None."""
    if callable(out):
        return None
    location = locate(checks.path("out", out), storage_options)
    return location if writers.is_folder(location) else None


@contextmanager
def open_destination(
    out: Destination, storage_options: StorageOptions | None, inputs: Sequence[PathLike | None]
) -> Iterator[Callable[[pa.Table], object]]:
    """Yield a function that passes each piece of a table on to `out`.

    A file is replaced only when the block ends without an error. One of the `inputs` is refused.
    """
    if callable(out):
        yield out
        return
    path = locate(checks.path("out", out), storage_options)
    writers.check_out(path, inputs, writers.WRITERS)
    with writers.table_writer(path) as write:
        yield write


def deliver_lists(
    lists: Recommendations,
    titled: Titles,
    out: Destination | None,
    storage_options: StorageOptions | None,
    titles_path: PathLike | None,
) -> pd.DataFrame | None:
    """Compute `lists`, and return them or else send them to `out`, which may be a folder."""
    if out is None:
        return titled.add_to_frame(lists.collect().to_pandas())
    if folder := _as_folder(out, storage_options):
        lists.write_folder(folder, titled.add_to_table)
    else:
        with open_destination(out, storage_options, [titles_path, *lists.inputs]) as write:
            lists.stream(write, titled.add_to_table)
    return None


def deliver_neighbors(
    model: Model,
    axis: int,
    ids: IdsLike | None,
    query: TopNQuery,
    runner: Runner,
    out: Destination | None,
    storage_options: StorageOptions | None,
    titles: PathLike | None = None,
) -> pd.DataFrame | None:
    """Find the neighbours of users (axis 0) or items, and return them or send them to `out`."""
    titled = Titles.read(titles, model.items.ids, "neighbor")
    if out is None:
        return titled.add_to_frame(similar(model, axis, ids, query, runner).to_pandas())
    batches = [ids]
    if ids is None:
        everyone, size = model.sides[axis].ids.values, max(_ROWS_AT_ONCE // query.n, 1)
        batches = [everyone[first : first + size] for first in range(0, len(everyone), size)]
    with open_destination(out, storage_options, [titles]) as write:
        for batch in batches:
            write(titled.add_to_table(similar(model, axis, batch, query, runner).to_arrow()))
    return None
