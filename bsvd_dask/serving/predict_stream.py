"""Predictions as a stream of tables, for sources that are too large to hold in memory."""

import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa

from bsvd_dask.io.ids import TEXT
from bsvd_dask.serving.predict import Predicted, to_table

_BYTES_IN_MEMORY = 2**25  # of the results; more go to a temporary file


class PairCounts(NamedTuple):
    """How many predictions were written."""

    n_pairs: int
    n_unknown: int  # pairs with a user or an item that the model has not seen


def write_predictions(
    chunks: Iterable[Predicted], write: Callable[[pa.Table], object]
) -> PairCounts:
    """Pass tables of user, item and prediction to `write`: at least one, all with one schema.

    A column of ids is text if any id in it is, and that is known only after the last chunk. So
    the tables wait in a temporary file until then. A bad row thus also stops the call before
    anything is written.
    """
    schema = to_table([]).schema
    sizes = []  # of each table in the file
    n_pairs = n_unknown = 0
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as spool:
        for chunk in chunks:
            table = to_table([chunk])
            n_pairs += len(table)
            n_unknown += chunk.unknown
            for n, field in enumerate(table.schema):
                if field.type == TEXT:
                    schema = schema.set(n, field)
            sizes.append(spool.write(_to_bytes(table)))
        spool.seek(0)
        for size in sizes:
            write(pa.ipc.open_stream(spool.read(size)).read_all().cast(schema))
    if not sizes:
        write(schema.empty_table())
    return PairCounts(n_pairs, n_unknown)


def _to_bytes(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
