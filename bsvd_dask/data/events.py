"""Ratings as events (implicit feedback): rows with a count each, whose pairs may repeat."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings, drop_unused_ids
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import NoRatingsError
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.hashing import mix


def with_superseded(ratings: EncodedRatings) -> EncodedRatings:
    """Put back the rows that were dropped as repeats. The partitions must be in this process."""
    parts = [*ratings.parts, *(part for part in ratings.superseded if part.size)]
    sizes = [part.size for part in parts]
    return replace(ratings, parts=parts, sizes=sizes, repeats=0, superseded=())


def _is_event(part: RatingColumns) -> np.ndarray:
    return part.ratings != 0


def _count_events(part: RatingColumns) -> int:
    return int(np.count_nonzero(_is_event(part)))


def consume_dropping_zeros(rows: EncodedRatings, source: str, runner: Runner) -> EncodedRatings:
    """Leave out the cells of a matrix whose count is zero. May empty `rows.parts`."""
    n_events = runner.reduce(_count_events, rows.parts)
    if n_events == len(rows):
        return rows
    if not n_events:
        raise NoRatingsError(
            f"{source} has no events: every count is zero. If each cell is an event, pass "
            "rating=False.",
            "rating",
            "rating=False",
        )
    kept = rows.consume_filtering(runner, runner.map(_is_event, rows.parts), keep=True)
    return drop_unused_ids(replace(kept, skipped=rows.skipped + len(rows) - n_events), runner)


def batch_digest(ids: tuple[Ids, Ids], events: RatingColumns) -> str:
    """Return a 64-bit hash of some events, which does not depend on their order."""
    users, items = (pd.util.hash_array(side.to_numpy(), categorize=False) for side in ids)
    hashes = mix(users[events.users])
    for column in items[events.items], *map(pd.util.hash_array, events.arrays[2:]):
        hashes = mix(hashes + column)
    return f"{int(hashes.sum()):016x}"
