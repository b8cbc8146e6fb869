"""The products of matrix.py on one GPU, which holds all of B (kernels/cuda/gram.py)."""

from dataclasses import dataclass
from operator import getitem, is_
from types import ModuleType

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.item_item.matrix import Eigenpairs, NormalizedMatrix
from bsvd_dask.kernels.devices import use_gpu

# The GPU forms each row of G in full, while the CPU visits only its nonzero entries. So the CPU
# takes over when G is large and sparse: when its n_items^2 cells exceed both of these limits.
_FEW_CELLS = 2**30
_MAX_CELLS_PER_ENTRY = 512  # for each entry of B


def _kernels(device_name: str) -> ModuleType:
    use_gpu(device_name)
    from bsvd_dask.kernels.cuda import gram

    return gram


def _upload(device_name: str, n_items: int, rank: int, *parts: CSR) -> object:
    return _kernels(device_name).upload([part.triple for part in parts], n_items, rank)


def _gram_product(device_name: str, factors: object, table: np.ndarray) -> object:
    return _kernels(device_name).gram_product(factors, table)


def _largest_cooccurrences(device_name: str, factors: object, k: int) -> object:
    return _kernels(device_name).largest_cooccurrences(factors, k)


@dataclass(frozen=True)
class _NormalizedMatrixOnGpu(NormalizedMatrix):
    device_name: str
    factors: Handle  # a `cuda.gram.GramFactors`, on the worker with the placement 0

    def gram_product(self, table: np.ndarray) -> np.ndarray:
        graph, (sent,) = Graph(), self.runner.send([table])
        task = graph.add(_gram_product, self.device_name, self.factors, sent, placement=0)
        product: np.ndarray = self.runner.compute(graph, [task])[0]
        return product

    def neighbors(self, items: np.ndarray, n_neighbors: int, eigenpairs: Eigenpairs) -> CSR:
        runner, n_items = self.runner, len(self.item_counts)
        if not n_neighbors or n_items**2 > max(_FEW_CELLS, _MAX_CELLS_PER_ENTRY * self.n_entries):
            return super().neighbors(items, n_neighbors, eigenpairs)
        graph, k = Graph(), min(n_neighbors, n_items)
        found = graph.add(_largest_cooccurrences, self.device_name, self.factors, k, placement=0)
        batches = runner.send(self._item_batches(items, [range(n_items)]))
        tasks = [graph.add(getitem, found, batch, placement=0) for batch in batches]
        return self._residual_rows(runner.persist(graph, tasks), batches, eigenpairs)


def on_device(matrix: NormalizedMatrix, device_name: str, rank: int) -> NormalizedMatrix:
    """Return `matrix` on the named device. If it does not fit there, it stays with the CPU."""
    if device_name == "cpu":
        return matrix
    runner, graph, n_items = matrix.runner, Graph(), len(matrix.item_counts)
    upload = graph.add(_upload, device_name, n_items, rank, *matrix.rows.parts, placement=0)
    factors, is_missing = runner.persist(graph, [upload, graph.add(is_, upload, None, placement=0)])
    if runner.gather([is_missing])[0]:
        return matrix
    return _NormalizedMatrixOnGpu(**vars(matrix), device_name=device_name, factors=factors)
