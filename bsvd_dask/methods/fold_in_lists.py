"""The part of a fold-in that concerns top-N lists: the new rows' truncated SVD vectors."""

from functools import partial

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.spmm import Confidence, spmm_csr
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model


def fold_into_lists(
    model: Model, axis: int, rows: np.ndarray, ratings: CSR, others: np.ndarray
) -> None:
    """Write the vectors of one side's new `rows`, whose `ratings` count within `others`."""
    own, other, eigenvalues = model.sides[axis], model.sides[1 - axis], model.eigenvalues
    if own.svd_vectors is None or other.svd_vectors is None or eigenvalues is None:
        return
    vectors = other.svd_vectors[others, : puresvd.RANK]
    table = puresvd.scaled_vectors(vectors, other.counts[others], 1 - axis)
    confidence = Confidence(model.mean, model.scale)
    sums = spmm_csr(ratings.indptr, ratings.indices, ratings.data, table, confidence)
    if axis:
        own.svd_vectors[rows] = puresvd.project_items(sums, eigenvalues)
        return
    covariance = other.cached(
        "covariance", partial(puresvd.score_covariance, other.svd_vectors, eigenvalues)
    )
    own.svd_vectors[rows] = puresvd.normalise_users(sums, covariance)
