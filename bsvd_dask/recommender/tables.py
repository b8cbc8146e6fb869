"""What happens to a table of results on its way out: `titles=` and `out=`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.io import writers
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.location import Location, PathLike, StorageOptions, locate
from bsvd_dask.io.titles import read_titles, with_titles
from bsvd_dask.recommender.arguments import Destination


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
        return with_titles(table, self.column, self.items, self.titles)

    def add_to_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a DataFrame of results with their titles."""
        if self.items is None:
            return frame
        listed = pa.table({self.column: pa.array(frame[self.column], self.items.values.type)})
        return frame.assign(title=self.add_to_table(listed)["title"].to_pandas())


def as_folder(out: Destination, storage_options: StorageOptions | None) -> Location | None:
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
