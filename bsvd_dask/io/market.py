"""MatrixMarket coordinate files. Ids are the file's own indices, which start at 1."""

import io

import pyarrow as pa

from bsvd_dask.io.chunk import Chunk, make_chunk
from bsvd_dask.io.lines import Text
from bsvd_dask.io.options import Options

_SHORTEST_ENTRY = len("1 1\n")


class MatrixMarket:
    """One file, read by SciPy."""

    kind = "MatrixMarket"
    splittable = False

    def __init__(self, text: Text, options: Options) -> None:
        self.text, self.options = text, options
        self.taken = {"user": "row index", "item": "column index", "rating": "stored value"}

    def _parse(self, data: bytes) -> dict[str, pa.Array]:
        import scipy.io

        _, _, entries, form, field, _ = scipy.io.mminfo(io.BytesIO(data))
        if form != "coordinate" or (field not in ("real", "integer") and not self.options.pairs):
            raise ValueError(f"its type is '{form} {field}', and ratings need 'coordinate real'")
        if entries * _SHORTEST_ENTRY > len(data):  # SciPy would set that much memory aside
            raise ValueError(f"its header claims {entries:,} entries, more than it can hold")
        matrix = scipy.io.mmread(io.BytesIO(data), spmatrix=False)
        columns = {"user": matrix.row + 1, "item": matrix.col + 1, "rating": matrix.data}
        return {role: pa.array(columns[role]) for role in list(columns)[: 3 - self.options.pairs]}

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """The whole file."""
        name, data = self.text.file.name, b"".join(block for _, block in self.text.blocks())

        def where(row: int) -> str:
            lines = enumerate(data.splitlines(), 1)
            numbers = [n for n, line in lines if line.strip() and not line.startswith(b"%")]
            return f"{name}, line {numbers[min(row + 1, len(numbers) - 1)]}"

        if b"\0" in data or b"," in data[data.rfind(b"%") :].partition(b"\n")[2]:
            raise ValueError(f"{name} has commas or NUL bytes among its numbers. Write it again.")
        try:
            columns = self._parse(data + b"\n")
        except (ValueError, OverflowError) as error:
            cause = str(error).replace("Line", "line").rstrip(".")
            raise ValueError(f"{name}: {cause}. Correct the file, or write it again.") from None
        return [make_chunk(columns, self.options, where)]
