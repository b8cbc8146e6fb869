"""A text file as blocks of whole lines in UTF-8, and each block's place in the file."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from bs4.dammit import UnicodeDammit

from bsvd_dask.errors import InputError
from bsvd_dask.io.files import File

BLOCK = LONGEST_LINE = 2**24
_SAMPLE = 2**20


@dataclass(frozen=True)
class Text:
    """A file with its encoding known. Offsets count the bytes of its UTF-8 form."""

    file: File
    encoding: str
    direct: bool  # whether the bytes need no conversion

    @property
    def splittable(self) -> bool:
        return self.direct and self.file.seekable

    def undecodable(self, line: int | None = None) -> ValueError:
        """The error for bytes that do not fit the encoding."""
        place = self.file.name + (f", line {line}" if line else "")
        return InputError(
            f"{place}: this is not {self.encoding} text. Name the file's encoding with "
            "encoding=, such as 'cp1252', or save it as UTF-8.",
            "encoding",
        )

    @contextmanager
    def _open(self) -> Iterator[IO]:
        with self.file.open() as stream:
            try:
                yield stream if self.direct else io.TextIOWrapper(stream, self.encoding)
            except UnicodeError:
                raise self.undecodable() from None

    def blocks(
        self, start: int = 0, stop: int | None = None, size: int = BLOCK
    ) -> Iterator[tuple[int, bytes]]:
        """(offset, bytes) for the lines that begin in [start, stop). A range needs `splittable`."""
        with self._open() as stream:
            offset = start
            if start:
                stream.seek(start - 1)
                offset += len(stream.readline(LONGEST_LINE + 1)) - 1
            while stop is None or offset < stop:
                body = stream.read(size if stop is None else min(size, stop - offset))
                if not body:
                    return
                newline = b"\n" if self.direct else "\n"
                rest = body[:0] if body.endswith(newline) else stream.readline(LONGEST_LINE + 1)
                if len(body) - body.rfind(newline) - 1 + len(rest) > LONGEST_LINE:
                    line = self.line_at(offset) + body.count(newline)
                    raise ValueError(
                        f"{self.file.name}, line {line} is longer than {LONGEST_LINE >> 20} MiB, "
                        "the limit. Save the ratings one to a line."
                    )
                block = body + rest if self.direct else (body + rest).encode()
                mark = 3 if not offset and block.startswith(codecs.BOM_UTF8) else 0
                yield offset + mark, block[mark:]
                offset += len(block)

    def line_at(self, offset: int) -> int:
        """The number, from 1, of the line that starts at `offset`. Reads the file up to there."""
        line = 1
        with self._open() as stream:
            while offset > 0 and (data := stream.read(BLOCK)):
                data = data if self.direct else data.encode()
                line, offset = line + data.count(b"\n", 0, offset), offset - len(data)
        return line

    def head(self) -> list[bytes]:
        """The first lines."""
        for offset, block in self.blocks(size=2**16):
            return (codecs.BOM_UTF8[:offset] + block).splitlines(keepends=True)
        return []


def open_text(file: File, encoding: str | None) -> Text:
    """Settle a file's encoding: the one given, or what its start shows."""
    with file.open() as stream:
        sample = stream.read(_SAMPLE)
        while sample[-1:] > b"\x7f" and len(sample) < 2 * _SAMPLE and (more := stream.read(4)):
            sample += more  # so that the sample ends on a whole character
    if encoding is None:
        encoding = UnicodeDammit(sample, user_encodings=["utf-8", "cp1252"]).original_encoding
    encoding = codecs.lookup(encoding or "utf-8").name
    return Text(file, encoding, encoding == "utf-8" and (b"\n" in sample or b"\r" not in sample))
