"""The options that say how to read a source, and the part of them that a model remembers."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from bsvd_dask import checks
from bsvd_dask.errors import InputError

ROLES = ("user", "item", "rating", "timestamp")

# A column's name, or its position from 0. False means that the role is not to be read.
ColumnChoice: TypeAlias = str | int
MissingValues: TypeAlias = tuple[float | str, ...]


@dataclass(frozen=True)
class Reading:
    """How a model's training source was read. Later sources with the same columns follow it.

    It holds column names and options only: no path, no credentials and no ids.
    """

    columns: Mapping[str, ColumnChoice] = field(default_factory=dict)  # by role
    width: int | None = None  # the number of columns, for a file that has no header
    layout: str = "auto"
    missing: MissingValues = ()
    encoding: str | None = None
    skip_rows: int | None = None
    skipped_data_row: bool = False  # the last skipped line had the form of a row of the table

    @property
    def events(self) -> bool:
        """Whether the rows were events, without a rating."""
        return self.columns.get("rating") is False


@dataclass(frozen=True)
class Options:
    """The options of `read_ratings`, which documents them, and what the caller needs to read."""

    user: ColumnChoice | None = None
    item: ColumnChoice | None = None
    rating: ColumnChoice | None = None
    timestamp: ColumnChoice | None = None
    layout: str = "auto"
    missing: float | str | Iterable[float | str] | None = None
    encoding: str | None = None
    storage_options: Mapping[str, object] | None = None
    skip_rows: int | None = None

    pairs: bool = False  # read ids without ratings, and keep every row, as `predict` needs
    beside_y: bool = False  # the pairs get their ratings from `y`, so their times are read too
    timed: bool = False  # the pairs are for a model that varies with time
    remembered: Reading | None = None  # fills in the options that were left out

    def __post_init__(self) -> None:
        checks.choice("layout", self.layout, ("auto", "long", "wide"))
        if self.skip_rows is not None:
            object.__setattr__(self, "skip_rows", checks.whole("skip_rows", self.skip_rows, 0))
        if self.missing is not None:
            object.__setattr__(self, "missing", _as_tuple(self.missing))
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError):
                raise InputError(
                    f"encoding={self.encoding!r} is not known. Try 'utf-8', 'utf-16' or 'cp1252'.",
                    "encoding",
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)

    @property
    def columns(self) -> dict[str, ColumnChoice]:
        """The columns that were chosen by option, by role."""
        chosen = {role: getattr(self, role) for role in ROLES if getattr(self, role) is not None}
        return {role: c for role, c in chosen.items() if not (role == "rating" and c is False)}

    @property
    def events(self) -> bool:
        """Whether the rows are to be read as events, which have no rating."""
        if self.rating is None and self.remembered is not None and not self.pairs:
            return self.remembered.events
        return self.rating is False and not self.pairs

    @property
    def required_roles(self) -> tuple[str, ...]:
        """The roles without which a source cannot be read."""
        return ("user", "item") if self.pairs or self.events else ("user", "item", "rating")

    @property
    def reads_times(self) -> bool:
        """Whether a column of times is read, if the source has one."""
        return self.timestamp is not False and (not self.pairs or self.timed or self.beside_y)

    @property
    def keeps_every_row(self) -> bool:
        """Whether results line up with the source's rows, so that none may be skipped."""
        return self.pairs and not self.beside_y

    @property
    def missing_values(self) -> MissingValues:
        """The values that stand for no rating: those given, or else those remembered."""
        if self.missing is None:
            return self.remembered.missing if self.remembered else ()
        return _as_tuple(self.missing)

    def with_remembered_format(self) -> "Options":
        """A copy in which `layout`, `encoding` and `skip_rows` default to the remembered ones."""
        if (before := self.remembered) is None:
            return self
        return replace(
            self,
            layout=before.layout if self.layout == "auto" and not self.pairs else self.layout,
            encoding=self.encoding or before.encoding,
            skip_rows=before.skip_rows if self.skip_rows is None else self.skip_rows,
        )


def _as_tuple(missing: object) -> MissingValues:
    """The option `missing` as a tuple, in which text that spells a number is that number."""
    several = isinstance(missing, Iterable) and not isinstance(missing, str | bytes)
    values: list[float | str] = []
    for value in missing if several else [missing]:  # type: ignore[attr-defined]
        try:
            number = float(value)
        except (TypeError, ValueError):
            if not isinstance(value, str):
                raise InputError(
                    f"missing must be a number, text or a list of them, not {missing!r}.", "missing"
                ) from None
            values.append(value.strip())
        else:
            values += [number] if number == number else []  # NaN is always missing
    return tuple(values)
