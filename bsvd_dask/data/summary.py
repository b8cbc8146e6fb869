"""A description of a set of ratings, with what looks wrong in it."""

from typing import Any

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import measure_distribution, ratings_at
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.chunk import Source

_QUARTILES = ("min", "25%", "median", "75%", "max")
_MOST_LEVELS = 64


def _merge_levels(*levels: dict[float, int] | None) -> dict[float, int] | None:
    total: dict[float, int] = {}
    for counts in levels:
        if counts is None:
            return None
        for value, count in counts.items():
            total[value] = total.get(value, 0) + count
    return dict(sorted(total.items())) if len(total) <= _MOST_LEVELS else None


def _levels(part: RatingColumns) -> dict[float, int] | None:
    """How often each value occurs, unless there are many values."""
    values, counts = np.unique(part.ratings, return_counts=True)
    if len(values) > _MOST_LEVELS:
        return None
    return {float(str(value)): int(count) for value, count in zip(values, counts, strict=True)}


def _zeros(part: RatingColumns) -> int:
    return int(np.count_nonzero(part.ratings == 0))


def _doubts(summary: dict[str, Any], zeros: int, bounds: tuple[float, float]) -> list[str]:
    n, rating, levels = summary["ratings"], summary["rating"], summary["rating_counts"]
    commonest = zeros >= max(levels.values()) if levels else zeros > n / 4
    doubts = {
        "Zero is the commonest rating. If it means 'not rated', pass missing=0.": commonest,
        "All ratings are equal, so there is nothing to learn. Clicks and purchases need a model "
        "for implicit feedback.": rating["min"] == rating["max"],
        f"A few ratings lie far outside {bounds[0]:g} to {bounds[1]:g}, and training pulls them "
        "in. If one value means 'not rated', pass it as missing=.": (
            np.float32(rating["min"]) < bounds[0] or np.float32(rating["max"]) > bounds[1]
        ),
        "The ratings look like times or ids. Name the right column with rating=.": (
            rating["min"] > 1e8
        ),
        "Every user has one rating. Check the column with user=.": summary["users"] == n > 1,
        "Every item has one rating. Check the column with item=.": summary["items"] == n > 1,
        "Over a tenth of the rows repeat a pair. Only the latest stands; to count events, sum "
        "them first.": summary["repeats"] > (n + summary["repeats"]) / 10,
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def summarise(origin: Source, table: EncodedRatings, runner: Runner) -> dict[str, Any]:
    """The result of `Ratings.describe`."""
    n, (users, items) = len(table), table.shape
    quartiles = ratings_at(table, runner, [(n - 1) * q // 4 for q in range(5)])
    distribution = measure_distribution(table, runner)
    mean, deviation = distribution.plain
    shortest = [float(str(np.float32(value))) for value in quartiles]
    summary = {
        "source": origin.name,
        "format": origin.kind,
        "columns": origin.roles,
        "ratings": n,
        "users": users,
        "items": items,
        "density": n / (users * items),
        "skipped": table.skipped,
        "repeats": table.repeats,
        "has_times": table.timed,
        "rating": {"mean": mean, "std": deviation, **dict(zip(_QUARTILES, shortest, strict=True))},
        "rating_counts": runner.reduce(_levels, table.parts, merge=_merge_levels),
    }
    for axis, name in enumerate(("ratings_per_user", "ratings_per_item")):
        counts = np.quantile(table.counts(runner, axis), np.linspace(0, 1, 5), method="lower")
        summary[name] = dict(zip(_QUARTILES, counts.tolist(), strict=True))
    zeros, bounds = runner.reduce(_zeros, table.parts), distribution.bounds
    return summary | {"warnings": _doubts(summary, zeros, bounds)}
