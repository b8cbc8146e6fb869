"""The ranking vectors of model/picks.py, by sweeps over the training blocks."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels.hashing import Stream, add_noise
from bsvd_dask.kernels.spmm import Confidence
from bsvd_dask.model import puresvd

_PASSES = 5
_TRIED = (
    puresvd.RANK + 15
)  # more directions than are kept converge sooner, and fill the last vector


class TruncatedSVD(NamedTuple):
    """In the order of ids."""

    users: np.ndarray
    items: np.ndarray
    eigenvalues: tuple[float, ...]


def fit_puresvd(host: Sweeper, scale: float, seed: int) -> TruncatedSVD:
    """Only the shorter side comes to this process between passes, so no grid changes a sum."""
    runner, sides, units = host.runner, host.layout.sides, host.layout.distribution
    confidence = Confidence((units.mean - units.centre) / units.scale, scale / units.scale)
    long = host.layout.resident
    short, side = 1 - long, sides[1 - long]
    long_counts = runner.send(sides[long].cut(sides[long].counts))

    def there_and_back(table: np.ndarray) -> np.ndarray:
        graph = Graph()
        sums = host.product(graph, long, runner.send(side.cut(table)), confidence)
        tables = graph.each(host.changing(puresvd.scale_by_counts), [sums, long_counts], long)
        sums = runner.persist(
            graph, host.product(graph, short, tables, confidence), block_threads=host.block_threads
        )
        return np.concatenate(runner.gather(sums))

    def summed(axis: int, vectors: np.ndarray, n_columns: int) -> np.ndarray:
        """For the side `axis`, the sums of the other's `vectors`. Both are in the order of ids."""
        graph, own, other = Graph(), sides[axis], sides[1 - axis]
        stripes = zip(other.cut(other.codes), other.cut(other.counts), strict=True)
        tables = runner.send(puresvd.scaled_vectors(vectors[at], n, 1 - axis) for at, n in stripes)
        parts = runner.persist(
            graph, host.product(graph, axis, tables, confidence), block_threads=host.block_threads
        )
        sums = np.empty((len(own.codes), n_columns), np.float32)
        for codes in own.cut(own.codes):
            sums[codes] = runner.gather([parts.pop(0)])[0][:, :n_columns]
        return sums

    vectors = np.zeros((len(side.slots), _TRIED), np.float32)
    add_noise(vectors, side.slots, 1, seed, Stream.SVD)
    for _ in range(_PASSES):
        vectors, found = puresvd.subspace_iteration(vectors, side.counts, short, there_and_back)
    vectors, found = (
        side.in_id_order(np.ascontiguousarray(vectors[:, : puresvd.RANK])),
        found[: puresvd.RANK],
    )
    if short == 0:  # the items' vectors follow from the users'
        vectors = summed(
            1, vectors / np.where(found, found**0.5, np.inf).astype("f4"), puresvd.RANK
        )
    eigenvalues, users = tuple(found.tolist()), summed(0, vectors, puresvd.RANK + 2)
    return TruncatedSVD(
        puresvd.normalise_users(users, puresvd.score_covariance(vectors, eigenvalues)),
        vectors,
        eigenvalues,
    )
