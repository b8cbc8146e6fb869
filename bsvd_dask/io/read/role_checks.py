"""Checking roles that were guessed by position against a sample of the data.

A table without a header is taken as user, item, rating, time. With its columns in another order
it would still train, on nonsense. Roles that were named, by a header or an option, are trusted.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import NULL_WORDS, is_number
from bsvd_dask.io.options import ROLES, Options
from bsvd_dask.io.roles import Roles, Schema

SAMPLE_ROWS = 200
_ENOUGH_ROWS = 10  # fewer rows show no pattern
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d\d|(19|20)\d\d[01]\d[0-3]\d$")


class _Profile(NamedTuple):
    """What the sample of one column looks like."""

    n_distinct: int
    is_text: bool  # most cells are no numbers
    is_whole: bool  # all numbers are integers
    largest: float  # in absolute value
    is_time: bool  # dates, or Unix times in any unit from 1980 on
    is_scale: bool  # small numbers that repeat in no order, as ratings do
    counts_from: float | None  # the first value, if each row has one more than the row before


def _is_unix_time(number: float) -> bool:
    return any(3e8 <= number / unit < 2.2e9 for unit in (1, 1e3, 1e6, 1e9))


def _profile(column: Sequence[str]) -> _Profile:
    cells = [cell for cell in column if cell.lower() not in NULL_WORDS]
    numbers = [float(cell.replace(",", ".")) for cell in cells if is_number(cell)]
    distinct, is_text = set(numbers), 2 * len(numbers) <= len(cells)
    largest = max(map(abs, distinct), default=0)
    is_whole = all(number % 1 == 0 for number in distinct)
    is_time = all(map(_DATE.match, cells)) or (not is_text and all(map(_is_unix_time, distinct)))

    steps = [after - before for before, after in pairwise(numbers)]
    enough = len(numbers) >= _ENOUGH_ROWS and not is_text
    is_small = largest <= 10 or (largest <= 100 and all(number % 5 == 0 for number in distinct))
    # The first rows of a file that is sorted by an id also hold few values, but each in one run.
    is_unsorted = sum(step != 0 for step in steps) >= len(distinct)
    return _Profile(
        n_distinct=len(set(cells)),
        is_text=is_text and bool(cells),
        is_whole=is_whole,
        largest=largest,
        is_time=is_time and bool(cells),
        is_scale=enough and is_small and (is_unsorted or not is_whole),
        counts_from=numbers[0] if enough and set(steps) == {1} else None,
    )


def _find_problem(roles: Roles, columns: Sequence[_Profile], n_rows: int) -> str | None:
    """Why the guessed roles cannot be right, or None if they may be."""
    at = roles.positions
    user, rating = columns[at["user"]], columns[at["rating"]]
    time = columns[at["timestamp"]] if "timestamp" in roles.guessed else None
    others = [n for n in range(len(columns)) if n not in {at[r] for r in at.keys() - roles.guessed}]
    scales = [n for n in others if columns[n].is_scale and n != at["rating"]]

    if "user" in roles.guessed and user.counts_from is not None:
        # A day's batch may also have each user once, but then its other columns look right.
        has_large_ids = rating.is_text or (rating.is_whole and rating.largest > 100)
        shifted = time and not time.is_time and (time.is_scale or has_large_ids)
        if shifted or (time is None and has_large_ids and user.counts_from in (0, 1)):
            return f"column {at['user']} counts the rows, so it is hardly the user"
    if rating.is_time and (scales or rating.n_distinct > min(n_rows / 2, 20)):
        return f"column {at['rating']} holds times, not ratings"
    for n in scales:
        is_large = rating.largest > 100 or n == at.get("timestamp")
        has_many = rating.n_distinct > 1.5 * columns[n].n_distinct
        are_ids = rating.is_whole and not rating.is_scale
        if rating.is_text or (are_ids and (not columns[n].is_whole or (has_many and is_large))):
            return f"column {at['rating']} looks like ids, and column {n} like the ratings"
    return None


def _likely_roles(columns: Sequence[_Profile]) -> dict[str, int]:
    """The positions that suit the data best. A role that no column suits is left out."""
    free = list(range(len(columns)))
    if columns[0].counts_from is not None:
        free.remove(0)
    likely = {}
    if scales := [n for n in free if columns[n].is_scale]:
        likely["rating"] = scales[-1]
        free.remove(scales[-1])
    if len(free) > 2 and (times := [n for n in free if columns[n].is_time]):
        likely["timestamp"] = times[-1]
        free.remove(times[-1])
    return likely | dict(zip(ROLES, free[:2], strict=False))


def check_guessed_roles(roles: Roles, sample: Sequence[Sequence[str]]) -> None:
    """Refuse guessed roles that the data contradicts, and name the options that would read it.

    `sample` holds the first cells of each column, as text.
    """
    if "rating" not in roles.guessed or not sample or not sample[0]:
        return
    columns = [_profile(column) for column in sample]
    if problem := _find_problem(roles, columns, len(sample[0])):
        raise _refusal(roles.schema, columns, problem)


def check_for_row_numbers(
    schema: Schema, options: Options, sample: Sequence[Sequence[str]]
) -> None:
    """Name the likely roles of five columns with no header, if the first counts the rows."""
    if schema.names is None and schema.width == len(ROLES) + 1 and not options.columns:
        columns = [_profile(column) for column in sample]
        if columns[0].counts_from is not None and options.remembered is None:
            raise _refusal(schema, columns, "column 0 counts the rows")


def _refusal(schema: Schema, columns: Sequence[_Profile], problem: str) -> InputError:
    likely = _likely_roles(columns)
    if "rating" in likely:
        # Without timestamp=False, a column that is left over would be taken for the time.
        no_time = {"timestamp": False} if len(columns) > 3 else {}
        options = no_time | likely
        listed = ", ".join(f"{role}={options[role]}" for role in ROLES if role in options)
        cure = f"It is likely read with {listed}."
    else:
        cure = "Give user=, item= and rating= their positions from 0, or rating=False for events."
    message = f"{schema.source} has no header, and {problem}. {cure}"
    return InputError(message, *ROLES, "rating=False")
