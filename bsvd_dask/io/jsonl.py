"""JSON Lines: an object for each rating."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.json

from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import Chunk, make_chunk
from bsvd_dask.io.lines import Text
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import describe_roles, find_roles

_TYPES = {str: pa.string(), int: pa.int64()}


class JsonLines:
    """Arrow reads blocks whose types are those of the first lines; `json` reads any other."""

    kind = "JSON Lines"

    def __init__(self, text: Text, head: list[bytes], options: Options) -> None:
        self.text, self.options, self.splittable = text, options, text.splittable
        sample: dict[str, Any] = {}
        for record in self._parse(b"".join(head).removeprefix(b"\xef\xbb\xbf"), 0).values():
            sample |= {k: v for k, v in record.items() if v is not None or k not in sample}
        names = list(sample)
        roles = find_roles(names, len(names), options, text.file.name)
        self.taken = describe_roles(roles, names)
        types = {name: _TYPES.get(type(sample[name]), pa.float64()) for name in self.taken.values()}
        for role, name in self.taken.items():
            if types[name] != pa.string() and role != "timestamp":  # ids must not become floats
                types[name] = pa.float64() if role == "rating" else pa.int64()
        self.schema = pa.schema(types)

    def _parse(self, block: bytes, offset: int) -> dict[int, dict[str, Any]]:
        records = {}
        for n, line in enumerate(block.splitlines()):
            if not line.strip():
                continue
            try:
                records[n] = json.loads(line)
            except UnicodeError:
                raise self.text.undecodable(self.text.line_at(offset) + n) from None
            except (ValueError, RecursionError):
                records[n] = None
            if not isinstance(records[n], dict):
                raise ValueError(
                    f"{self.text.file.name}, line {self.text.line_at(offset) + n} is not a whole "
                    "JSON object. Save the ratings as JSON Lines, one object to a line."
                )
        return records

    def _quickly(self, block: bytes) -> Chunk:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(self.schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # Arrow's JSON reader does not check UTF-8
        columns = {role: to_arrow(table[name]) for role, name in self.taken.items()}
        return make_chunk(columns, self.options, str)

    def _chunk(self, offset: int, block: bytes) -> Chunk:
        try:
            return self._quickly(block)
        except ValueError:
            records = self._parse(block, offset)
        lines, name = list(records), self.text.file.name
        return make_chunk(
            {
                role: to_arrow([r.get(key) for r in records.values()])
                for role, key in self.taken.items()
            },
            self.options,
            lambda row: f"{name}, line {self.text.line_at(offset) + lines[row]}",
        )

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """The lines that begin in a range of bytes."""
        return [self._chunk(offset, block) for offset, block in self.text.blocks(start, stop)]
