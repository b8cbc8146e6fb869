"""Parquet files, with the columns that Hive-style folders such as `date=2024-01-31/` add."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import Chunk, Reader, make_chunk
from bsvd_dask.io.files import File
from bsvd_dask.io.frames import open_table, rows_of
from bsvd_dask.io.ids import TEXT, integers_if_plain
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import describe_roles, find_roles

_BATCH = 2**21


class Parquet:
    """One Parquet file."""

    kind = "Parquet"

    def __init__(self, file: File, options: Options) -> None:
        self.file, self.options = file, options
        with self._open() as parquet:
            stored, metadata = parquet.schema_arrow.names, parquet.metadata
            indexes = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        # pandas stores an index of evenly spaced integers as a description, not as a column.
        self.ranges = {
            index["name"]: range(index["start"], index["stop"], index["step"])
            for index in indexes
            if isinstance(index, dict) and index["name"] not in (None, *stored)
        }
        stored = [*stored, *self.ranges]
        self.sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        folders = dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", file.path))
        self.constants = {k: unquote(v) for k, v in folders.items() if k not in stored}
        if options.layout == "wide":
            self.taken = {"user": "rows", "item": "columns"}
            return
        # A folder's name counts only for a role that no stored column fills.
        usable = [*stored, *self.constants]
        try:
            roles = find_roles(usable, len(usable), options, file.name)
        except ValueError:
            roles = find_roles(stored, len(stored), options, file.name)
        self.taken = describe_roles(roles, usable)

    @contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with self.file.open() as stream:
            try:
                yield pyarrow.parquet.ParquetFile(
                    stream if self.file.seekable else self.file.read()
                )
            except pa.ArrowInvalid as error:
                raise OSError(str(error).rstrip(".")) from error

    def _column(self, batch: pa.RecordBatch, name: str, first: int) -> pa.Array:
        if name in self.ranges:
            return pa.array(self.ranges[name][first : first + len(batch)], pa.int64())
        if name not in self.constants:
            return to_arrow(batch[name])
        value = (
            None if self.constants[name] == "__HIVE_DEFAULT_PARTITION__" else self.constants[name]
        )
        return pa.repeat(integers_if_plain(pa.array([value], TEXT))[0], len(batch))

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """A range of row groups."""
        chunks, first = [], sum(self.sizes[:start])
        groups = range(len(self.sizes))[start:stop]
        stored = [name for name in self.taken.values() if name not in self.constants | self.ranges]
        with self._open() as parquet:
            if self.options.layout == "wide":
                table = parquet.read_row_groups(groups, use_pandas_metadata=True).to_pandas()
                return open_table(table, self.options).parts[0]()
            for batch in parquet.iter_batches(_BATCH, groups, stored, use_threads=False):
                columns = {
                    role: self._column(batch, name, first) for role, name in self.taken.items()
                }
                chunks.append(make_chunk(columns, self.options, rows_of(self.file.name, first)))
                first += len(batch)
        return chunks

    def readers(self) -> list[Reader]:
        """Runs of row groups, each worth a task."""
        if self.options.layout == "wide" or not self.file.seekable:
            return [self.read]
        edges, rows = [0], 0
        for n, size in enumerate(self.sizes, 1):
            rows += size
            if rows >= _BATCH // 4 or n == len(self.sizes):
                edges, rows = [*edges, n], 0
        return [partial(self.read, *run) for run in pairwise(edges)]
