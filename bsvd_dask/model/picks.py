"""Vectors for what a user picks, which recommendations blend with what they would rate highly.

They are a truncated SVD of A[u, i] = w / (n_u^0.4 n_i^0.25), where w grows with the rating
(`products.Liking`). With V its item vectors, an item's `picks` are y = n_i^0.25 V. A user's are
the sum of w y / sqrt(n_i) over their ratings, and then the two numbers of `finish_users`.
"""

from collections.abc import Callable

import numpy as np

from bsvd_dask.kernels.rows import as_table

RANK = 64
_BATCH = 2**15  # rows in float64 at a time
_STRESS = 0.4  # a direction counts by its strength to this power


def _gram(table: np.ndarray) -> np.ndarray:
    batches = (table[n : n + _BATCH].astype(np.float64) for n in range(0, len(table), _BATCH))
    return sum((batch.T @ batch for batch in batches), np.zeros((table.shape[1],) * 2))


def _powers(counts: np.ndarray, power: float) -> np.ndarray:
    return (np.maximum(counts, 1) ** power).astype(np.float32)[:, None]


def item_table(picks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What each item adds to its raters' sums. A column of ones follows the vectors."""
    return as_table(picks * _powers(counts, -0.5), 1.0)


def user_table(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What each user adds to the sums of the items that they rated."""
    return as_table(sums * _powers(counts, -0.8))


def iterate(
    picks: np.ndarray, counts: np.ndarray, there_and_back: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Better item vectors and their strengths, the strongest first, by one subspace iteration.

    `there_and_back` sums an item table into the users, and their `user_table` into the items.
    """
    roots = _powers(counts, 0.25)
    pulled = there_and_back(item_table(picks, counts))[:, : picks.shape[1]] / roots
    squares, turn = (part[..., ::-1] for part in np.linalg.eigh(_gram(pulled)))
    # Few ratings span few directions, and the others would be rounding errors, blown up.
    strengths = np.sqrt(np.where(squares > 1e-10 * squares[0], squares, 0))
    turn = turn / np.where(strengths, strengths, np.inf)
    return pulled @ turn.astype(np.float32) * roots, strengths


def new_items(sums: np.ndarray, strengths: tuple[float, ...]) -> np.ndarray:
    """The vectors of items whose raters' `user_table` rows add up to `sums`."""
    return (sums[:, :RANK] / np.where(strengths, strengths, np.inf)).astype(np.float32)


def stressed(picks: np.ndarray, strengths: tuple[float, ...]) -> np.ndarray:
    """The item vectors as they enter a score."""
    return picks * (np.array(strengths) ** _STRESS).astype(np.float32)


def spread_of(picks: np.ndarray, strengths: tuple[float, ...]) -> np.ndarray:
    """The matrix whose quadratic form in a user's sums is their mean squared score."""
    return (_gram(stressed(picks, strengths)) / len(picks)).astype(np.float32)


def finish_users(picks: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Turn the first RANK + 2 columns of users' sums of an `item_table` into `picks`, in place.

    The last column is the doubt t = 1 / (1 + the sum of w), by which popularity counts. The one
    before is the gain that gives the user's own scores a root mean square of 1 - t.
    """
    for start in range(0, len(picks), _BATCH):
        batch = picks[start : start + _BATCH]
        own, doubt = batch[:, :RANK], 1 / (1 + batch[:, RANK])
        size = np.sqrt(np.einsum("nk,nk->n", own @ spread, own).clip(1e-30))
        batch[:, RANK], batch[:, RANK + 1] = (1 - doubt) / size, doubt
    return picks[:, : RANK + 2]
