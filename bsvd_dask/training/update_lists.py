"""The part of an update that concerns top-N lists: one more subspace iteration on all ratings."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.memory import aligned_zeros
from bsvd_dask.kernels.spmm import Confidence, spmm_csr
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model
from bsvd_dask.training.update_batches import RowBatches
from bsvd_dask.training.update_merge import Changes


def _product(ratings: CSR, table: np.ndarray, confidence: Confidence) -> np.ndarray:
    return spmm_csr(ratings.indptr, ratings.indices, ratings.data, table, confidence)


def update_lists(model: Model, by_user: RowBatches, changes: Changes) -> Model:
    """Bring the list model up to date with `by_user`, all ratings after an update or a forget."""
    if model.items.svd_vectors is None:
        return model
    confidence, counts = Confidence(model.mean, model.scale), model.items.counts
    by_item = by_user.transposed(np.arange(model.shape[1]))

    def multiply(rows: RowBatches, table: np.ndarray, n_columns: int) -> np.ndarray:
        parts = [part[:, :n_columns] for part in rows.map(_product, table, confidence)]
        sums = aligned_zeros(rows.batches.total, n_columns)[:, :n_columns]
        return np.concatenate(parts, out=sums)

    def multiply_by_gram(table: np.ndarray) -> np.ndarray:
        sums = multiply(by_user, table, puresvd.RANK)
        puresvd.scale_by_counts(sums, model.users.counts, 0)
        return multiply(by_item, sums, puresvd.RANK)

    items, found = puresvd.subspace_iteration(model.items.svd_vectors, counts, 1, multiply_by_gram)
    eigenvalues = tuple(found.tolist())
    sums = multiply(by_user, puresvd.scaled_vectors(items, counts, 1), puresvd.RANK + 2)
    users = puresvd.normalise_users(sums, puresvd.score_covariance(items, eigenvalues))
    return replace(
        model,
        users=replace(model.users, svd_vectors=users),
        items=replace(model.items, svd_vectors=items),
        eigenvalues=eigenvalues,
    )
