"""The nearest neighbours of users and of items, by a shrunk cosine similarity.

"rating" compares the factors. "blend" takes the mean of that cosine and one from the top-N model:
between two users' projections x W, or for the items i and j::

    (W_i . W_j + R_ij) / (length_i length_j),    length_i^2 = |W_i|^2 + max(R_i)

W = V diag(e / e_last)^0.5, so that the numerator is about G_ij / e_last. R has no diagonal, and
each row's largest entry stands in for it.
"""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError
from bsvd_dask.inference.index import TopK, TopKIndex
from bsvd_dask.inference.list_index import HybridIndex
from bsvd_dask.inference.top_n import TopNQuery, filtered
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.model.list_model import ListModel
from bsvd_dask.model.model import Model, Side

_SHRINKAGE = 20  # a neighbour with this many ratings counts as half as similar
_RATINGS_FOR_FEATURES = 10  # having features counts as having so many more


def _with_projections(model: Model, rated: CSR) -> Side:
    """Return the users with their projections x V in `svd_vectors`, and without their ratings."""
    projections = model.profiles(np.arange(len(rated)), rated).projections
    return replace(model.users, svd_vectors=projections, rated=None, withheld=None)


def comparable(model: Model, axis: int, query: TopNQuery) -> Model:
    """Return a copy of the model for `neighbours`, without its ratings, to send to workers.

    To compare users by "blend", their projections are first computed from those ratings. Raises an
    error if the model has no vectors for this axis.
    """
    lists, rated = model.lists if query.by == "blend" else None, model.users.rated
    if lists is not None and (axis == 1 or model.users.svd_vectors is not None):
        return model.without_ratings
    if lists is not None and rated is not None:
        users = model.users.cached("projected", lambda: _with_projections(model, rated))
        return model.with_side(0, users)
    if model.events is not None:
        raise InputError(
            "This model does not keep its events, so it cannot compare users. Fit it with "
            "keep_ratings=True.",
            "keep_ratings",
        )
    if not model.n_factors:
        raise InputError(
            "This model has no factors to compare. Fit one with n_factors above 0.", "n_factors"
        )
    return model.without_ratings


def _weighted(lists: ListModel, rows: np.ndarray) -> np.ndarray:
    """Turn rows of V, or of x V, into those of W or x W."""
    weighted: np.ndarray = rows * np.sqrt(lists.eigenvalues / lists.last_eigenvalue)
    return weighted


def _item_lengths(lists: ListModel) -> np.ndarray:
    """Return length_i of the module's equation, for every item."""
    neighbors, largest = lists.neighbors, np.zeros(len(lists.counts), np.float32)
    filled = neighbors.counts > 0
    largest[filled] = np.maximum.reduceat(neighbors.data, neighbors.indptr[:-1][filled])
    return np.hypot(row_norms(_weighted(lists, lists.vectors)), np.sqrt(largest.clip(0)))


def unit_vectors(
    model: Model, axis: int, by: str, rows: np.ndarray | slice
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return normalised vectors for the users (axis 0) or items at `rows`, and their scales.

    The vectors come in up to two parts: the factors and, for "blend", the rows of W or x W. Each
    part is scaled so that the inner product over all parts is the mean of their cosines. The scales
    are what each row of the last part was multiplied by. The term R_ij needs the same scaling.
    """
    side, lists = model.sides[axis], model.scoring_lists if by == "blend" else None
    parts = [side.factors[rows]] if model.n_factors else []
    lengths = [row_norms(part) for part in parts]
    if lists is not None and axis == 1:
        parts.append(_weighted(lists, lists.vectors[rows]))
        lengths.append(side.cached("lengths", lambda: _item_lengths(lists))[rows])
    elif lists is not None and side.svd_vectors is not None:
        parts.append(_weighted(lists, side.svd_vectors[rows, : len(lists.eigenvalues)]))
        lengths.append(row_norms(parts[-1]))
    scales = [len(parts) ** -0.5 / np.where(size > 1e-15, size, np.inf) for size in lengths]
    return [part * scale[:, None] for part, scale in zip(parts, scales, strict=True)], scales[-1]


def neighbours(model: Model, axis: int, rows: np.ndarray, query: TopNQuery) -> TopK:
    """Return the nearest other users (axis 0) or items to those at `rows`.

    `model` is the result of `comparable`. The score of a neighbour with n ratings is
    `cosine * n / (n + _SHRINKAGE)`.
    """
    side, size = model.sides[axis], model.shape[axis]
    zeros = np.zeros(size, np.float32)

    def build() -> HybridIndex:
        counts = side.counts + _RATINGS_FOR_FEATURES * side.in_catalogue
        shrinkage = (counts / (counts + _SHRINKAGE)).astype(np.float32)
        parts, scales = unit_vectors(model, axis, query.by, slice(None))
        for part in parts:
            part *= shrinkage[:, None]
        sparse = CSR.empty(size)
        if axis == 1 and query.by == "blend" and model.scoring_lists is not None:
            sparse = model.scoring_lists.neighbors
        dense = TopKIndex.build(parts, zeros, [1.0] * len(parts))
        return HybridIndex.build(dense, sparse, scales * shrinkage)

    index = side.cached(("neighbours", query.by), build)
    if query.allowed is not None:
        index = filtered(index, zeros, query.allowed)
    queries, scales = unit_vectors(model, axis, query.by, rows)
    # Each query's one-hot row serves twice: it selects the query's row of R, and it excludes the
    # query from its own neighbours.
    itself = CSR(np.arange(len(rows) + 1), rows.astype(np.uint32), scales)
    return index.search(queries, itself, itself, min(query.n, size))
