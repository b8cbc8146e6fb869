"""Validation ratings on the training grid. They change nothing, so their order does not matter."""

from typing import Any

import numpy as np

from bsvd_dask.blocks.grid import GridLayout, by_block, local_records
from bsvd_dask.blocks.slots import SideLayout
from bsvd_dask.blocks.tiles import standardise
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.kernels.memory import TiledBlock


def _places(side: SideLayout, found: np.ndarray) -> np.ndarray:
    """Like `SideLayout.places`, for the ids `found` there. The unknown get a stripe's row
    of zeros.
    """
    stripes = np.arange(len(found)) % len(side.sizes)
    spare = np.stack([stripes, np.array(side.sizes)[stripes]]).astype(np.uint32)
    return np.ascontiguousarray(np.where(found >= 0, side.places()[:, found], spare))


def _fall_back(
    part: RatingColumns, biases: list[np.ndarray], units: RatingDistribution
) -> RatingColumns:
    """Make each pair with an unknown id score as if the baseline had predicted it.

    Both its ids become the last, unknown one, whose rows of zeros predict a constant, and its
    rating becomes that constant plus the baseline's error.
    """
    pairs = np.stack([bias[codes] for bias, codes in zip(biases, part.arrays, strict=False)])
    unknown = np.isnan(pairs).any(axis=0)
    errors = part.ratings - (units.mean + np.nansum(pairs, axis=0, dtype=float)).clip(*units.bounds)
    ratings = np.where(unknown, np.clip(units.centre, *units.bounds) + errors, part.ratings)
    users, items = (
        np.where(unknown, np.uint32(len(b) - 1), c)
        for b, c in zip(biases, part.arrays, strict=False)
    )
    return RatingColumns(users, items, ratings.astype(np.float32))


def _with_time_terms(part: RatingColumns, found: list[np.ndarray], time_terms: Any) -> Columns:
    return *part.arrays[:3], time_terms(found[0][part.users], found[1][part.items], part.times)


def _held_out_block(
    places: list[np.ndarray], units: RatingDistribution, *pieces: Columns
) -> TiledBlock:
    records = local_records(places, *[piece[:3] for piece in pieces])
    standardise(records, units)
    if len(pieces[0]) > 3:
        time_terms = np.concatenate([piece[3] for piece in pieces]) / np.float32(units.scale)
        records = np.vstack([records, time_terms.view(np.uint32)])
    return TiledBlock(records, np.array([[[0, records.shape[1]]]]))


def tile_validation(
    ratings: Ratings,
    layout: GridLayout,
    runner: Runner,
    baseline: list[np.ndarray] | None,
    time_terms: Handle | None,
) -> tuple[list[Handle], int]:
    """The blocks, and the number of ratings.

    With `baseline`, its biases predict unknown ids. `time_terms` stands for a function of rows of
    users, rows of items and times.
    """
    table, n = ratings.encoded(runner), layout.n_stripes
    found = [
        np.append(s.ids.locate(i.values), -1) for s, i in zip(layout.sides, table.ids, strict=True)
    ]
    if all((rows < 0).all() for rows in found):
        raise ValueError(
            "validation has no user and no item of the training ratings, so it cannot tell one "
            "epoch from another. Check its columns, or cut it from the same ratings with split()."
        )
    parts = table.parts
    if baseline is not None:
        biases = [np.append(bias, np.nan)[rows] for bias, rows in zip(baseline, found, strict=True)]
        parts = runner.map(_fall_back, parts, *runner.send([biases]), layout.distribution)
    if time_terms is not None:
        parts = runner.map(_with_time_terms, parts, *runner.send([found]), time_terms)
    (places,) = runner.send([list(map(_places, layout.sides, found))])
    targets = consume_and_shuffle(
        runner, parts, n * n, by_block, places, n, columns=3 + (time_terms is not None)
    )

    def add(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        return graph.add(
            _held_out_block,
            places,
            layout.distribution,
            *pieces,
            placement=layout.placement(number),
        )

    return consume_targets(runner, targets, add), len(table)
