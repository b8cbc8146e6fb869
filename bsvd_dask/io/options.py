"""The options that say how to read a source, and the part of them that a model remembers."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.errors import InputError
from bsvd_dask.io.spelling import TEXT, as_text, match_key

ROLES = ("user", "item", "rating", "timestamp")  # in their usual order
ALL_ROLES = (*ROLES, "event", "position")
MAX_TYPES = 32

# A column's name, or its position from 0. False means that the role is not to be read.
ColumnChoice: TypeAlias = str | int
MissingValues: TypeAlias = tuple[float | str, ...]
EventWeights: TypeAlias = tuple[tuple[str, float], ...]  # sorted by type, and without zeros


@dataclass(frozen=True)
class Reading:
    """How a model's training source was read. Later sources with the same columns follow it.

    It holds column names and options only: no path, no credentials and nobody's id.
    """

    columns: Mapping[str, ColumnChoice] = field(default_factory=dict)  # by role
    width: int | None = None  # the number of columns, for a file that has no header
    layout: str = "auto"
    missing: MissingValues = ()
    encoding: str | None = None
    skip_rows: int | None = None
    skipped_data_row: bool = False  # the last skipped line had the form of a row of the table
    event_weights: EventWeights = ()
    seen_events: tuple[str, ...] | None = None  # None stands for all types
    missing_ids: tuple[str, ...] = ()

    @property
    def positions(self) -> bool:
        """Whether the times only give the order of each user's events."""
        return "position" in self.columns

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
    event: ColumnChoice | None = None
    event_weights: Any = None  # a mapping, which becomes `EventWeights`
    seen_events: Any = None  # this and the next become tuples of text
    missing_ids: Any = None
    position: ColumnChoice | None = None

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
        if self.event_weights is not None:
            object.__setattr__(self, "event_weights", _as_weights(self.event_weights))
        for name in ("seen_events", "missing_ids"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(sorted(set(as_keys(_listed(values))))))
        if self.seen_events is not None and not (
            self.weights and set(self.seen_events) <= dict(self.weights).keys()
        ):
            raise InputError(
                f"seen_events={list(self.seen_events)} may name only types that have a weight. "
                "Give each its weight with event_weights=.",
                "seen_events",
                "event_weights",
            )
        if {"timestamp", "position"} <= self.columns.keys():
            raise InputError(
                "Pass timestamp= or position=, not both. Times give the order too, and the trend.",
                "timestamp",
                "position",
            )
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
        chosen = {role: getattr(self, role) for role in ALL_ROLES}
        return {role: c for role, c in chosen.items() if c is not None and c is not False}

    def leaves_out(self, role: str) -> bool:
        """Whether `role` is False: as given, or else as remembered."""
        given = getattr(self, role)
        if given is None and self.remembered and not (role == "event" and self.event_weights):
            given = self.remembered.columns.get(role)
        return given is False

    @property
    def weights(self) -> EventWeights:
        """The weights of the types of event: those given, or else those remembered."""
        weights = self.event_weights if self.event is False else self.setting("event_weights")
        return () if self.pairs else weights or ()

    @property
    def positions(self) -> bool:
        """Whether positions take the place of times."""
        if self.position is None and self.remembered and "timestamp" not in self.columns:
            return self.remembered.positions and not self.pairs
        return "position" in self.columns and not self.pairs

    @property
    def events(self) -> bool:
        """Whether the rows are to be read as events, which need no rating."""
        implied = self.weights or self.positions or "event" in self.columns
        return bool(implied or self.leaves_out("rating")) and not self.pairs

    @property
    def required_roles(self) -> tuple[str, ...]:
        """The roles without which a source cannot be read."""
        return ("user", "item") if self.pairs or self.events else ("user", "item", "rating")

    @property
    def wanted_roles(self) -> list[str]:
        """The roles that are read, if the source has a column for them."""
        wanted = {role: not (self.pairs or self.leaves_out(role)) for role in ("rating", "event")}
        timed = (self.timed or self.beside_y or not self.pairs) and not self.leaves_out("timestamp")
        wanted |= {"timestamp": timed and not self.positions, "position": self.positions}
        return [role for role in ALL_ROLES if wanted.get(role, True)]

    @property
    def missing_values(self) -> MissingValues:
        """The values that stand for no rating: those given, or else those remembered."""
        return self.setting("missing") or ()

    def setting(self, name: str) -> Any:
        """The option `name` as it was given, or else as it is remembered, or else None."""
        given = getattr(self, name)
        return getattr(self.remembered, name, None) if given is None else given

    def with_remembered_format(self) -> "Options":
        """A copy in which `layout`, `encoding` and `skip_rows` default to the remembered ones."""
        if (before := self.remembered) is None:
            return self
        return replace(
            self,
            layout=before.layout if self.layout == "auto" and not self.pairs else self.layout,
            encoding=self.setting("encoding"),
            skip_rows=self.setting("skip_rows"),
        )


def _listed(values: Any) -> list[Any]:
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return list(values) if several else [values]


def as_keys(values: Iterable[object]) -> list[str]:
    """Ids or types as the text by which they are compared, in which 1, 1.0 and "1" are one."""
    return list(match_key(pa.array(map(as_text, values), TEXT)).to_pylist())


def _as_weights(given: Any) -> EventWeights:
    """The option `event_weights`, checked."""
    try:
        given = dict(given)
    except (TypeError, ValueError):
        message = f"event_weights must give each type a number, and is {given!r}."
        raise InputError(message, "event_weights") from None
    numbers = [checks.real("event_weights", weight) for weight in given.values()]
    weights = sorted(pair for pair in zip(as_keys(given), numbers, strict=True) if pair[1])
    if len(dict(weights)) < len(weights):
        problem = "spells one type in two ways. Keep one"
    elif len(weights) > MAX_TYPES:
        problem = f"has {len(weights)} types, and the limit is {MAX_TYPES}. Merge or drop some"
    elif max(numbers, default=0) <= 0:
        problem = "has no weight above 0. Give one to a type that shows interest"
    else:
        return tuple(weights)
    raise InputError(f"event_weights {problem}.", "event_weights")


def _as_tuple(missing: object) -> MissingValues:
    """The option `missing` as a tuple, in which text that spells a number is that number."""
    values: list[float | str] = []
    for value in _listed(missing):
        try:
            values.append(float(value))
        except ValueError:
            values.append(as_text(value).strip())
        except TypeError:
            message = f"missing must be a number, text or a list of them, not {missing!r}."
            raise InputError(message, "missing") from None
    return tuple(value for value in values if value == value)  # NaN is always missing
