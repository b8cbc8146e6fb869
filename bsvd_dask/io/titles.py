"""The names of items, from a table of ids and titles."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.cut import cut_carefully, open_quote
from bsvd_dask.io.dialect import sniff
from bsvd_dask.io.files import File, list_files
from bsvd_dask.io.ids import TEXT, Ids, encode
from bsvd_dask.io.lines import open_text
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import find_title_columns
from bsvd_dask.io.sheets import sheet_as_text


def _columns(file: File, options: Options) -> list[pa.Array]:
    with file.open() as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        frame = pyarrow.parquet.read_table(file.read()).to_pandas()
        frame = frame.reset_index() if any(frame.index.names) else frame
        wanted = find_title_columns(list(frame), frame.shape[1], file.name)
        return [to_arrow(frame.iloc[:, n]) for n in wanted]
    workbook = magic == b"PK\x03\x04"
    text = open_text(*((sheet_as_text(file, options), "utf-8") if workbook else (file, None)))
    head = text.head()
    if (dialect := sniff(head, options) if head else None) is None:
        raise ValueError(f"{file.name} is empty. It should have an id and a title on each line.")
    if dialect.separator == " " or head[0].lstrip().startswith((b"{", b"[")):
        raise ValueError(
            f"{file.name} is not a table whose titles can be told apart. Save it as CSV."
        )
    # A header that was taken for a row only adds an id that nobody asks for.
    names = dialect.names or next(iter(dialect.sample), [])[: dialect.width]
    wanted = find_title_columns(names, dialect.width, file.name)
    blocks = list(text.blocks())
    body = b"".join(block for _, block in blocks)[max(dialect.start - blocks[0][0], 0) :]
    columns = cut_carefully(body, dialect, dict.fromkeys(wanted, TEXT), text, dialect.start)
    if columns.rest:
        raise open_quote(text, dialect.start + len(body) - len(columns.rest))
    return [pc.utf8_trim_whitespace(columns.cells[n]) for n in wanted]


def read_titles(path: str, items: Ids) -> pa.Array:
    """The title of each of `items`, or null. Of an id that is there twice, the later stands."""
    files = list_files([path], None)[0]
    if len(files) != 1:
        raise ValueError(f"{path} must be one file, with an id and a title on each line.")
    ids, titles = _columns(files[0], Options(pairs=True))
    titles, (codes, ids) = titles.filter(ids.is_valid()), encode(ids.drop_null())
    lines = np.full(len(items) + 1, -1)
    np.maximum.at(lines, items.locate(ids)[codes], np.arange(len(codes)))
    if (missing := lines[:-1] < 0).all():
        raise ValueError(
            f"{path} names none of the model's items. Put their ids in its first column, and their "
            "titles in the second."
        )
    return titles.cast(TEXT).take(pa.array(lines[:-1], mask=missing))


def with_titles(table: pa.Table, column: str, items: Ids, titles: pa.Array) -> pa.Table:
    """The table with the title of each item in `column`, as a last column."""
    return table.append_column("title", titles.take(items.locate(to_arrow(table[column]))))
