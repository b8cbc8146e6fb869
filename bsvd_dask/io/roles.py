"""Finding the column for each role: the user, the item, the rating and the time.

In order of precedence, a role's column is the one that an option names, the one that the model
remembers, the one with a usual name, or the one in the usual position.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

from bsvd_dask.errors import InputError
from bsvd_dask.io.options import ALL_ROLES, ROLES, ColumnChoice, Options, Reading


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
    "user": {"username", "u"},
    "item": {"title", "itemname", "productname", "movietitle", "booktitle", "i"},
    "rating": {"value", "r"} | COUNT_NAMES,
    "timestamp": {"reviewtime"},
    "event": {"type", "action", "behavior", "behaviour", "interaction", "activity"},
    "position": set(),
}
_ALL_USUAL_NAMES = set().union(*(USUAL_NAMES[role] for role in ROLES))
# What pandas, Polars, Spark and R call columns that have no name, and a saved row index.
_PLACEHOLDER = re.compile(r"(?:_c|column_?|[VXf])?(\d+)")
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

    def to_reading(self, options: Options) -> Reading:
        """What a model should remember of a source that was read so, under `options`."""
        _, width, names, is_text_file = self.schema
        columns: dict[str, ColumnChoice] = {
            role: position if names is None else names[position]
            for role, position in self.positions.items()
            if role not in self.guessed and (names is not None or is_text_file)
        }
        for role, needed in (("event", options.weights), ("position", options.position)):
            if needed not in (None, ()) and role not in self.positions and not options.pairs:
                raise _no_column(role, self.schema)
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


def _no_column(role: str, schema: Schema) -> InputError:
    cure = ", or count all rows alike with event=False" if role == "event" else ""
    return InputError(
        f"{schema.source or 'The source'} has no column of each row's {role}"
        f"{' type, which the weights need' * bool(cure)}. Name it with {role}={cure}.",
        role,
        "event=False",
    )


MATRIX_ROLES = Roles({"user": "row index", "item": "column index", "rating": "stored value"})


def name_key(name: object) -> str:
    """A column's name without its case, its punctuation or a RecBole type such as ":token"."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)$", "", str(name).strip().lower()))


def is_index_name(name: str) -> bool:
    """Whether a column of this name is a row index that pandas or R saved with the table."""
    return _INDEX_NAME.fullmatch(name) is not None


def is_spare_name(name: str) -> bool:
    """Whether this is an empty column with which `bsvd split` keeps the others in their places."""
    return re.fullmatch(r"unused_\d+", name) is not None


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


def _by_usual_name(role: str, schema: Schema, free: Sequence[int]) -> int | None:
    names = schema.names or ()
    for candidates in (USUAL_NAMES[role], _WEAKER_NAMES[role]):
        found = [n for n in free if name_key(names[n]) in candidates]
        if len(found) > 1:
            raise InputError(
                f"{schema.source} has more than one column that could be the {role}: "
                f"{list_names([names[n] for n in found])}. Choose one with {role}=.",
                role,
            )
        if found:
            return found[0]
    return None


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
    names = [name for name in schema.names or () if not is_spare_name(name)]
    own = {"rating" if name == EVENT_COUNT else name: name for name in names}
    if not {"user", "item"} <= own.keys() <= set(ALL_ROLES):
        return chosen
    absent = [
        r for r, name in chosen.items() if isinstance(name, str) and not _matches(name, names)
    ]
    if len(absent) < 2 and EVENT_COUNT not in names:
        return chosen
    return chosen | {role: own[role] for role in absent if role in own}


def _missing_roles(absent: Sequence[str], schema: Schema) -> InputError:
    source, width, names, is_text_file = schema
    shown = f"the columns {list_names(names)}" if names else f"{width} column(s) and no header"
    message = (
        f"{source} has {shown}, and no {' or '.join(absent)} column stands out. "
        f"Give {', '.join(f'{role}=' for role in absent)} a name or a position from 0."
    )
    options = list(absent)
    if list(absent) == ["rating"]:
        message += (
            " If it counts plays or purchases, also pass method='implicit'. If each row is just "
            "one click or purchase, pass rating=False."
        )
        options += ["method", "rating=False"]
    elif width > 2:
        message += ' For a table with a column per item, pass layout="wide".'
        options.append("layout")
    if names and is_text_file and len(absent) == len(ROLES) - 1:
        message += " If that line is not the header, leave it out with skip_rows=."
        options.append("skip_rows")
    return InputError(message, *options)


def _by_position(
    wanted: Sequence[str], taken: Mapping[str, int], free: Sequence[int], options: Options
) -> dict[str, int]:
    """Hand out the free columns of a table of up to four, in the order of `ROLES`."""
    if len(taken) + len(free) > len(ROLES):
        return {}
    # A third column beside pairs is most likely a rating, even though it is not read.
    order = [role for role in ROLES if role not in taken and (role in wanted or options.pairs)]
    guessed = {role: n for role, n in zip(order, free, strict=False) if role in wanted}
    if not options.timed and options.pairs:
        guessed.pop("timestamp", None)
    return guessed


def find_roles(schema: Schema, options: Options) -> Roles:
    """Give each role its column, or say which option is needed."""
    names = schema.names
    wanted = [
        *options.required_roles,
        *["timestamp"] * (options.reads_times and not options.positions),
    ]
    if not options.pairs:
        wanted += ["position"] * options.positions + ["event"] * (not options.leaves_out("event"))
        wanted += ["rating"] * (options.events and not options.leaves_out("rating"))
    chosen = {role: column for role, column in options.columns.items() if role in wanted}
    chosen = _for_a_part(chosen, schema)
    taken = {role: position_of(role, column, schema) for role, column in chosen.items()}
    if len(set(taken.values())) < len(taken):
        listed = " and ".join(f"{role}=" for role in taken)
        raise InputError(f"{schema.source}: {listed} must name different columns.", *taken)

    if (remembered := _remembered_positions(schema, options)) is not None:
        for role, position in remembered.items():
            if role in wanted and position not in taken.values():
                taken.setdefault(role, position)
        if options.leaves_out("timestamp"):
            wanted = [role for role in wanted if role != "timestamp"]

    def free_columns() -> list[int]:
        free = [n for n in range(schema.width) if n not in taken.values()]
        return [n for n in free if names is None or not is_index_name(names[n])]

    guessed: dict[str, int] = {}
    findings = []
    if names is None or are_placeholders(names):
        by_position = [role for role in wanted if role != "rating" or not options.events]
        guessed = _by_position(by_position, taken, free_columns(), options)
        if options.timed and "timestamp" in wanted and schema.width > 2:
            _require_time(schema, taken | guessed)
    else:
        if are_recommendations(names) and "rating" in wanted and "rating" not in chosen:
            raise InputError(
                f"{schema.source} holds recommendations, not ratings. Move it away from the "
                "ratings or, to learn from its scores, pass rating='score'.",
                "rating",
            )
        for role in wanted:
            if role == "rating" and options.events and role not in taken:
                counts = [n for n in free_columns() if name_key(names[n]) in COUNT_NAMES]
                taken |= dict(zip([role], counts, strict=False))
            elif role not in ("event", "rating" if options.events else "") and (
                role not in taken
                and (n := _by_usual_name(role, schema, free_columns())) is not None
            ):
                taken[role] = n
        absent = [role for role in options.required_roles if role not in taken]
        others = [n for n in free_columns() if name_key(names[n]) not in _ALL_USUAL_NAMES]
        if (options.pairs or options.events) and schema.width == 2 and "timestamp" not in taken:
            guessed = dict(zip(absent, free_columns(), strict=False))
        elif absent in (["user"], ["item"]) and len(others) == 1:
            role = absent[0]
            taken[role] = others[0]
            message = (
                f"The column {names[others[0]]!r} was taken for the {role}, as the only one left. "
                f"Confirm or change that with {role}=."
            )
            findings.append(Finding("last column", message, (role,)))
        if "event" in wanted and "event" not in taken:
            rating = name_key(names[taken["rating"]]) if "rating" in taken else None
            free = [n for n in free_columns() if n not in guessed.values()]
            if rating is not None and not options.events:  # "type" may then mean anything
                free = [n for n in free if name_key(names[n]) in USUAL_NAMES["event"]]
            is_rated = rating in USUAL_NAMES["rating"] and not options.events
            if not is_rated and (n := _by_usual_name("event", schema, free)) is not None:
                taken["event"] = n

    taken |= guessed
    if options.weights and "event" not in taken:
        raise _no_column("event", schema)
    absent = [role for role in options.required_roles if role not in taken]
    # With no column left that could hold a rating, the rows are events.
    if absent and not (absent == ["rating"] and ("event" in taken or not free_columns())):
        raise _missing_roles(absent, schema)
    positions = {role: taken[role] for role in ALL_ROLES if role in taken}
    labels = {role: names[n] if names else f"column {n}" for role, n in positions.items()}
    return Roles(
        labels, positions, schema, frozenset(guessed), remembered is not None, tuple(findings)
    )


def _require_time(schema: Schema, taken: Mapping[str, int]) -> None:
    if "timestamp" not in taken:
        raise InputError(
            f"{schema.source} has no header, so its times cannot be told from ratings. Name the "
            "columns user, item and timestamp, or give timestamp= a position.",
            "timestamp",
        )
