"""Readers for JSON Lines, and for one JSON document that holds all records."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, is_text, to_arrow
from bsvd_dask.io.chunk import Chunk, OpenFile, make_chunk
from bsvd_dask.io.kinds import SAMPLE_ROWS
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.frames import pick_columns, to_table
from bsvd_dask.io.read.text import Block, TextFile
from bsvd_dask.io.roles import USUAL_NAMES, Schema, find_roles, name_key

Record = dict[str, object]
_SAMPLE_LINES = 2000


def _arrow_type(role: str, key: str, records: Iterable[Record]) -> pa.DataType:
    """The type in which to parse a key, going by its first value."""
    example = next((record[key] for record in records if record.get(key) is not None), None)
    if isinstance(example, str):
        return pa.string()
    is_float = role == "rating" or (role == "timestamp" and not isinstance(example, int))
    return pa.float64() if is_float else pa.int64()  # an id must not be rounded to a float


def _find_key(block: Block, names: Collection[str]) -> str | None:
    """The first key in some JSON that has one of these `name_key`s."""
    pattern = '"(?P<key>(?i:{}))"\\s*:'.format("|".join("[-_ .]?".join(name) for name in names))
    buffers = [None, pa.array([0, len(block.data)]).buffers()[1], pa.py_buffer(block.data)]
    data = pa.Array.from_buffers(pa.large_binary(), 1, buffers)  # without a copy
    found = pc.extract_regex(data, pattern)[0].as_py() if names else None
    return found["key"].decode() if found else None


def _make_chunk(columns: dict[str, pa.Array], options: Options, where: Where) -> Chunk:
    """`make_chunk`, without spaces around ids, as in any other text file."""
    for role in ("user", "item"):
        if is_text(columns[role]):
            cells = columns[role].dictionary_encode()
            trimmed = pc.utf8_trim_whitespace(cells.dictionary)
            columns = columns | {role: pa.DictionaryArray.from_arrays(cells.indices, trimmed)}
    return make_chunk(columns, options, where)


def _parse_lines(text: TextFile, block: Block) -> dict[int, Record]:
    """The records by their line within the block, from 0."""
    records = {}
    for n, line in enumerate(text.to_utf8(block.data).splitlines()):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except UnicodeError:
            raise text.wrong_encoding(text.line_at(block.offset) + n) from None
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{text.name}, line {text.line_at(block.offset) + n} is not a whole "
                f"JSON object: {line.decode(errors='replace')[:60]!r}. Save the table as "
                "JSON Lines, one object to a line, or as one array of objects."
            )
        records[n] = record
    return records


class JsonLines:
    """An object on each line.

    Arrow parses the blocks whose types are those of the first lines. Python's `json` parses any
    other, and knows line numbers. A log may gain a key on the way, so each block is searched for
    the usual names of the roles that the first lines lack.
    """

    def __init__(self, text: TextFile, options: Options) -> None:
        self.text, self.options = text, options
        head = b"".join(line.data for line in text.head(_SAMPLE_LINES))
        records = list(_parse_lines(self.text, Block(text.start, head)).values())
        for name in (name_key(c) for c in options.columns.values() if isinstance(c, str)):
            if name not in map(name_key, set().union(*records)):
                block = next((b for b in text.blocks() if _find_key(b, [name])), None)
                records += _parse_lines(self.text, block).values() if block else []
        keys = list({key: None for record in records for key in record})
        schema = Schema(text.name, len(keys), keys)
        self.roles = find_roles(
            schema, options, lambda n: [r.get(keys[n]) for r in records[:SAMPLE_ROWS]]
        )
        labels = self.roles.labels
        self.types = pa.schema({k: _arrow_type(role, k, records) for role, k in labels.items()})
        lacking = [role for role in options.wanted_roles if role not in labels]
        if "rating" in labels or options.events:  # ratings have no types, and events need no rating
            lacking = [r for r in lacking if r != ("rating" if options.events else "event")]
        self.late_names = {name: role for role in lacking for name in USUAL_NAMES[role]}
        while key := _find_key(Block(0, head), self.late_names):  # it is unused, or nested
            del self.late_names[name_key(key)]

    def _parse_with_arrow(self, data: bytes, other_keys: str) -> pa.Table:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(self.types, unexpected_field_behavior=other_keys),
        )
        table.validate(full=True)  # Arrow's JSON reader does not check UTF-8
        return table

    def _to_chunk(self, block: Block) -> Chunk:
        keys = self.roles.labels
        for other_keys in ["ignore"] if self.roles.unused else ["error", "ignore"]:
            if other_keys == "ignore" and (key := _find_key(block, self.late_names)):
                role = self.late_names[name_key(key)]
                raise InputError(
                    f"{self.text.name} has the key {key!r} only in its later lines. Pass "
                    f"{role}={key!r} to read it, or {role}=False to leave it out.",
                    role,
                )
            with suppress(ValueError):
                table = self._parse_with_arrow(block.data, other_keys)
                columns = {role: to_arrow(table[k]) for role, k in keys.items()}
                return _make_chunk(columns, self.options, str)
        records = _parse_lines(self.text, block)
        lines = list(records)
        return _make_chunk(
            {role: to_arrow([r.get(key) for r in records.values()]) for role, key in keys.items()},
            self.options,
            lambda row: f"{self.text.name}, line {self.text.line_at(block.offset) + lines[row]}",
        )

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """Read the lines that begin in a range of bytes."""
        return [self._to_chunk(block) for block in self.text.blocks(start, stop)]


def _load_records(text: TextFile) -> list[Record] | list[list[object]]:
    """The rows of a document: an array of objects or of arrays, or an object around one."""
    try:
        document = json.loads(text.read())
    except json.JSONDecodeError as error:
        line = text.line_at(text.start) + error.lineno - 1
        raise InputError(
            f"{text.name}, line {line} is not valid JSON: {error.msg}, at "
            f"{error.doc[error.pos :][:30]!r}. Save the table as one array of objects, or as "
            "JSON Lines."
        ) from None
    except (UnicodeError, RecursionError):
        raise text.wrong_encoding() from None
    if isinstance(document, dict):
        arrays = [value for value in document.values() if isinstance(value, list)]
        document = arrays[0] if len(arrays) == 1 else None
    if not isinstance(document, list) or set(map(type, document)) not in ({dict}, {list}, set()):
        raise InputError(
            f"{text.name} is not an array of records. Save it as one, as pandas does with "
            "to_json(orient='records'), or read it with pandas.read_json and pass the DataFrame."
        )
    return document


def _is_document(start: bytes) -> bool:
    """Whether JSON is an array, an indented object, or one line whose first array holds objects."""
    is_wrapper = b"\n" not in start.rstrip() and re.match(rb'\{\s*"\w+":\s*(\[\s*\{|\{"0":)', start)
    return bool(is_wrapper or re.match(rb"\[|\{\s*[\r\n]", start))


def open_json(text: TextFile, start: bytes, options: Options) -> OpenFile | None:
    """Open JSON that begins with the bytes `start`. An empty array gives None."""
    if not _is_document(start):
        lines = JsonLines(text, options)
        return OpenFile("JSON Lines", lines.roles, lines.read, partial(text.split, lines.read))
    if not (records := _load_records(text)):
        return None
    roles, picked = pick_columns(to_table(records, text.name, options), options)
    columns = {role: to_arrow(column) for role, column in picked.items()}
    convert = partial(_make_chunk, columns, options, lambda n: f"{text.name}, record {n + 1}")
    return OpenFile("JSON", roles, lambda: [convert()])


def all_records(text: TextFile, start: bytes) -> list[Record] | list[list[object]]:
    """Every record of JSON that begins with the bytes `start`."""
    if _is_document(start):
        return _load_records(text)
    return [record for block in text.blocks() for record in _parse_lines(text, block).values()]
