"""What was read from a source, and what looks wrong in it.

The report is made once, when the ratings are read. `describe`, `fit`, `update` and the commands
all show this one. Counts and extremes are exact. The shape of the distribution is judged from a
sample, so that the report costs almost nothing.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow.compute as pc

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import value_range
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.period import count_odd_times, odd_times_message
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import Advice, InputError, InputWarning, warn
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.ids import TEXT, Ids
from bsvd_dask.io.options import MAX_TYPES
from bsvd_dask.io.roles import COUNT_NAMES, Finding, name_key

_SAMPLE_SIZE = 2**16
_ENOUGH_RATINGS = 10  # fewer say nothing about their scale
_GIANT = 10  # an id with a tenth of the rows, and ten times those of the fifth largest
_LIGHT_TAIL = 4  # a tail that ends within this many standard deviations of the mean
# What R, pandas, databases and spreadsheets leave where a number should be, and digits of
# other scripts.
_PLACEHOLDER = r"(?i)^(n/?a|<na>|nan|null|none|\\n|-?inf|\?|-|#n/a|#[a-z/0]+[!?]|\p{Nd}+)$"
# These findings are faults in a training set, but ordinary in one day's batch. An update judges
# its times by the model's period.
_ONLY_IN_TRAINING_SETS = (
    "one rating each",
    "constant",
    "counts",
    "odd times",
    "absent type",
    "giant",
    "positions",
)
_ONLY_IN_RATINGS = ("constant", "counts", "repeats", "sentinel")
_NAMES_OF_COUNTS = COUNT_NAMES | {"quantity", "qty"}
_SKIP_CAUSES = {
    "user": "no user",
    "item": "no item",
    "rating": "no rating",
    "missing": "a rating that was declared missing",
    "missing_ids": "an id that was declared missing",
    "event_weights": "a type of event that has no weight",
}


@dataclass(frozen=True)
class InputReport:
    """The roles, counts and findings of one source."""

    source: str
    format: str
    columns: dict[str, str]  # by role
    ratings: int
    users: int
    items: int
    skipped: int  # rows that could not be used, or that an option left out
    repeats: int  # rows whose pair has a later rating
    findings: tuple[Finding, ...]
    event_types: dict[str, int] = field(default_factory=dict)  # rows by type, used or skipped
    unused_columns: tuple[str, ...] = ()

    def without(self, *kinds: str) -> "InputReport":
        """Return the report without the findings of these kinds."""
        return replace(self, findings=tuple(f for f in self.findings if f.kind not in kinds))

    @property
    def found_positions(self) -> bool:
        """Whether the column that was read as times turned out to hold positions."""
        return any(finding.kind == "positions" for finding in self.findings)

    def with_positions(self) -> "InputReport":
        """Return the report of events whose times have turned out to be positions."""
        message = (
            f"The times in {self.columns['timestamp']!r} start again at 0 or 1 for each user, so "
            "they are taken for positions, which give order and no trend. Name that column with "
            "position= to confirm it. If they are days or weeks, convert them to dates."
        )
        finding = Finding("positions", message, ("position",))
        return replace(self, findings=(*self.without("odd times").findings, finding))

    def for_batch(self) -> "InputReport":
        """Return the report as it applies to new ratings for a model that exists."""
        return self.without(*_ONLY_IN_TRAINING_SETS)

    def for_events(self, events: EncodedRatings, n_left_out: int) -> "InputReport":
        """Return the report for `events`, from which `n_left_out` rows with a count of 0 went."""
        findings = self.without(*_ONLY_IN_RATINGS).findings
        if n_left_out:
            message = (
                f"{n_left_out:,} of {len(events) + n_left_out:,} cells were left out, because "
                "their count is zero."
            )
            findings = (*findings, Finding("zeros", message))
        return replace(
            self,
            ratings=len(events),
            users=events.shape[0],
            items=events.shape[1],
            skipped=self.skipped + n_left_out,
            repeats=0,
            findings=findings,
        )

    @property
    def advice(self) -> list[Advice]:
        """The text of each finding."""
        return [Advice(finding.message, *finding.options) for finding in self.findings]

    def warn(self) -> None:
        """Issue each finding as an `InputWarning`."""
        for advice in self.advice:
            warn(InputWarning(advice))

    def to_dict(self) -> dict[str, object]:
        """Return the report in types that JSON can hold, with the findings as `warnings`."""
        fields = {name: value for name, value in vars(self).items() if name != "findings"}
        return fields | {"unused_columns": list(self.unused_columns), "warnings": self.advice}


def list_causes(skipped: Mapping[str, int]) -> str:
    """Return the counts of `Chunk.skipped` in words."""
    return ", ".join(f"{n:,} with {_SKIP_CAUSES[cause]}" for cause, n in skipped.items())


def list_types(counts: Mapping[str, int]) -> str:
    """Return the first types of event, with their counts, in words."""
    shown = [f"{name[:40]!r} ({n:,})" for name, n in list(counts.items())[:MAX_TYPES]]
    return ", ".join(shown) + (", ..." if len(counts) > MAX_TYPES else "")


def check_types(source: Source, counts: Mapping[str, int]) -> None:
    """Refuse a source that has several types of event, with these `counts`, and no weights."""
    if len(counts) > 1 and not source.reading.event_weights:
        raise InputError(
            f"{source.name} has {len(counts):,} types of event: {list_types(counts)}. Give each "
            "a weight, higher for more interest, negative for dislike and 0 to skip it, by editing "
            f"event_weights={dict.fromkeys(list(counts)[:MAX_TYPES], 1)} or count all rows alike "
            "with event=False.",
            "event_weights",
            "event=False",
        )


class _Sample(NamedTuple):
    lowest: float
    highest: float
    ratings: np.ndarray
    users: np.ndarray
    items: np.ndarray


def _sample(part: RatingColumns, step: int) -> _Sample:
    codes = (part.codes(axis)[::step].copy() for axis in range(2))
    return _Sample(*value_range(part.ratings), part.ratings[::step].astype(np.float64), *codes)


def _merge(*samples: _Sample) -> _Sample:
    return _Sample(
        lowest=min(sample.lowest for sample in samples),
        highest=max(sample.highest for sample in samples),
        ratings=np.concatenate([sample.ratings for sample in samples]),
        users=np.concatenate([sample.users for sample in samples]),
        items=np.concatenate([sample.items for sample in samples]),
    )


def _lies_off_scale(extreme: float, ratings: np.ndarray) -> bool:
    """Whether the lowest or highest rating stands apart from all others, as a sentinel does."""
    others = ratings[ratings != extreme]
    if len(others) < _ENOUGH_RATINGS / 2:
        return False
    low, high = np.quantile(others, [0.001, 0.999], method="nearest")
    if low == high:  # with two values, neither is off the scale
        return False
    core = np.clip(others, low, high)
    levels = np.unique(core)
    if extreme == -1 and low >= 0:
        return len(levels) > 2  # -1, 0, 1 is a scale
    nearest = low if extreme < low else high
    if abs(nearest - core.mean()) > _LIGHT_TAIL * core.std() and len(levels) > 10:
        return False  # a long tail, as play counts have
    is_usual_sentinel = extreme == 0 or set(f"{abs(extreme):g}") == {"9"}
    gap, width = abs(extreme - nearest), high - low
    is_apart = gap > 2 * np.median(np.diff(levels)) and not low <= extreme <= high
    return bool(is_apart and gap > (width / 2 if is_usual_sentinel else width))


def _zeros_pile_up(ratings: np.ndarray) -> bool:
    """Whether there are too many zeros for the bottom of a scale, where ratings thin out."""
    n_zeros = np.count_nonzero(ratings == 0)
    _, counts = np.unique(ratings[ratings != 0], return_counts=True)
    if n_zeros > max(counts.max(initial=0), len(ratings) / 5):
        return True
    is_scale = 2 < len(counts) <= 100
    return bool(is_scale and n_zeros > max(3 * counts[0] + _ENOUGH_RATINGS, len(ratings) / 20))


def _rating_findings(sample: _Sample) -> Iterator[Finding]:
    lowest, highest, ratings, _, _ = sample
    if lowest == highest:
        yield Finding(
            "constant",
            "All ratings are equal, so there is nothing to learn from their values. If the rows "
            'are clicks or purchases, fit them with method="implicit", or read them with '
            "rating=False.",
            ("rating=False",),
        )
        return
    if lowest > 1e8:
        message = "The ratings look like times or ids. Name the right column with rating=."
        yield Finding("times", message, ("rating",))
        return
    if len(ratings) < _ENOUGH_RATINGS:
        return
    off_scale = [extreme for extreme in (lowest, highest) if _lies_off_scale(extreme, ratings)]
    for extreme in off_scale:
        yield Finding(
            "sentinel",
            f"The rating {extreme:g} lies far off the scale of the others. If it means "
            f"'not rated', pass missing={extreme:g}.",
            ("missing",),
        )
    if lowest == 0 and 0 not in off_scale and _zeros_pile_up(ratings):
        yield Finding(
            "sentinel",
            f"{np.mean(ratings == 0):.0%} of the ratings are zero. If zero means 'not rated', "
            "pass missing=0.",
            ("missing",),
        )


def _giants(codes: np.ndarray) -> dict[int, float]:
    """Return the share of the rows for each id that dwarfs the others, given a sample's codes."""
    distinct, counts = np.unique(codes, return_counts=True)
    if len(counts) < _ENOUGH_RATINGS:
        return {}
    is_giant = counts >= max(len(codes) / _GIANT, _GIANT * max(np.partition(counts, -5)[-5], 3))
    return dict(zip(distinct[is_giant].tolist(), counts[is_giant] / len(codes), strict=True))


def _are_lists(cells: list[str], separator: str) -> bool:
    """Whether many cells are long runs of codes, or have parts that recur in any place."""
    lists = [
        [part.strip("[]{}'\" ") for part in c.split(separator)] for c in cells if separator in c
    ]
    codes = [parts for parts in lists if all(re.search(r"\d", part) for part in parts)]
    if 4 * sum(len(parts) > 4 for parts in codes) > len(cells):
        return True
    lists = codes if separator == " " else lists  # spaces also separate the words of a title
    later = {part for parts in lists for part in parts[1:]}
    are_pairs = len(lists) == len(cells) and all(len(parts) == 2 for parts in lists)
    n_recurring = sum(parts[0] in later for parts in lists)
    return not are_pairs and n_recurring > max(len(lists) / 2, len(cells) / 20, 3)


def check_single_items(source: Source, items: Ids) -> None:
    """Refuse item ids that are lists of ids."""
    cells = [str(cell) for cell in items.values[:: len(items) // 1024 + 1].to_pylist()]
    for separator in ",;| ":
        if _are_lists(cells, separator):
            example = max(cells, key=lambda cell: cell.count(separator))
            raise InputError(
                f"{source.name} has a list of several ids in a cell of the item's column, such as "
                f"{example[:40]!r}. Give each id a row of its own, as pandas does with str.split "
                "and explode, or name another column with item=.",
                "item",
            )


def _id_findings(role: str, ids: Ids, n_ratings: int, sample: np.ndarray) -> Iterator[Finding]:
    for code, share in (giants := _giants(sample)).items():
        id_ = str(ids.values[code].as_py())
        yield Finding(
            "giant",
            f"The {role} {id_!r} has {share:.0%} of the rows. If that id stands for any unknown "
            f"{role}, skip its rows with missing_ids={[id_]}.",
            ("missing_ids",),
        )
    if len(ids) == n_ratings >= _ENOUGH_RATINGS:
        message = f"Every {role} has only one row. Check the column with {role}=."
        yield Finding("one rating each", message, (role,))
    if ids.values.type != TEXT or ids.numeric or giants:
        return
    words = ids.values.filter(pc.invert(pc.ascii_is_decimal(ids.values)))
    are_few = 0 < len(words) < min(len(ids) / 2, 10)
    if are_few and pc.all(pc.match_substring_regex(words, _PLACEHOLDER)).as_py():
        yield Finding(
            "placeholder id",
            f"All {role} ids are numbers except {', '.join(map(repr, words.to_pylist()))}. Each "
            f"now counts as one more {role}. Correct it or, if it means 'unknown', pass "
            f"missing_ids={words.to_pylist()}.",
            ("missing_ids",),
        )


def _findings(source: Source, ratings: EncodedRatings, runner: Runner) -> Iterator[Finding]:
    yield from source.roles.findings
    n_rows = len(ratings) + ratings.skipped + ratings.repeats
    # What an option asks for is no surprise.
    if ratings.skip_causes.keys() & {"user", "item", "rating"}:
        causes = list_causes(ratings.skip_causes)
        yield Finding("skipped", f"{ratings.skipped:,} of {n_rows:,} rows were skipped: {causes}.")
    if absent := [n for n, _ in source.reading.event_weights if n not in ratings.type_counts]:
        yield Finding(
            "absent type",
            f"No row has the type {' or '.join(map(repr, absent))}. Check the spelling in "
            f"event_weights=. The types are {list_types(ratings.type_counts)}.",
            ("event_weights",),
        )
    weights = dict(source.reading.event_weights)
    by_key = {name_key(normalize("NFKC", name)): name for name in weights}
    for name, count in ratings.type_counts.items():
        like = by_key.get(name_key(normalize("NFKC", name)))
        if name not in weights and like and any(map(str.isalpha, like)):  # -1 is not 1
            message = (
                f"{count:,} row(s) of the type {name!r} were skipped, but {like!r} has a weight. "
                "If they are the same, give both one with event_weights=."
            )
            yield Finding("type spelling", message, ("event_weights",))
    if ratings.repeats:
        yield Finding(
            "repeats",
            f"{ratings.repeats:,} of {n_rows:,} rows repeat a pair of user and item. Only the "
            "latest rating of each pair is used.",
        )
    step = len(ratings) // _SAMPLE_SIZE + 1
    sample = runner.reduce(_sample, ratings.parts, step, merge=_merge)
    yield from _id_findings("user", ratings.ids[0], len(ratings), sample.users)
    yield from _id_findings("item", ratings.ids[1], len(ratings), sample.items)
    if name_key(column := source.roles.labels.get("rating", "")) in _NAMES_OF_COUNTS:
        yield Finding(
            "counts",
            f"The column {column!r} is read as ratings. If it counts plays or purchases, "
            'method="implicit" gives better lists.',
            ("method",),
        )
    if not source.reading.positions and (n_odd := count_odd_times(ratings, runner)):
        yield Finding("odd times", odd_times_message(n_odd, len(ratings)))
    yield from _rating_findings(sample)


@dataclass
class PendingReport:
    """Holds a source's report from the first time that it is read. Its split parts share it."""

    value: InputReport | None = None


def make_report(source: Source, ratings: EncodedRatings, runner: Runner) -> InputReport:
    """Report on the `ratings` that were just read from `source`."""
    return InputReport(
        source=source.name,
        format=source.kind,
        columns=dict(source.roles.labels),
        ratings=len(ratings),
        users=ratings.shape[0],
        items=ratings.shape[1],
        skipped=ratings.skipped,
        repeats=ratings.repeats,
        findings=tuple(_findings(source, ratings, runner)),
        unused_columns=source.roles.unused,
        event_types=dict(ratings.type_counts),
    )
