"""The kind of values that a column holds, judged by its first cells, and the roles that suit it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from itertools import pairwise

from bsvd_dask.io.cells import NULL_WORDS, is_number

SAMPLE_ROWS = 200
_ENOUGH_ROWS = 10  # fewer rows show no pattern
_MONTH = r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?i)([a-z]+,? )?((19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d[-.]\d\d[-.]\d\d|\d\d?[- ]{_MONTH}[-, ]+\d\d+|{_MONTH} \d\d?,? (\S+ )*\d{{4}})($|[T, ])"
)
_DATE_AS_DIGITS = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{6})?(\.0)?$")


class Kind(Enum):
    """What most cells of a column are. The values are for messages."""

    EMPTY = "nothing"
    DATES = "dates"
    TIMES = "times"  # numbers: Unix times since 1992 in any unit, or 20240131
    LABELS = "a few words"
    TEXT = "text"
    COUNTER = "row numbers"
    SCALE = "ratings"  # small numbers that repeat in no order
    DECIMAL_SCALE = "small fractions"
    FRACTIONS = "fractions"
    SMALL = "small numbers"
    LARGE = "large numbers"


def kind_of(values: Iterable[object]) -> Kind:
    """The kind of the column that starts with these values."""
    cells = [cell for value in values if (cell := str(value).strip()).lower() not in NULL_WORDS]
    if not cells:
        return Kind.EMPTY
    half, enough = len(cells) / 2, len(cells) >= _ENOUGH_ROWS
    numbers = [float(cell.replace(",", ".")) for cell in cells if is_number(cell)]
    if len(numbers) <= half:
        if sum(_DATE.match(cell) is not None for cell in cells) > half:
            return Kind.DATES
        are_words = all(not any(map(str.isdigit, cell)) for cell in set(cells))
        return Kind.LABELS if are_words and len(set(cells)) <= min(half, 10) else Kind.TEXT
    distinct, largest = set(numbers), max(map(abs, numbers))
    n_unix = sum(7e8 <= x / unit < 2.2e9 for x in numbers for unit in (1, 1e3, 1e6, 1e9))
    if max(n_unix, sum(_DATE_AS_DIGITS.match(cell) is not None for cell in cells)) > 1.8 * half:
        return Kind.TIMES
    steps = [after - before for before, after in pairwise(numbers)]
    if enough and set(steps) == {1}:
        return Kind.COUNTER
    is_small = largest <= 10 or (largest <= 100 and all(x % 5 == 0 for x in distinct))
    if enough and any(x % 1 for x in distinct):
        return Kind.DECIMAL_SCALE if is_small else Kind.FRACTIONS
    # The first rows of a file that is sorted by an id also hold few values, but each in one run.
    is_mixed = sum(step != 0 for step in steps) >= len(distinct)
    if enough and is_small and is_mixed and len(numbers) == len(cells):
        return Kind.SCALE
    return Kind.LARGE if largest > 100 else Kind.SMALL


def misfit(guessed: Mapping[str, int], kinds: Sequence[Kind]) -> str | None:
    """Why a column that was `guessed` by its position cannot have that role, if there is one."""
    kind = {role: kinds[n] for role, n in guessed.items()}
    is_rated = kind.get("rating") in (Kind.SCALE, Kind.SMALL)
    no_ids = {Kind.DECIMAL_SCALE, Kind.FRACTIONS} | (set() if is_rated else {Kind.DATES})
    unfit = {"user": no_ids, "item": no_ids, "rating": {Kind.DATES, Kind.TIMES, Kind.LABELS}}
    if Kind.SCALE in kind.values() or kind.get("user") in (Kind.COUNTER, Kind.TIMES):
        unfit["rating"] |= {Kind.TEXT, Kind.LARGE}
    if kind.get("timestamp") in (Kind.SCALE, Kind.DECIMAL_SCALE):
        unfit["rating"] |= {Kind.TEXT, Kind.LARGE, Kind.SMALL}
    for role, n in guessed.items():
        if kind[role] in unfit.get(role, ()):
            return f"column {n} holds {kind[role].value}, so it is hardly the {role}"
    return None


def likely_options(kinds: Sequence[Kind], *, events: bool) -> str:
    """The options that suit columns of these kinds best, to paste. Empty if none do."""
    free = [n for n, kind in enumerate(kinds) if n or kind is not Kind.COUNTER]

    def take(*suitable: Kind) -> int | bool:
        found = [n for kind in suitable for n in reversed(free) if kinds[n] is kind]
        return free.pop(free.index(found[0])) if found and len(free) > 2 else False

    time = take(Kind.DATES, Kind.TIMES)
    rating = False if events else take(Kind.SCALE, Kind.DECIMAL_SCALE)
    event = False if rating is not False else take(Kind.LABELS)
    if len(ids := [n for n in free if kinds[n] not in (Kind.FRACTIONS, Kind.EMPTY)]) < 2:
        return ""
    listed = f"user={ids[0]}, item={ids[1]}, rating={rating}, timestamp={time}"
    return listed if event is False else f"{listed}, event={event}"
