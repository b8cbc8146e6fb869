"""What happens to a table of results on its way out: `titles=` and `out=`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.location import Location, PathLike, StorageOptions, locate
from bsvd_dask.io.write import writers
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import Destination, IdsLike
from bsvd_dask.recommender.titles import Titles, TitlesLike
from bsvd_dask.serving.audience import Audiences
from bsvd_dask.serving.recommend import Recommendations, similar
from bsvd_dask.serving.top_n import TopNQuery

# A table of neighbours is streamed in pieces of about this many rows.
_ROWS_AT_ONCE = 2**20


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
) -> pd.DataFrame | None:
    """Compute `lists`, and return them or else send them to `out`, which may be a folder."""
    if out is None:
        return titled.add_to_frame(lists.collect().to_pandas())
    if folder := _as_folder(out, storage_options):
        lists.write_folder(folder, titled.add_to_table)
    else:
        with open_destination(out, storage_options, [titled.path, *lists.inputs]) as write:
            lists.stream(write, titled.add_to_table)
    return None


def deliver_audiences(
    job: Audiences, titled: Titles, out: Destination | None, storage_options: StorageOptions | None
) -> pd.DataFrame | None:
    """Find the audiences of `job`, and return them or else send them to `out`."""
    if out is None:
        frames = [listing.to_pandas() for listing in job.listings()]
        return titled.add_to_frame(pd.concat(frames, ignore_index=True))
    inputs = titled.path, *(() if job.history is None else job.history.origin.paths)
    with open_destination(out, storage_options, inputs) as write:
        for listing in job.listings():
            write(titled.add_to_table(listing.to_arrow()))
    return None


def deliver_neighbors(
    model: Model,
    axis: int,
    ids: IdsLike | None,
    query: TopNQuery,
    runner: Runner,
    out: Destination | None,
    storage_options: StorageOptions | None,
    titles: TitlesLike | None = None,
) -> pd.DataFrame | None:
    """Find the neighbours of users (axis 0) or items, and return them or send them to `out`."""
    titled = Titles.read(titles, model.items.ids, "neighbor")
    if out is None:
        return titled.add_to_frame(similar(model, axis, ids, query, runner).to_pandas())
    batches = [ids]
    if ids is None:
        everyone, size = model.sides[axis].ids.values, max(_ROWS_AT_ONCE // query.n, 1)
        batches = [everyone[first : first + size] for first in range(0, len(everyone), size)]
    with open_destination(out, storage_options, [titled.path, *query.filter.paths]) as write:
        for batch in batches:
            write(titled.add_to_table(similar(model, axis, batch, query, runner).to_arrow()))
    return None
