"""Vectors for what a user picks, which recommendations blend with what they would rate highly.

They are a truncated SVD of A[u, i] = w / (n_u^0.4 n_i^0.25), where w grows with the rating
(`products.Liking`). With V its item vectors, an item's `svd_vectors` are y = n_i^0.25 V. A
user's are
the sum of w y / sqrt(n_i) over their ratings, and then the two numbers of `normalise_users`.
"""

from collections.abc import Callable

import numpy as np

from bsvd_dask.kernels.memory import aligned_columns

RANK = 64
_BATCH = 2**15  # rows in float64 at a time
_POWERS = 0.4, 0.25  # of the counts in A
_STRESS = 0.4  # a direction counts by its strength to this power


def _gram(table: np.ndarray) -> np.ndarray:
    batches = (table[n : n + _BATCH].astype(np.float64) for n in range(0, len(table), _BATCH))
    return sum((batch.T @ batch for batch in batches), np.zeros((table.shape[1],) * 2))


def _powers(counts: np.ndarray, power: float) -> np.ndarray:
    return (np.maximum(counts, 1) ** power).astype(np.float32)[:, None]


def scale_by_counts(table: np.ndarray, counts: np.ndarray, axis: int) -> None:
    """Turn one side's vectors or sums into what each row adds to the other's sums, in place."""
    table *= _powers(counts, -2 * _POWERS[axis])


def scaled_vectors(vectors: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
    """The same as a new table, with a column of ones after the vectors."""
    table = aligned_columns(vectors, 1.0)
    scale_by_counts(table[:, : vectors.shape[1]], counts, axis)
    return table


def subspace_iteration(
    vectors: np.ndarray,
    counts: np.ndarray,
    axis: int,
    there_and_back: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """One side's vectors and their strengths, the strongest first, after a subspace iteration.

    `there_and_back` sums a table into the other side, weighs that, and sums it back.
    """
    roots = _powers(counts, _POWERS[axis])
    pulled = there_and_back(scaled_vectors(vectors, counts, axis))[:, : vectors.shape[1]]
    pulled /= roots
    squares, turn = (part[..., ::-1] for part in np.linalg.eigh(_gram(pulled)))
    # Few ratings span few directions, and the others would be rounding errors, blown up.
    eigenvalues = np.sqrt(np.where(squares > 1e-10 * squares[0], squares, 0))
    vectors = pulled @ (turn / np.where(eigenvalues, eigenvalues, np.inf)).astype(np.float32)
    vectors *= roots
    return vectors, eigenvalues


def project_items(sums: np.ndarray, eigenvalues: tuple[float, ...]) -> np.ndarray:
    """The vectors of items whose raters' weighed sums add up to `sums`."""
    return sums[:, :RANK] / np.where(eigenvalues, eigenvalues, np.inf).astype(np.float32)


def scale_by_spectrum(svd_vectors: np.ndarray, eigenvalues: tuple[float, ...]) -> np.ndarray:
    """The item vectors as they enter a score."""
    return svd_vectors * (np.array(eigenvalues) ** _STRESS).astype(np.float32)


def score_covariance(svd_vectors: np.ndarray, eigenvalues: tuple[float, ...]) -> np.ndarray:
    """The matrix whose quadratic form in a user's sums is their mean squared score."""
    return (
        scale_by_spectrum(scale_by_spectrum(_gram(svd_vectors), eigenvalues).T, eigenvalues)
        / len(svd_vectors)
    ).astype(np.float32)


def normalise_users(svd_vectors: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Turn the first RANK + 2 columns of users' sums of the items' table into
    `svd_vectors`, in place.

    The last column is the doubt t = 1 / (1 + the sum of w), by which popularity counts. The one
    before is the gain that gives the user's own scores a root mean square of 1 - t.
    """
    for start in range(0, len(svd_vectors), _BATCH):
        batch = svd_vectors[start : start + _BATCH]
        own, doubt = batch[:, :RANK], 1 / (1 + batch[:, RANK])
        size = np.sqrt(np.einsum("nk,nk->n", own @ spread, own).clip(1e-30))
        batch[:, RANK], batch[:, RANK + 1] = (1 - doubt) / size, doubt
    return svd_vectors[:, : RANK + 2]
