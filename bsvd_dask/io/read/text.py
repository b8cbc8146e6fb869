"""A text file as blocks of whole lines, each of which knows its place in the file."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import NamedTuple

from bsvd_dask.errors import InputError
from bsvd_dask.io.chunk import Chunk, Reader
from bsvd_dask.io.read.files import File

BLOCK_BYTES = LONGEST_LINE = 2**24
PART_BYTES = 2**24  # about how much of a file one task reads
HEAD_BYTES = 2**16  # how much of a file is looked at to find its format and its columns


class Block(NamedTuple):
    """Whole lines of a file."""

    offset: int  # of the first line; `TextFile.line_at` turns it into a line number
    data: bytes


@lru_cache(2**12)
def _run_as_utf8(run: bytes) -> bytes:
    from bs4.dammit import UnicodeDammit  # slow to import

    return str(UnicodeDammit(run, ["utf-8", "cp1252", "latin-1"]).unicode_markup).encode()


def _as_utf8(data: bytes) -> bytes:
    """Text of unknown encoding as UTF-8.

    Each run of non-ASCII bytes is decoded by itself, so a stray byte cannot change any other id.
    """
    if data.isascii() or data.decode(errors="ignore").encode() == data:  # nothing would change
        return data
    return re.sub(rb"[\x80-\xff]+", lambda run: _run_as_utf8(run[0]), data)


@dataclass(frozen=True)
class TextFile:
    """A file to be read as text. Offsets count bytes, after transcoding if there is any."""

    file: File
    encoding: str | None  # None is UTF-8, or Windows-1252 for bytes that are not UTF-8
    transcoded: bool  # whether the bytes must pass through a decoder before lines can be found
    start: int = 0  # the offset of the first line to read
    last_skipped: str = ""  # the last of the lines that `skip_rows` left out

    @property
    def name(self) -> str:
        return self.file.name

    def split(self, read: Callable[..., list[Chunk]]) -> list[Reader]:
        """Cut the file into parts, given a function that reads a range of bytes, or else all."""
        size = self.file.size
        if self.transcoded or not self.file.seekable or size <= PART_BYTES // 4:
            return [read]
        n_parts = 2 * -(-size // (2 * PART_BYTES))  # an even number keeps two cores busy to the end
        step = -(-size // n_parts)
        return [partial(read, start, start + step) for start in range(0, size, step)]

    def wrong_encoding(self, line: int | None = None) -> InputError:
        """The error for bytes that do not fit the encoding."""
        place = f"{self.name}, line {line}" if line else self.name
        return InputError(
            f"{place}: this is not {self.encoding} text. Name the file's encoding with "
            "encoding=, such as 'cp1252', or save it as UTF-8.",
            "encoding",
        )

    def _read_transcoded(self, size: int) -> Iterator[Block]:
        # Latin-1 leaves every byte as it is, so that only the line ends change.
        source, target = (self.encoding, "utf-8") if self.encoding else ("latin-1", "latin-1")
        with self.file.open() as stream:
            text, offset = io.TextIOWrapper(stream, source), 0
            try:
                while data := (text.read(size) + text.readline(LONGEST_LINE + 1)).encode(target):
                    yield Block(offset, data)
                    offset += len(data)
            except UnicodeError:
                raise self.wrong_encoding() from None

    def _read(self, start: int, stop: int | None, size: int) -> Iterator[Block]:
        if self.transcoded:
            yield from self._read_transcoded(size)
            return
        with self.file.open() as stream:
            offset = start
            if start:  # the line that crosses `start` belongs to the range before
                stream.seek(start - 1)
                offset += len(stream.readline(LONGEST_LINE + 1)) - 1
            while stop is None or offset < stop:
                data = stream.read(size if stop is None else min(size, stop - offset))
                if not data:
                    return
                if not data.endswith(b"\n"):
                    data += stream.readline(LONGEST_LINE + 1)
                yield Block(offset, data)
                offset += len(data)

    def blocks(self, start: int = 0, stop: int | None = None, size: int = 0) -> Iterator[Block]:
        """The lines that begin in the byte range [start, stop), about `size` bytes at a time.

        Their ASCII bytes can be parsed as they are. What is kept of the rest needs `to_utf8`.
        """
        for offset, data in self._read(start, stop, size or BLOCK_BYTES):
            if len(data) - data.rfind(b"\n", 0, -1) - 1 > LONGEST_LINE:
                line = self.line_at(offset) + data.count(b"\n", 0, -1)
                raise InputError(
                    f"{self.name}, line {line} is longer than {LONGEST_LINE >> 20} MiB, "
                    "the limit. Save the ratings one to a line."
                )
            if (skipped := max(self.start - offset, 0)) < len(data):
                yield Block(offset + skipped, data[skipped:])

    def to_utf8(self, data: bytes) -> bytes:
        """Whole lines or cells of `blocks` as UTF-8."""
        return data if self.encoding else _as_utf8(data)

    def peek(self) -> bytes:
        """The first bytes to be read, which need not end with a line."""
        for offset, data in self._read(0, None, HEAD_BYTES):
            if offset + len(data) > self.start:
                return data[max(self.start - offset, 0) :][:HEAD_BYTES]
        return b""

    def lines(self) -> Iterator[Block]:
        """The lines one by one. This is slow, and meant for the top of a file."""
        for offset, data in self.blocks(size=HEAD_BYTES):
            for line in data.splitlines(keepends=True):
                yield Block(offset, self.to_utf8(line))
                offset += len(line)

    def head(self, n_lines: int) -> list[Block]:
        """The first `n_lines` lines, or fewer if they are long."""
        lines, end = islice(self.lines(), n_lines), self.start + 16 * HEAD_BYTES
        return list(takewhile(lambda line: line.offset <= end, lines))

    def read(self) -> bytes:
        """The whole text, however long its lines are."""
        data = b"".join(block.data for block in self._read(0, None, BLOCK_BYTES))
        return self.to_utf8(data[self.start :])

    def line_at(self, offset: int) -> int:
        """The number, from 1, of the line that starts at `offset`. Reads the file up to there."""
        line = 1
        for block in self._read(0, None, min(offset + 1, BLOCK_BYTES)):
            line += block.data.count(b"\n", 0, offset - block.offset)
            if block.offset + len(block.data) >= offset:
                break
        return line


def open_text(
    file: File, first_bytes: bytes, encoding: str | None, skip_rows: int | None = None
) -> TextFile:
    """Prepare a file for reading from below its byte-order mark and its first `skip_rows` lines."""
    marked = None
    if not first_bytes[:4].isascii():
        from bs4.dammit import EncodingDetector  # slow to import

        marked = EncodingDetector.strip_byte_order_mark(first_bytes)[1]
    encoding = encoding or (None if marked == "utf-8" else marked)
    old_mac = b"\r" in first_bytes and b"\n" not in first_bytes  # lines end in CR alone
    text = TextFile(file, encoding, transcoded=old_mac or encoding not in (None, "utf-8"))
    if marked and next(text._read(0, None, 1)).data.startswith(codecs.BOM_UTF8):
        text = replace(text, start=len(codecs.BOM_UTF8))
    if not skip_rows:
        return text
    if len(lines := list(islice(text.lines(), skip_rows - 1, skip_rows + 1))) < 2:
        raise InputError(f"{file.name} has no lines below skip_rows={skip_rows}.", "skip_rows")
    return replace(text, start=lines[1].offset, last_skipped=lines[0].data.decode(errors="replace"))
