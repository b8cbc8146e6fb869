"""Which column holds the user, the item, the rating and the time."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from bsvd_dask.errors import InputError
from bsvd_dask.io.options import Options

Roles: TypeAlias = dict[str, int]  # a position for each role that is present
ROLES = ("user", "item", "rating", "timestamp")


def _ids(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("", "s", "id", "ids", "idx", "no")}


_NAMES = {
    "user": _ids("user customer cust reviewer member client rater visitor person account")
    | {"uid"},
    "item": _ids("item movie product book business film anime game song track article recipe joke")
    | {"iid", "isbn", "asin", "parentasin", "sku", "gmapid", "beerid"},
    "rating": {
        *("rating", "ratings", "overall", "stars", "star", "score", "starrating", "rate"),
        *("bookrating", "movierating", "userrating", "reviewscore", "reviewrating"),
    },
    "timestamp": {
        *("timestamp", "time", "date", "datetime", "ts", "unixtime", "unixreviewtime"),
        *("ratedat", "createdat", "ratingdate", "reviewdate", "ratingtimestamp"),
    },
}
# Names that count only when no usual name is present.
_FALLBACKS = {
    "user": {"username", "u"},
    "item": {"title", "itemname", "productname", "movietitle", "booktitle", "i"},
    "rating": {"value", "r", "plays", "playcount", "count"},
    "timestamp": {"reviewtime"},
}


def _key(name: Any) -> str:
    """A name without its case, its punctuation or a RecBole type."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)$", "", str(name).strip().lower()))


def _given(options: Options) -> dict[str, Any]:
    return {role: value for role in ROLES if (value := getattr(options, role)) is not None}


def count_known_names(cells: Sequence[str], options: Options) -> int:
    """How many of `cells` name a role, by option or by custom."""
    usual = {_key(name) for name in _given(options).values() if isinstance(name, str)}
    usual = usual.union(*_NAMES.values())
    return sum(_key(cell) in usual for cell in cells)


def _position(role: str, wanted: Any, names: Sequence[Any] | None, width: int, where: str) -> int:
    if isinstance(wanted, Integral) and not isinstance(wanted, bool):
        if 0 <= int(wanted) < width:
            return int(wanted)
        raise InputError(
            f"{where} has {width} columns, counted from 0, so {role}={wanted} is none.", role
        )
    if names is None:
        raise InputError(
            f"{where} has no header, so give {role}= as a position, not {wanted!r}.", role
        )
    for same in (str, _key):
        found = [n for n, name in enumerate(names) if same(name) == same(wanted)]
        if len(found) == 1:
            return found[0]
    raise InputError(
        f"{where} has {'several columns' if found else 'no column'} for {role}={wanted!r}. "
        f"Its columns are {_listed(names)}.",
        role,
    )


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def _by_name(role: str, names: Sequence[Any], taken: Roles, where: str) -> int | None:
    free = [n for n in range(len(names)) if n not in taken.values()]
    for usual in (_NAMES[role], _FALLBACKS[role]):
        found = [n for n in free if _key(names[n]) in usual]
        if len(found) > 1:
            raise InputError(
                f"{where} has more than one column that could be the {role}: "
                f"{_listed([names[n] for n in found])}. Choose one with {role}=.",
                role,
            )
        if found:
            return found[0]
    return None


def find_roles(names: Sequence[Any] | None, width: int, options: Options, where: str) -> Roles:
    """Give each role its column among `width`, whose `names` are None if there is no header."""
    wanted = ROLES[:2] if options.pairs else ROLES[: 3 if options.timestamp is False else 4]
    timed = (options.timed or options.beside_y) and options.timestamp is not False
    given = {r: value for r, value in _given(options).items() if r in wanted + ROLES[3:] * timed}
    roles = {role: _position(role, value, names, width, where) for role, value in given.items()}
    if len(set(roles.values())) < len(roles):
        raise InputError(
            f"{where}: {' and '.join(f'{r}=' for r in roles)} must name different columns.", *roles
        )

    if names is None:
        if width <= len(ROLES):
            free = [n for n in range(width) if n not in roles.values()]
            roles |= zip([role for role in wanted if role not in roles], free, strict=False)
        if options.timed and timed and "timestamp" not in roles and width > 2:
            if width != len(ROLES) or 3 in roles.values():
                raise InputError(
                    f"{where} has no header, so its times cannot be told from ratings. Name the "
                    "columns user, item and timestamp, or give timestamp= a position.",
                    "timestamp",
                )
            roles["timestamp"] = 3
    else:
        for role in wanted + ROLES[3:] * timed:
            if role not in roles and (found := _by_name(role, names, roles, where)) is not None:
                roles[role] = found
        if options.pairs and width == 2 and "timestamp" not in roles:
            free = [n for n in range(2) if n not in roles.values()]
            roles |= zip([role for role in wanted if role not in roles], free, strict=True)

    if absent := [role for role in wanted[:3] if role not in roles]:
        shown = f"the columns {_listed(names)}" if names else f"{width} column(s) and no header"
        grid = ' For a table with a column per item, pass layout="wide".' * (width > len(ROLES))
        raise InputError(
            f"{where} has {shown}, and no {' or '.join(absent)} column stands out. "
            f"Give {', '.join(f'{role}=' for role in absent)} a name or a position from 0.{grid}",
            *absent,
            *(["layout"] if grid else []),
        )
    return {role: roles[role] for role in ROLES if role in roles}


def describe_roles(roles: Roles, names: Sequence[Any] | None) -> dict[str, str]:
    """What was taken for each role, in words."""
    return {role: str(names[n]) if names else f"column {n}" for role, n in roles.items()}


def find_title_columns(names: Sequence[Any], width: int, where: str) -> tuple[int, int]:
    """The columns of an item's id and of its title: by their names, or else the first two."""
    if width < 2:
        raise ValueError(f"{where} has one column. It needs an item's id and its title.")
    keys = [_key(name) for name in names]
    ids = [n for n, key in enumerate(keys) if key in _NAMES["item"] | {"id"}]
    first = min(ids, key=lambda n: (not keys[n].endswith("id"), keys[n] == "id"), default=0)
    others = [n for n in range(width) if n != first]
    named = [n for end in ("title", "name") for n in others if keys[n].endswith(end)]
    exact = [n for n in named if keys[n] in ("title", "name")]
    # Without a header, `names` are the first row, and a number there is rather a year.
    return first, (exact + named + [n for n in others if not keys[n].isdecimal()] + others)[0]
