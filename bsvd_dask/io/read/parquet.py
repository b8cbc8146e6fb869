"""The reader for Parquet files, with the columns that Hive partitions (`day=2024-01-31/`) add."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet

from bsvd_dask.engine.runner import partition_size
from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import Chunk, OpenFile, Reader, make_chunk
from bsvd_dask.io.kinds import SAMPLE_ROWS
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.files import File
from bsvd_dask.io.read.frames import Table, in_rows, open_wide, to_table
from bsvd_dask.io.roles import Schema, find_roles
from bsvd_dask.io.spelling import TEXT, integers_if_plain

_BATCH_ROWS = 2**21


@contextmanager
def _parquet_file(file: File) -> Iterator[pyarrow.parquet.ParquetFile]:
    """Arrow's view of a Parquet file. One that cannot be read in ranges is read into memory."""
    with file.open() as stream:
        yield pyarrow.parquet.ParquetFile(stream if file.seekable else io.BytesIO(stream.read()))


class Parquet:
    """A file with a rating in each row."""

    def __init__(self, file: File, options: Options) -> None:
        self.file, self.options = file, options
        with _parquet_file(file) as parquet:
            self.stored, metadata = parquet.schema_arrow.names, parquet.metadata
            indexes = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            self.sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
            # pandas stores an index of evenly spaced integers as a description, not as a column.
            self.ranges = {
                index["name"]: range(index["start"], index["stop"], index["step"])
                for index in indexes
                if isinstance(index, dict) and index["name"] not in (None, *self.stored)
            }
            names = [*self.stored, *self.ranges]
            with_keys = names + [key for key in file.partitions if key not in names]

            def sample(n: int) -> list[object]:
                stored = self.stored[n : n + 1] or self.stored[:1]
                batches = islice(parquet.iter_batches(SAMPLE_ROWS, columns=stored), 1)
                return [c for b in batches for c in self._column(b, with_keys[n], 0).to_pylist()]

            try:  # a partition's key counts as a column, unless that leaves two for a role
                self.roles = find_roles(
                    Schema(file.name, len(with_keys), with_keys), options, sample
                )
            except InputError:
                self.roles = find_roles(Schema(file.name, len(names), names), options, sample)

    def _column(self, batch: pa.RecordBatch, name: str, first_row: int) -> pa.Array:
        if name in self.stored:
            return to_arrow(batch[name])
        if name in self.ranges:
            return pa.array(self.ranges[name][first_row : first_row + len(batch)], pa.int64())
        value = self.file.partitions[name]
        cell = pa.array([None if value == "__HIVE_DEFAULT_PARTITION__" else value], TEXT)
        return pa.repeat(integers_if_plain(cell)[0], len(batch))

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """Read a range of row groups."""
        chunks, first_row, names = [], sum(self.sizes[:start]), self.roles.labels
        groups = range(len(self.sizes))[start:stop]
        stored = [name for name in names.values() if name in self.stored]
        with _parquet_file(self.file) as parquet:
            for batch in parquet.iter_batches(_BATCH_ROWS, groups, stored, use_threads=False):
                columns = {role: self._column(batch, n, first_row) for role, n in names.items()}
                chunks.append(make_chunk(columns, self.options, in_rows(self.file.name, first_row)))
                first_row += len(batch)
        return chunks

    def split(self) -> list[Reader]:
        """A reader for each run of row groups that is large enough to be worth a task."""
        if not self.file.seekable:
            return [self.read]
        # A large file is read in whole partitions, which then need not be joined across workers.
        enough = max(partition_size(sum(self.sizes)) * 3 // 4, _BATCH_ROWS // 4)
        bounds, n_rows = [0], 0
        for n, size in enumerate(self.sizes, 1):
            n_rows += size
            if n_rows >= enough or n == len(self.sizes):
                bounds.append(n)
                n_rows = 0
        return [partial(self.read, start, stop) for start, stop in pairwise(bounds)]


def parquet_table(file: File, options: Options) -> Table:
    """Every column of a Parquet file, with the index that pandas saved."""
    with _parquet_file(file) as parquet:
        return to_table(parquet.read().to_pandas(), file.name, options)


def open_parquet(file: File, options: Options) -> OpenFile:
    """Open a Parquet file of ratings. A wide one is read whole at once."""
    if options.layout == "wide":
        return OpenFile("wide Parquet", *open_wide(parquet_table(file, options), options))
    reader = Parquet(file, options)
    return OpenFile("Parquet", reader.roles, reader.read, reader.split)
