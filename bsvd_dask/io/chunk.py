"""What every reader produces, and the rules for ids and values that they all share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, first_true, is_text, to_ratings
from bsvd_dask.io.ids import TEXT, Column, encode
from bsvd_dask.io.options import Options
from bsvd_dask.io.times import Readings, to_times
from bsvd_dask.io.written import as_meant, counting_numbers


class Chunk(NamedTuple):
    """Consecutive rows of a source, with ids that are not yet matched to other chunks'."""

    users: Column
    items: Column
    maybe_numbers: tuple[bool, bool]  # for each side: whether ids held as text may be numbers
    ratings: np.ndarray | None = None  # float32; None where only pairs are wanted
    times: Readings | None = None
    skipped: int = 0  # rows without a rating


Reader: TypeAlias = Callable[[], list[Chunk]]


@dataclass(frozen=True)
class Source:
    """Something opened for reading, and cut into parts that can be read side by side."""

    name: str
    parts: Sequence[Any]  # a `Reader` each or, for a Dask collection, a delayed list of chunks
    roles: dict[str, str] = field(default_factory=dict)  # what was taken for each role
    kind: str = "table"
    lazy: bool = False  # whether a cluster's workers read it themselves
    small: bool = False  # whether, with no cluster, it may as well be read at once
    reachable: Callable[[], bool] | None = None  # whether the calling process can read it
    paths: tuple[str, ...] = ()  # as they were given, so that no result is written over them

    def readable_on(self, runner: Runner) -> bool:
        """Whether `runner`'s tasks should read this source themselves."""
        if not runner.remote:
            return True
        return self.lazy and (self.reachable is None or all(runner.everywhere(self.reachable)))


def _first_missing(values: pa.Array) -> int | None:
    if pa.types.is_dictionary(values.type):
        inner = values.dictionary
        if inner.null_count or pa.types.is_floating(inner.type):
            values = values.dictionary_decode()
    if values.null_count or pa.types.is_floating(values.type):
        return first_true(pc.is_null(values, nan_is_null=True))
    return None


def _refuse_inexact(values: pa.Array, role: str, where: Where) -> None:
    """Floats hold whole numbers exactly only so far; past that, neighbouring ids have merged."""
    exact = 2 ** (53 if values.type == pa.float64() else 24)
    if (row := first_true(pc.greater_equal(pc.abs(values), float(exact)))) is not None:
        raise ValueError(
            f"{where(row)}: the {role} id is a float, which cannot tell whole numbers from "
            f"{exact:,} on apart. Hold the ids as integers or text, in a table."
        )


def to_column(values: pa.Array, role: str, written: bool, where: Where) -> Column:
    """Check and encode the ids of one `role`."""
    if pa.types.is_floating(values.type):
        _refuse_inexact(values, role, where)
    row = _first_missing(values)
    if row is None:
        codes, ids = encode(counting_numbers(values) if written and len(values) else values)
        if written and ids.type == TEXT:
            ids = as_meant(Column(codes, ids), role, where)
        blank = first_true(pc.equal(ids, "")) if ids.type == TEXT else None
        if blank is None:
            return Column(codes, ids)
        row = int(np.argmax(codes == blank))
    raise ValueError(f"{where(row)}: the {role} id is empty. Fill it in, or remove the row.")


def make_chunk(
    columns: Mapping[str, pa.Array], options: Options, where: Where, *, written: bool = False
) -> Chunk:
    """Check and convert a column for each role.

    `written` says that the cells come from text or a sheet, where numbers look like any other
    id and spaces around a cell mean nothing.
    """
    for role, column in columns.items():
        if pa.types.is_nested(column.type):
            raise InputError(
                f"{where(0)}: the {role} is a list or an object. Flatten it, or name another "
                f"column with {role}=.",
                role,
            )
    ratings, skipped = None, 0
    if "rating" in columns:
        ratings = to_ratings(columns["rating"], options.missing, where)
        if (absent := np.isnan(ratings)).any():
            kept, place = np.flatnonzero(~absent), where
            columns = {role: column.take(kept) for role, column in columns.items()}
            ratings, skipped = ratings[kept], len(ratings) - len(kept)

            def where(row: int) -> str:
                return place(int(kept[row]))

    user, item = columns["user"], columns["item"]
    return Chunk(
        to_column(user, "user", written, where),
        to_column(item, "item", written, where),
        (written or not is_text(user), written or not is_text(item)),
        ratings,
        to_times(columns["timestamp"], where) if "timestamp" in columns else None,
        skipped,
    )
