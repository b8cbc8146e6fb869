"""What the readers produce, from a whole `Source` down to a `Chunk`, and the rules for a row."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.delayed import Delayed

from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, factorize, first_true, is_text, null_cells, to_ratings
from bsvd_dask.io.ids import Column, encode
from bsvd_dask.io.options import Options, Reading
from bsvd_dask.io.roles import Roles
from bsvd_dask.io.spelling import TEXT, as_ids, cast_or_none, match_key
from bsvd_dask.io.spreadsheets import repair_ids
from bsvd_dask.io.times import ParsedTimes, to_positions, to_times

_NO_WEIGHT = 255


class Chunk(NamedTuple):
    """Consecutive rows of a source. Its arrays may be views of the user's own table.

    A column of ids is dictionary-encoded, with codes that are local to the chunk. Plain integers
    stay as they are, because a whole source's are encoded faster together, and perhaps on a GPU.
    """

    users: Column | np.ndarray
    items: Column | np.ndarray
    maybe_numbers: tuple[bool, bool]  # for users and items: whether text ids may be integers
    ratings: np.ndarray | None = None  # float32; None where no ratings are read
    times: ParsedTimes | None = None  # or positions
    types: np.ndarray | None = None  # uint8 positions in `Reading.event_weights`
    skipped: Mapping[str, int] = {}  # rows, by the role that they lack or the option that says so
    type_counts: Mapping[str, int] = {}  # rows, used or skipped, by their type of event

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.users.codes if isinstance(self.users, Column) else self.users)

    def column(self, axis: int) -> Column:
        """Return the users (axis 0) or the items, dictionary-encoded."""
        ids = self.items if axis else self.users
        return ids if isinstance(ids, Column) else encode(pa.array(ids))


Reader: TypeAlias = Callable[[], list[Chunk]]


class OpenFile(NamedTuple):
    """A file of ratings whose format and columns are known."""

    kind: str  # the format, in words
    roles: Roles
    read: Reader  # reads all of it
    split: Callable[[], list[Reader]] | None = None  # cuts it into parts, if its format allows

    def parts(self) -> list[Reader]:
        """A reader for each part of the file."""
        return self.split() if self.split else [self.read]


@dataclass(frozen=True)
class Source:
    """An input whose columns are known, cut into parts that tasks can read in parallel."""

    name: str
    parts: Sequence[Any]  # a `Reader` each or, for a Dask collection, a `Delayed` list of chunks
    kind: str = "table"  # the format, in words
    roles: Roles = field(default=Roles({}))
    reading: Reading = field(default_factory=Reading)  # what a model is to remember of it
    lazy: bool = False  # whether a cluster's workers read it themselves
    small: bool = False  # whether, with no cluster, it may as well be read at once
    reachable: Callable[[], bool] | None = None  # says if the process that calls it can read it
    paths: tuple[str, ...] = ()  # as they were given, so that no result is written over them

    @classmethod
    def of(
        cls, name: str, parts: Sequence[Reader | Delayed], kind: str, roles: Roles, options: Options
    ) -> "Source":
        """A source in this process's memory, whose `roles` were found under `options`."""
        return cls(name, parts, kind, roles, roles.to_reading(options))

    def readable_on(self, runner: Runner) -> bool:
        """Whether `runner`'s tasks should read this source themselves."""
        if not runner.remote:
            return True
        return self.lazy and (self.reachable is None or runner.true_everywhere(self.reachable))


def empty_cells(values: pa.Array) -> np.ndarray | None:
    """For each id, whether it is null, NaN or blank. None stands for all False."""
    if pa.types.is_dictionary(values.type):
        entries = empty_cells(values.dictionary)
        empty = None if entries is None else pa.array(entries).take(values.indices).fill_null(True)
        empty = values.indices.is_null() if empty is None and values.null_count else empty
    elif is_text(values):
        empty = pc.or_(pc.equal(values, ""), pc.utf8_is_space(values)).fill_null(True)
    elif values.null_count or pa.types.is_floating(values.type):
        empty = pc.is_null(values, nan_is_null=True)
    else:
        empty = None
    if empty is None or not pc.any(empty).as_py():
        return None
    return empty.to_numpy(zero_copy_only=False)


def _digits_as_integers(cells: pa.Array) -> pa.Array:
    """Cells of plain digits as int64, which encodes faster than text. Others stay as they are."""
    if cells.type != pa.string() or not len(cells):
        return cells
    if (numbers := cast_or_none(cells, pa.int64())) is None:
        return cells
    # Arrow also parses 007, 0x7, +7 and -0. All of those start with a byte up to "0".
    _, offset_buffer, text = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[cells.offset :][: len(cells) + 1]
    suspects = np.flatnonzero(np.frombuffer(text, np.uint8)[offsets[:-1]] <= ord("0"))
    return numbers if (offsets[suspects + 1] - offsets[suspects] == 1).all() else cells


def _prepare_ids(values: pa.Array, from_text: bool) -> pa.Array:
    """Ids as integers or as a dictionary, so that later checks see each distinct text once."""
    values = _digits_as_integers(values) if from_text else values
    return values.dictionary_encode() if is_text(values) else values


def _encode_ids(values: pa.Array, role: str, from_text: bool, where: Where) -> Column:
    if pa.types.is_floating(values.type):
        limit = 2 ** (53 if values.type == pa.float64() else 24)
        if (row := first_true(pc.greater_equal(pc.abs(values), float(limit)))) is not None:
            raise InputError(
                f"{where(row)}: the {role} id is a float, which cannot tell whole numbers from "
                f"{limit:,} on apart. Hold the ids as integers or text, in a table."
            )
    column = encode(values)
    if from_text and column.ids.type == TEXT:
        return Column(column.codes, repair_ids(column, role, where))
    return column


def _chunk_ids(values: pa.Array, role: str, from_text: bool, where: Where) -> Column | np.ndarray:
    """Ids without gaps, as a `Chunk` holds them. Integers take 32 bits if they can."""
    if not (pa.types.is_signed_integer(values.type) and len(values)):
        return _encode_ids(values, role, from_text, where)
    numbers = values.to_numpy()
    is_wide = numbers.itemsize > 4 and not -(2**31) <= numbers.min() <= numbers.max() < 2**31
    return numbers if is_wide else numbers.astype(np.int32, copy=False)


def _without_gaps(values: pa.Array, role: str, where: Where) -> pa.Array:
    if (empty := empty_cells(values)) is not None:
        place = where(int(np.argmax(empty)))
        raise InputError(f"{place}: the {role} id is empty. Fill it in, or remove the row.")
    return values


def to_column(values: pa.Array, role: str, from_text: bool, where: Where) -> Column:
    """Check and dictionary-encode the ids of one `role`. An empty id is an error."""
    values = _without_gaps(_prepare_ids(values, from_text), role, where)
    return _encode_ids(values, role, from_text, where)


def after_take(where: Where, rows: np.ndarray) -> Where:
    """`where` for a table that was made by taking these `rows`."""
    return lambda row: where(int(rows[row]))


def _keys(cells: pa.Array) -> pa.Array:
    """Ids or types as the text that options are compared with. A null is empty text."""
    filled = pc.invert(cells.is_null(nan_is_null=True))
    keys = match_key(as_ids(cells.filter(filled)).cast(TEXT))
    return pc.replace_with_mask(pa.repeat(pa.scalar("", TEXT), len(cells)), filled, keys)


def _is_among(ids: pa.Array, listed: Sequence[str]) -> np.ndarray:
    cells = factorize(ids, str)
    return np.array(pc.is_in(_keys(cells.distinct), pa.array(listed, TEXT)))[cells.codes]


def _to_types(column: pa.Array, options: Options) -> tuple[np.ndarray | None, Counter[str]]:
    """Each row's position among the weights, or `_NO_WEIGHT`, and the rows of each type."""
    cells, counts = factorize(column, str), Counter[str]()
    names = _keys(cells.distinct).to_pylist()
    for name, count in zip(names, np.bincount(cells.codes).tolist(), strict=False):
        counts[name] += count
    known = {name: n for n, (name, _) in enumerate(options.weights)}
    positions = np.array([known.get(name, _NO_WEIGHT) for name in names], np.uint8)
    return positions[cells.codes] if known else None, counts


def make_chunk(
    columns: Mapping[str, pa.Array], options: Options, where: Where, *, from_text: bool = False
) -> Chunk:
    """Check and convert a column for each role, and skip the rows that cannot be used.

    `from_text` says that the cells come from delimited text or a sheet. There, nothing tells the
    number 7 from the text "7", and a spreadsheet may have changed the ids.
    """
    for role, column in columns.items():
        if pa.types.is_nested(column.type):
            raise InputError(
                f"{where(0)}: the {role} is a list or an object. Flatten it, or name another "
                f"column with {role}=.",
                role,
            )
    users, items = columns["user"], columns["item"]
    times = columns.get("timestamp", columns.get("position"))
    maybe_numbers = (from_text or not is_text(users), from_text or not is_text(items))
    users, items = _prepare_ids(users, from_text), _prepare_ids(items, from_text)
    ratings, types, type_counts, skipped = None, None, Counter[str](), Counter[str]()
    unusable: dict[str, np.ndarray | None] = {}  # rows, by cause
    if "event" in columns:
        types, type_counts = _to_types(columns["event"], options)
        unusable["event_weights"] = None if types is None else types == _NO_WEIGHT
    elif options.weights and len(users):
        raise InputError(
            f"{where(0)} has no type of event, which the weights need. Name the column of types "
            "with event=, or count all rows alike with event=False and no weights.",
            "event",
        )
    if options.pairs and not options.beside_y:  # results line up with the rows, so none may go
        users, items = _without_gaps(users, "user", where), _without_gaps(items, "item", where)
    else:
        if nobody := options.setting("missing_ids"):
            unusable["missing_ids"] = _is_among(users, nobody) | _is_among(items, nobody)
        unusable |= {"user": empty_cells(users), "item": empty_cells(items)}
    if "rating" in columns:
        ratings = to_ratings(columns["rating"], options.missing_values, where)
        unusable["rating"] = unrated = np.isnan(ratings)
        if options.missing_values and unrated.any():
            unusable |= {"rating": null_cells(columns["rating"]), "missing": unrated}
    if masks := {cause: m for cause, m in unusable.items() if m is not None and m.any()}:
        is_kept = np.ones(len(users), bool)
        for cause, mask in masks.items():  # a row counts under its first cause
            skipped[cause] = int(np.count_nonzero(mask & is_kept))
            is_kept &= ~mask
        where = after_take(where, kept := np.flatnonzero(is_kept))
        users, items = users.take(kept), items.take(kept)
        ratings, types = (None if each is None else each[kept] for each in (ratings, types))
        times = None if times is None else times.take(kept)
    parse_times = to_positions if "position" in columns else to_times
    return Chunk(
        _chunk_ids(users, "user", from_text, where),
        _chunk_ids(items, "item", from_text, where),
        maybe_numbers,
        ratings,
        None if times is None else parse_times(times, where),
        types,
        skipped,
        type_counts,
    )
