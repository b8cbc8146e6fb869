"""Validation ratings, shuffled into blocks that line up with the training grid's stripes.

The model can then be scored after each epoch on the workers that hold its factors (scoring.py).
Scoring changes nothing, so these blocks are not sorted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.grid import GridLayout, Locations, block_numbers, local_records
from bsvd_dask.blocks.slots import SideLayout, locations, slot_bits
from bsvd_dask.blocks.tiles import standardise
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.kernels.memory import TiledBlock


class ValidationBlocks(NamedTuple):
    """The validation ratings on the training grid."""

    blocks: list[Handle]  # a `TiledBlock` each
    n_ratings: int


class UnknownIds(NamedTuple):
    """How the baseline predicts pairs with an unknown id."""

    biases: list[np.ndarray]  # of the users and of the items, in id order
    only_users: bool  # see `Factors.unknown_items_are_rare`
    centred: bool  # see `Factors.centred`


def _locations(side: SideLayout, training_codes: np.ndarray, bits: int) -> np.ndarray:
    """Return `slots.locations` for the validation set's ids.

    Every stripe ends with one padding row of zeros. Unknown ids, whose training code is -1, are
    spread over those rows.
    """
    stripes = np.arange(len(training_codes)) % len(side.sizes)
    zero_rows = np.stack([stripes, np.array(side.sizes)[stripes]]).astype(np.uint32)
    known_rows = np.stack(locations(side.rows, side.boundaries, bits))[:, training_codes]
    return np.ascontiguousarray(np.where(training_codes >= 0, known_rows, zero_rows))


def _with_time_terms(
    part: RatingColumns,
    training_codes: list[np.ndarray],
    time_terms: Callable[..., np.ndarray] | None,
) -> Columns:
    """Return the users, items and ratings, and what time adds to each prediction."""
    if time_terms is None:
        return *part.arrays[:3], np.zeros(len(part.ratings), np.float32)
    users, items = training_codes[0][part.users], training_codes[1][part.items]
    return *part.arrays[:3], time_terms(users, items, part.times)


def _use_baseline_for_unknown_ids(
    part: Columns, unknown_ids: UnknownIds, units: RatingDistribution
) -> Columns:
    """Rewrite each pair with an unknown id, so that its error is that of the baseline's biases.

    The biases follow the validation set's ids, with NaN for unknown ones. The last id of each side
    is a sentinel that is always unknown, and for which the model predicts a constant c. Such a pair
    gets the sentinel ids and the rating c + (rating - baseline), which keeps the baseline's error.
    A centred method adds a shift that changes with each epoch, so there a time term of minus
    infinity holds c at the lowest rating.
    """
    users, items, ratings, time_terms = part
    (user_bias, item_bias), only_users, centred = unknown_ids
    pair_biases = np.stack([user_bias[users], item_bias[items]])
    unknown = np.isnan(pair_biases[0]) if only_users else np.isnan(pair_biases).any(axis=0)
    baseline = (units.mean + np.nansum(pair_biases, axis=0, dtype=float)).clip(*units.bounds)
    residuals = ratings - (baseline + time_terms).clip(*units.bounds)
    constant = units.bounds[0] if centred else np.clip(units.centre, *units.bounds)
    return (
        np.where(unknown, np.uint32(len(user_bias) - 1), users),
        np.where(unknown, np.uint32(len(item_bias) - 1), items),
        np.where(unknown, constant + residuals, ratings).astype(np.float32),
        np.where(unknown & centred, np.float32(-np.inf), time_terms),
    )


def _validation_block(
    located: Locations, units: RatingDistribution, *pieces: Columns
) -> TiledBlock:
    """Join one block's pieces, in training units, unsorted and undivided."""
    records = local_records(located, *pieces)
    standardise(records[2].view(np.float32), units)
    time_terms = np.concatenate([piece[3] for piece in pieces]) / np.float32(units.scale)
    if time_terms.any():
        records = np.vstack([records, time_terms.view(np.uint32)])
    return TiledBlock(records, np.array([[[0, records.shape[1]]]]))


def tile_validation(
    ratings: Ratings,
    layout: GridLayout,
    runner: Runner,
    unknown_ids: UnknownIds,
    time_terms: Handle | None,
) -> ValidationBlocks:
    """Shuffle validation `ratings` into the blocks of the training grid `layout`.

    The baseline predicts the pairs with an unknown id. `time_terms` is a handle
    to a function of user codes, item codes and times, whose result is added to each prediction.
    """
    encoded, n = ratings.encoded(runner), layout.n_stripes
    # For each side, every validation id's position among the training ids, or -1. The extra -1 at
    # the end is an id that is sure to be unknown.
    training_codes = [
        np.append(side.ids.locate(ids.values), -1)
        for side, ids in zip(layout.sides, encoded.ids, strict=True)
    ]
    if all((codes < 0).all() for codes in training_codes):
        raise ValueError(
            "validation has no user and no item of the training ratings, so it cannot tell one "
            "epoch from another. Check its columns, or cut it from the same ratings with split()."
        )
    (sent_codes,) = runner.send([training_codes])
    parts = runner.map(_with_time_terms, encoded.parts, sent_codes, time_terms)
    biases = [
        np.append(bias, np.nan)[codes]
        for bias, codes in zip(unknown_ids.biases, training_codes, strict=True)
    ]
    (sent,) = runner.send([unknown_ids._replace(biases=biases)])
    parts = runner.map(_use_baseline_for_unknown_ids, parts, sent, layout.distribution)
    bits = [slot_bits(layout.shape)] * 2
    (located,) = runner.send([list(map(_locations, layout.sides, training_codes, bits))])
    pieces_by_block = consume_and_shuffle(
        runner, parts, n * n, block_numbers, located, n, columns=4
    )

    def add_task(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        arguments = located, layout.distribution, *pieces
        return graph.add(_validation_block, *arguments, placement=layout.placement(number))

    return ValidationBlocks(consume_targets(runner, pieces_by_block, add_task), len(encoded))
