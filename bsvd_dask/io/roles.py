"""Finding the column for each role: the user, the item, the rating and the time.

In order of precedence, a role's column is the one that an option names, the one that the model
remembers, or the one with a usual name. Without a header, it is the one in the usual position, if
its values suit the role. A lone column of dates is the time, whatever its name or position.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from typing import NamedTuple, TypeAlias

from bsvd_dask.errors import InputError
from bsvd_dask.io.kinds import Kind, kind_of, likely_options, misfit
from bsvd_dask.io.options import ALL_ROLES, ROLES, ColumnChoice, Options, Reading

Sample: TypeAlias = Callable[[int], Iterable[object]]  # gives the first values of a column


def _id_names(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("", "s", "id", "ids", "idx", "no")}


# All names are in the form that `name_key` gives.
USUAL_NAMES = {
    "user": _id_names("user customer cust reviewer member client rater visitor person account")
    | {"uid"},
    "item": _id_names("item movie product book business film anime game song track article")
    | _id_names("recipe joke")
    | {"iid", "isbn", "asin", "parentasin", "sku", "gmapid", "beerid"},
    "rating": {
        *("rating", "ratings", "overall", "stars", "star", "score", "starrating", "rate"),
        *("bookrating", "movierating", "userrating", "reviewscore", "reviewrating"),
    },
    "timestamp": {
        *("timestamp", "time", "date", "datetime", "ts", "unixtime", "unixreviewtime"),
        *("ratedat", "createdat", "ratingdate", "reviewdate", "ratingtimestamp"),
    },
    "event": {"event", "eventname"}
    | {f"{noun}type" for noun in ("event", "action", "behavior", "behaviour", "interaction")},
    "position": {"position"},
}
EVENT_COUNT = "event_count"  # A column of this name makes the rows events. `bsvd split` writes it.
COUNT_NAMES = {"plays", "playcount", "count", "eventcount"}
# These count only if no column has a usual name for the role.
_WEAKER_NAMES = {
    "user": {"username", "u", "userpseudoid", "session", "sessionid"},
    "item": {"title", "itemname", "productname", "movietitle", "booktitle", "i", "stockcode"},
    "rating": {"value", "r"} | COUNT_NAMES,
    "timestamp": {"reviewtime"},
    "event": {"type", "action", "behavior", "behaviour", "interaction", "activity"},
}
_ALL_USUAL_NAMES = set().union(*(USUAL_NAMES[role] for role in ROLES))
# What pandas, Polars, Spark and R call columns that have no name, and a saved row index.
_PLACEHOLDER = re.compile(r"(?:_c|column_?|[VXf])?(\d+)")
_TIME_NAME = re.compile(r"time|date|stamp|(at|on|ts)$")
_INDEX_NAME = re.compile(r"|Unnamed: 0|__index_level_0__")


class Finding(NamedTuple):
    """Something about the input that its owner should know. It is shown as a warning."""

    kind: str  # a fixed word, by which a caller can leave out what does not apply to it
    message: str
    options: tuple[str, ...] = ()  # the options that the message names


class Schema(NamedTuple):
    """The columns that a source has."""

    source: str  # its name, for messages
    width: int
    names: Sequence[str] | None = None  # None if there is no header
    is_text_file: bool = False

    def label(self, n: int) -> str:
        """Column `n` in words."""
        return self.names[n] if self.names and self.names[n] else f"column {n}"


@dataclass(frozen=True)
class Roles:
    """The columns that were taken for the roles."""

    labels: Mapping[str, str]  # in words, such as "userId" or "column 0"
    positions: Mapping[str, int] = field(default_factory=dict)
    schema: Schema = field(default=Schema("", 0))
    guessed: frozenset[str] = frozenset()  # the roles that only their position speaks for
    as_remembered: bool = False  # whether the columns fit `Options.remembered`
    findings: tuple[Finding, ...] = ()
    skipped_data_row: bool = False  # see `Reading`

    @property
    def unused(self) -> tuple[str, ...]:
        """The columns of a long table that have no role, in words."""
        others = (n for n in range(self.schema.width) if n not in self.positions.values())
        return tuple(map(self.schema.label, others)) if "item" in self.positions else ()

    def to_reading(self, options: Options) -> Reading:
        """What a model should remember of a source that was read so, under `options`."""
        _, width, names, is_text_file = self.schema
        columns: dict[str, ColumnChoice] = {
            role: position if names is None else names[position]
            for role, position in self.positions.items()
            if role not in self.guessed and (names is not None or is_text_file)
        }
        columns |= {role: False for role in ("timestamp", "event") if options.leaves_out(role)}
        if options.positions:
            columns.setdefault("position", "position")
        only_pairs = "item" in self.positions and not options.pairs
        if "rating" not in self.positions and (options.events or only_pairs):
            columns["rating"] = False
        return Reading(
            columns=columns,
            width=width if names is None and is_text_file else None,
            layout="wide" if options.layout == "wide" else "auto",
            missing=options.missing_values,
            encoding=options.encoding,
            skip_rows=options.skip_rows,
            skipped_data_row=self.skipped_data_row,
            event_weights=options.weights,
            seen_events=options.setting("seen_events") if options.weights else None,
            missing_ids=options.setting("missing_ids") or (),
        )


MATRIX_ROLES = Roles({"user": "row index", "item": "column index", "rating": "stored value"})


def name_key(name: object) -> str:
    """A column's name without its case, its punctuation or a RecBole type such as ":token"."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)$", "", str(name).strip().lower()))


def is_index_name(name: str) -> bool:
    """Whether a column of this name is a row index that pandas or R saved with the table."""
    return _INDEX_NAME.fullmatch(name) is not None


def count_known_names(cells: Sequence[object], options: Options) -> int:
    """How many of `cells` name a role: by custom, by option, or as the model remembers."""
    remembered = options.remembered.columns.values() if options.remembered else ()
    chosen = {name_key(c) for c in (*options.columns.values(), *remembered) if isinstance(c, str)}
    keys = filter(None, map(name_key, cells))
    return sum(key in _ALL_USUAL_NAMES or key in chosen for key in keys)


def list_names(names: Sequence[str]) -> str:
    """Column names for a message."""
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


def _matches(name: str, names: Sequence[str]) -> list[int]:
    """The positions of `name`: its exact matches if there are any, else those by `name_key`."""
    exact = [n for n, other in enumerate(names) if other == name]
    return exact or [n for n, other in enumerate(names) if name_key(other) == name_key(name)]


def position_of(role: str, choice: ColumnChoice, schema: Schema) -> int:
    """The position of the column that the option `role` chooses."""
    source, width, names, _ = schema
    if isinstance(choice, Integral) and not isinstance(choice, bool):
        if 0 <= int(choice) < width:
            return int(choice)
        problem = f"has {width} columns, counted from 0, so {role}={choice} is none"
    elif names is None:
        problem = f"has no header, so give {role}= as a position, not {choice!r}"
    elif len(found := _matches(str(choice), names)) == 1:
        return found[0]
    else:
        how_many = "several columns" if found else "no column"
        problem = f"has {how_many} for {role}={choice!r}. Its columns are {list_names(names)}"
    raise InputError(f"{source} {problem}.", role)


def _remembered_positions(schema: Schema, options: Options) -> dict[str, int] | None:
    """The positions of the remembered columns, or None if the schema does not fit them."""
    if (before := options.remembered) is None or before.layout == "wide":
        return None
    columns = {role: column for role, column in before.columns.items() if column is not False}
    if before.width is not None:
        # Rows in memory are always user, item, rating, whatever order the training file had.
        fits = schema.is_text_file and schema.names is None and schema.width == before.width
        return {role: int(position) for role, position in columns.items()} if fits else None
    if schema.names is None:
        return None
    found = {role: _matches(str(name), schema.names) for role, name in columns.items()}
    needed = [role for role in options.required_roles if role not in options.columns]
    if any(len(found[role]) != 1 for role in needed if role in found):
        return None
    return {role: positions[0] for role, positions in found.items() if len(positions) == 1}


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether the names only number the columns, as 0, 1, 2 or V1, V2, V3 do."""
    matches = [_PLACEHOLDER.fullmatch(name) for name in names if not is_index_name(name)]
    numbers = [int(match[1]) if match else -1 for match in matches]
    first = 1 if numbers[:1] == [1] and "1" not in names else 0  # 1, 2, 3 may well be item ids
    return len(numbers) > 1 and numbers == list(range(first, first + len(numbers)))


def are_recommendations(names: Sequence[str] | None) -> bool:
    """Whether these are the columns of a file that `recommend` wrote."""
    return list(names or ())[:4] == ["user", "item", "rank", "score"]


def _for_a_part(chosen: dict[str, ColumnChoice], schema: Schema) -> dict[str, ColumnChoice]:
    """The `chosen` columns, under their new names if this is a file that `bsvd split` wrote.

    Such a file names its columns for their roles, and may be read with its source's options. One
    absent name alone is more likely a slip, unless the column of counts tells the file's origin.
    """
    names = [name for name in schema.names or () if not re.fullmatch(r"unused_\d+", name)]
    own = {"rating" if name == EVENT_COUNT else name: name for name in names}
    if not {"user", "item"} <= own.keys() <= set(ALL_ROLES):
        return chosen
    absent = [
        r for r, name in chosen.items() if isinstance(name, str) and not _matches(name, names)
    ]
    if len(absent) < 2 and EVENT_COUNT not in names:
        return chosen
    return chosen | {role: own[role] for role in absent if role in own}


class _Search:
    """The columns of one table, as they are handed out to the roles."""

    def __init__(self, schema: Schema, options: Options, sample: Sample) -> None:
        self.schema, self.options = schema, options
        self.kind = cache(lambda n: kind_of(sample(n)))
        self.keys = [name_key(schema.label(n)) for n in range(schema.width)]
        self.taken: dict[str, int] = {}
        self.guessed: dict[str, int] = {}
        self.findings: list[Finding] = []
        self.wanted = options.wanted_roles

    def lacks(self, role: str) -> bool:
        return role in self.wanted and role not in self.taken and role not in self.guessed

    def free(self) -> list[int]:
        used, names = {*self.taken.values(), *self.guessed.values()}, self.schema.names
        free = [n for n in range(self.schema.width) if n not in used]
        return [n for n in free if names is None or not is_index_name(names[n])]

    def absent(self) -> list[str]:
        return [role for role in self.options.required_roles if self.lacks(role)]

    def by_name(self, role: str, *candidates: set[str]) -> None:
        """Give `role` the column that has a name of the first set of `candidates` that occurs."""
        for names in candidates if self.lacks(role) else ():
            if len(found := [n for n in self.free() if self.keys[n] in names]) > 1:
                raise InputError(
                    f"{self.schema.source} has more than one column that could be the {role}. "
                    f"Choose {self.choices(role, found)}.",
                    role,
                )
            if found:
                self.taken[role] = found[0]
                return

    def choices(self, role: str, columns: Sequence[int]) -> str:
        names = self.schema.names
        return " or ".join(f"{role}={names[n] if names else n!r}" for n in columns[:20])

    def lone_time(self, into: dict[str, int]) -> None:
        """Take the only free column of dates, or of Unix times that no name contradicts."""
        free = self.free() if self.lacks("timestamp") else []
        named = [n for n in free if into is self.guessed or _TIME_NAME.search(self.keys[n])]
        found = [n for n in free if self.kind(n) is Kind.DATES]
        found += [n for n in named if self.kind(n) is Kind.TIMES]
        if len(found) == 1:
            into["timestamp"] = found[0]
        elif found := found or [n for n in named if self.keys[n].endswith(("date", "timestamp"))]:
            message = (
                "No times were read, since no one column clearly holds them. Choose "
                f"{self.choices('timestamp', found)}, or pass timestamp=False."
            )
            self.findings.append(Finding("unclear times", message, ("timestamp",)))

    def with_header(self) -> None:
        options, names = self.options, self.schema.names or ()
        if are_recommendations(names) and "rating" in self.absent():
            raise InputError(
                f"{self.schema.source} holds recommendations, not ratings. Move it away from the "
                "ratings or, to learn from its scores, pass rating='score'.",
                "rating",
            )
        if options.events:
            self.by_name("rating", COUNT_NAMES)
        for role in (*options.required_roles, "timestamp"):
            self.by_name(role, USUAL_NAMES[role], _WEAKER_NAMES[role])
        self.by_name("position", USUAL_NAMES["position"])
        self.lone_time(self.taken)
        others = [n for n in self.free() if self.keys[n] not in _ALL_USUAL_NAMES]
        if (options.pairs or options.events) and len(names) == 2 and "timestamp" not in self.taken:
            self.guessed = dict(zip(self.absent(), self.free(), strict=False))
        elif self.absent() in (["user"], ["item"]) and len(others) == 1:
            self.taken[role := self.absent()[0]] = others[0]
            message = (
                f"The column {names[others[0]]!r} was taken for the {role}, as the only one left. "
                f"Confirm or change that with {role}=."
            )
            self.findings.append(Finding("last column", message, (role,)))
        rating = self.keys[self.taken["rating"]] if "rating" in self.taken else None
        # Beside what may be ratings, a name such as "type" or "action" can mean anything.
        if options.events or (rating is None and len(self.free()) == 1):
            self.by_name("event", USUAL_NAMES["event"], _WEAKER_NAMES["event"])
        elif rating not in USUAL_NAMES["rating"]:
            self.by_name("event", USUAL_NAMES["event"])

    def without_header(self) -> None:
        options, width = self.options, self.schema.width
        if width <= len(ROLES):
            self.guessed = dict(zip(self.absent(), self.free(), strict=False))
        if options.pairs and not options.timed:
            return
        self.lone_time(self.guessed)
        words = [n for n in self.free() if self.kind(n) in (Kind.LABELS, Kind.TEXT)]
        if options.weights and self.lacks("event") and len(words) == 1:
            self.guessed["event"] = words[0]
        # Other numbers are times only in their usual place: last, after all that must come first.
        is_usual = "rating" in self.guessed or (options.remembered and width > 2 + options.pairs)
        if is_usual and self.lacks("timestamp") and width - 1 in set(self.free()) - set(words):
            self.guessed["timestamp"] = width - 1
        if options.timed and width > 2 and self.lacks("timestamp"):
            raise self.refusal("its times cannot be told from ratings. Give timestamp= a position")
        if options.pairs or not self.guessed.keys() & options.required_roles:
            return
        kinds = list(map(self.kind, range(width)))
        if problem := misfit(self.guessed, kinds):
            raise self.refusal(problem)
        spare = [n for n in self.free() if kinds[n] is not Kind.EMPTY]
        is_odd = kinds[0] is Kind.COUNTER or any(kinds[n] is Kind.LABELS for n in spare)
        if options.events and spare and (is_odd or self.lacks("timestamp")):
            n = spare[0]
            raise self.refusal(
                f"column {n} has no clear role. If it counts plays or purchases, pass rating={n} "
                f"with method='implicit'. If it holds times, pass timestamp={n}, and if only an "
                f"order, position={n}"
            )

    def refusal(self, problem: str) -> InputError:
        """The error for columns that do not show their roles, with the options to try."""
        source, width, names, is_text_file = self.schema
        if names is None or are_placeholders(names):
            message = f"{source} has {width} column(s) and no header, and {problem}."
            kinds = list(map(self.kind, range(width)))
            if likely := likely_options(kinds, events=self.options.events or self.options.pairs):
                message += f" It is likely read with {likely}."
        else:
            message = f"{source} has the columns {list_names(names)}, and {problem}."
        if "rating" in self.absent() and "rating=False" not in message:
            message += (
                " If the rating counts plays or purchases, also pass method='implicit'. If each "
                "row is just one click or purchase, pass rating=False."
            )
            if orders := [n for n in self.free() if self.keys[n] in USUAL_NAMES["position"]]:
                message += f" For events in order, pass {self.choices('position', orders)}."
        if {"user", "item"} & set(self.absent()) and width > 2:
            message += ' For a table with a column per item, pass layout="wide".'
        if names and is_text_file and len(self.absent()) == len(ROLES) - 1:
            message += " If that line is not the header, leave it out with skip_rows=."
        options = (*ALL_ROLES, "method", "layout", "skip_rows")
        return InputError(message, *(name for name in options if f"{name}=" in message))


def find_roles(schema: Schema, options: Options, sample: Sample) -> Roles:
    """Give each role its column, or say which option is needed."""
    search = _Search(schema, options, sample)
    chosen = {role: column for role, column in options.columns.items() if role in search.wanted}
    taken = search.taken
    taken |= {r: position_of(r, c, schema) for r, c in _for_a_part(chosen, schema).items()}
    if len(set(taken.values())) < len(taken):
        listed = " and ".join(f"{role}=" for role in taken)
        raise InputError(f"{schema.source}: {listed} must name different columns.", *taken)
    if (remembered := _remembered_positions(schema, options)) is not None:
        free = {role: n for role, n in remembered.items() if n not in taken.values()}
        taken |= {role: n for role, n in free.items() if search.lacks(role)}
    if schema.names is None or are_placeholders(schema.names):
        search.without_header()
    else:
        search.with_header()
    taken |= search.guessed
    # With a column of types, or none left that could hold a rating, the rows are events.
    absent = search.absent()
    are_events = "event" in taken or options.event is False or not search.free()
    if absent and not (absent == ["rating"] and are_events):
        raise search.refusal(
            f"no {' or '.join(absent)} column stands out. Give "
            f"{', '.join(f'{role}=' for role in absent)} a name or a position from 0"
        )
    positions = {role: taken[role] for role in ALL_ROLES if role in taken}
    labels = {role: schema.label(n) for role, n in positions.items()}
    guessed, findings = frozenset(search.guessed), tuple(search.findings)
    return Roles(labels, positions, schema, guessed, remembered is not None, findings)
