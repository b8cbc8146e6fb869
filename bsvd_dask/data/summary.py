"""`Ratings.describe`: the input report, with exact statistics of the ratings and of activity."""

from collections import Counter
from dataclasses import replace

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import measure_distribution, ratings_at
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.input_report import InputReport
from bsvd_dask.data.repeats import consume_dropping_repeats
from bsvd_dask.engine.runner import Runner

_QUARTILES = ("min", "25%", "median", "75%", "max")
_MAX_LEVELS = 64  # with more distinct ratings than this, they are not counted one by one


def _shortest(rating: float) -> float:
    """The shortest decimal that a float32 stands for: 4.1, not 4.099999904632568."""
    return float(str(np.float32(rating)))


def _count_levels(part: RatingColumns) -> Counter[float] | None:
    """How often each rating occurs, or None if there are too many distinct ones."""
    values, counts = np.unique(part.ratings, return_counts=True)
    if len(values) > _MAX_LEVELS:
        return None
    return Counter(dict(zip(map(_shortest, values), counts.tolist(), strict=True)))


def _merge_levels(*levels: Counter[float] | None) -> Counter[float] | None:
    total: Counter[float] = Counter()
    for counts in levels:
        if counts is None:
            return None
        total += counts
    return total if len(total) <= _MAX_LEVELS else None


def summarise(
    report: InputReport, ratings: EncodedRatings, runner: Runner, *, events: bool
) -> dict[str, object]:
    """Describe `ratings`, which are all or a split part of those that `report` is about."""
    n, (n_users, n_items) = len(ratings), ratings.shape
    quartiles = map(_shortest, ratings_at(ratings, runner, [(n - 1) * q // 4 for q in range(5)]))
    mean, deviation = measure_distribution(ratings, runner).plain
    levels = runner.reduce(_count_levels, ratings.parts, merge=_merge_levels)
    n_pairs = n
    if events:  # whose pairs may repeat
        n_pairs = len(consume_dropping_repeats(replace(ratings, parts=list(ratings.parts)), runner))
    summary = {
        "source": report.source,
        "format": report.format,
        "columns": report.columns,
        "unused_columns": list(report.unused_columns),
        "ratings": n,
        "users": n_users,
        "items": n_items,
        "density": n_pairs / (n_users * n_items),
        "skipped": ratings.skipped,
        "repeats": ratings.repeats,
        "event_types": report.event_types or None,
        "has_times": ratings.timed,
        "rating": {"mean": mean, "std": deviation, **dict(zip(_QUARTILES, quartiles, strict=True))},
        "rating_counts": levels and dict(sorted(levels.items())),
    }
    for axis, name in enumerate(("ratings_per_user", "ratings_per_item")):
        counts = np.quantile(ratings.counts(runner, axis), np.linspace(0, 1, 5), method="lower")
        summary[name] = dict(zip(_QUARTILES, counts.tolist(), strict=True))
    return summary | {"warnings": report.advice}
