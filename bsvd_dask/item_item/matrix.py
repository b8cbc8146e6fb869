"""The normalized matrix B of item_item/score.py, and the two parts of its Gram matrix G = B'B.

V comes from randomized subspace iteration (Halko, Martinsson and Tropp 2011), and R from a sparse
product that keeps each row's largest entries. B stays on the workers, and G is never formed.

A user with n entries costs n^2 products, so heavy users are sampled down to a limit. V and R must
come from the same sample: R is a small difference between two estimates of G. The sample favours
full events over light ones, so that many views do not crowd out a few purchases.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import getitem
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.histories import rounded_sums, user_degrees
from bsvd_dask.item_item.settings import Settings
from bsvd_dask.kernels import dispatch
from bsvd_dask.kernels.cpu.gram import NO_ENTRY, unpack_largest
from bsvd_dask.kernels.cpu.rows import add_noise
from bsvd_dask.kernels.dispatch import find_entries, sampled_dots, sort_by_pair, spmm_csr
from bsvd_dask.kernels.hashing import Stream, random_bits
from bsvd_dask.kernels.memory import aligned_columns, aligned_zeros, full

# The budget of products for G: so many for each pair, and at least so many in all.
_PRODUCTS_PER_PAIR = 80
_MIN_PRODUCTS = 10**8
_MAX_ROW_LIMIT = 1024

# The precision of each pass of subspace iteration. The first product leaves all columns nearly
# parallel to the leading eigenvector, so orthonormalizing it needs float64.
_PASSES = (np.float64, np.float32, np.float32)
_TASK_COLUMNS = 32  # One task multiplies this many columns of V.
_GRAM_ROWS = 2**11  # A table is multiplied with itself this many rows at a time.
_TASK_PARTITIONS = 8  # It takes up to this many partitions of B, if that leaves as many tasks.
_PANEL_BYTES = 16  # for each entry of a panel, with the pieces that it is joined from
_BATCH_ITEMS = 2**11  # One task computes about this many rows of R at most.
_TASKS_PER_THREAD = 12  # so that no thread waits long for the last
_TRANSPOSING_TASKS = 8  # At most this many tasks transpose a panel, since each reads all of it.
_WORK_WORTH_A_TASK = 2**15  # Fewer entries of B than this do not repay a task.
# A GPU forms each row of G in full, while the CPU visits only its nonzero entries. So the CPU takes
# over when G is large and sparse: when its cells exceed these, in all and for each entry of B.
_FEW_CELLS, _CELLS_PER_ENTRY = 2**30, 512
_SHARPENING = 0.15  # R's entries are raised to 1 + this power, which damps the noisy small ones


class Eigenpairs(NamedTuple):
    """V and e of `ListModel`."""

    vectors: np.ndarray
    values: np.ndarray


def row_limit(counts: np.ndarray) -> int:
    """Return the most entries per user that keep G within its budget, given the users' `counts`."""
    users = np.bincount(np.minimum(counts, _MAX_ROW_LIMIT), minlength=_MAX_ROW_LIMIT + 1)
    squares = np.arange(_MAX_ROW_LIMIT + 1) ** 2
    # At each limit: the products of the users within it, and of those who are cut down to it.
    products = np.cumsum(users * squares) + (len(counts) - np.cumsum(users)) * squares
    budget = max(_PRODUCTS_PER_PAIR * int(counts.sum()), _MIN_PRODUCTS)
    return int(np.searchsorted(products, budget, "right")) - 1


class RowLimits(NamedTuple):
    """How many entries of a user go into B. Each limit keeps G within its budget."""

    entries: int  # for every user
    degree: int = 0  # for a user with that many full events, where light ones lower `entries`

    @classmethod
    def of(cls, histories: UserMatrix, confidence: Confidence) -> "RowLimits":
        """Return the limits for all users' `histories`."""
        return cls(row_limit(histories.counts), row_limit(user_degrees(histories, confidence)))


def _balanced_bounds(sizes: np.ndarray, n_ranges: int) -> list[int]:
    """Cut rows of these `sizes` into at most `n_ranges` ranges of like total size, none empty."""
    ends = np.cumsum(sizes, dtype=np.float64)
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, n_ranges) / n_ranges, "right")
    return sorted({0, *cuts.tolist(), len(sizes)})


class _RowSample(NamedTuple):
    """Which entries of one partition go into B."""

    limits: RowLimits
    omitted: CSR  # none of these
    first_key: int  # seeds the draw
    user_power: float


def _not_drawn(strengths: CSR, sizes: np.ndarray, first_key: int) -> np.ndarray:
    """Draw `sizes[n]` entries of each row n, each by its positive strength, and mark the others.

    This is sequential Poisson sampling (Ohlsson 1998).
    """
    rows = strengths.rows
    keys = (rows + np.uint64(first_key)) << np.uint64(32) | strengths.indices
    draws = (random_bits(keys, 0, Stream.ROW_SAMPLE) >> np.uint64(40)) + 1
    priorities = (draws / strengths.data.clip(1e-20)).astype(np.float32)
    # Positive floats sort as their bits do.
    order = sort_by_pair([(rows, priorities.view(np.uint32))], (len(strengths), 2**32))[2]
    marks = np.empty(len(rows), bool, like=rows)
    marks[order] = np.arange(len(rows), like=rows) >= (strengths.indptr[:-1] + sizes)[rows]
    return marks


def _normalize(
    part: CSR, sample: _RowSample, confidence: Confidence, item_scales: np.ndarray
) -> CSR:
    """Return one partition's rows of B: sampled, weighted by confidence and degree-normalized."""
    weights, omitted, limits = confidence.for_fitting(part), sample.omitted, sample.limits
    weights[find_entries(part.indptr, part.indices, omitted.rows, omitted.indices)[0]] = 0
    if (strengths := confidence.strengths(part)) is None:
        degrees = sizes = np.minimum(part.counts - omitted.counts, max(limits))
    else:
        counts = part.row_sums((weights > 0).astype(np.int32))
        degrees = rounded_sums(part, strengths * (weights > 0))
        sizes = np.minimum(counts, degrees.clip(limits.entries, max(limits)))
        # Where all entries are full events, the kernel's quicker draw is the same in law.
        uneven = np.repeat((sizes < counts) & (degrees < counts), part.counts) & (weights > 0)
        candidates = CSR(part.indptr, part.indices, strengths).where(uneven)
        weights[np.flatnonzero(uneven)[_not_drawn(candidates, sizes, sample.first_key)]] = 0
        degrees = np.minimum(part.row_sums(strengths * (weights > 0)), sizes)
    user_scales = (np.maximum(degrees, 1) ** -sample.user_power).astype(np.float32)
    matrix, scales = (part.indptr, part.indices, weights), (user_scales, item_scales)
    return CSR(*dispatch.sample_rows(matrix, sizes, sample.first_key, scales))


def _gram_product(table: np.ndarray, *parts: CSR) -> np.ndarray:
    total = dispatch.gram_product(parts[0].triple, table)
    for part in parts[1:]:
        total += dispatch.gram_product(part.triple, table)
    return total


def _gram_rows(part: CSR, table: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the rows `items` of G @ table, with G's diagonal as one more column."""
    by_item = part.transposed(len(table), items)
    rows = spmm_csr(*by_item.triple, spmm_csr(*part.triple, table))
    return np.column_stack([rows, by_item.row_sums(np.square(by_item.data))])


def _orthonormalize(table: np.ndarray, precision: type[np.floating], runner: Runner) -> Eigenpairs:
    """Return the left singular vectors and the singular values of a tall table, largest first.

    The columns' inner products have this `precision`. Nearly parallel columns need float64.
    """
    ranges = [slice(start, start + _GRAM_ROWS) for start in range(0, len(table), _GRAM_ROWS)]

    def inner_products(rows: slice) -> np.ndarray:
        part = table[rows].astype(precision, copy=False)
        return np.asarray(part.T @ part, np.float64)

    inner = runner.reduce(inner_products, ranges)
    squares, rotation = np.linalg.eigh(inner)
    squares, rotation = squares[::-1], rotation[:, ::-1]
    # Few pairs span few directions, and the others would be rounding errors, blown up.
    values = np.sqrt(np.where(squares > 1e-10 * squares[0], squares, 0))
    rotation = (rotation / np.where(values, values, np.inf)).astype(np.float32)
    vectors = aligned_zeros(*table.shape)
    runner.map(lambda rows: np.matmul(table[rows], rotation, out=vectors[rows]), ranges)
    return Eigenpairs(vectors, values.astype(np.float32))


def _columns_between(part: CSR, first: int, stop: int) -> CSR:
    return CSR(*dispatch.columns_between(part.triple, first, stop))


def _rows_of_transpose(panel: CSR, n_items: int, *batches: np.ndarray) -> list[CSR]:
    """Return the rows of `panel`'s transpose for each batch of items."""
    rows = panel.transposed(n_items, np.concatenate(batches))
    return rows.split(np.cumsum([0, *map(len, batches)]).tolist())


def _search_panel(
    best: np.ndarray | int, items: np.ndarray, by_item: CSR, panel: CSR, n_items: int
) -> np.ndarray:
    """Merge one `panel` of columns into the running top-k of the rows `items` of G.

    `best` is the top-k so far, packed as `gram.keep_largest_cooccurrences` describes. For the first
    panel it is the number k instead. `by_item` has the rows `items` of B'.
    """
    # Dask may run a task again, so its input must stay as it is.
    best = (
        full((len(items), best), NO_ENTRY, np.uint64, items)
        if isinstance(best, int)
        else best.copy()
    )
    dispatch.keep_largest_cooccurrences(by_item.triple, items, panel.triple, n_items, best)
    return best


def _residuals(best: np.ndarray, items: np.ndarray, eigenpairs: Eigenpairs) -> CSR:
    """Return the rows `items` of R, from the packed largest entries of G."""
    vectors, values = eigenpairs
    indptr, columns, cooccurrences = unpack_largest(best)
    residuals = sampled_dots(indptr, columns, vectors[items] * values, vectors)
    np.subtract(cooccurrences, residuals, out=residuals)
    residuals /= np.where(values > 0, values, np.float32(np.inf)).min()

    rows = CSR(indptr, columns, residuals)
    row_sizes = np.sqrt(rows.row_sums(residuals**2) / rows.counts.clip(1)).astype(np.float32)
    relative = np.abs(residuals)
    relative /= np.repeat(row_sizes + np.float32(1e-20), rows.counts)
    residuals *= np.power(relative, np.float32(_SHARPENING), out=relative)

    # Carry over the lowest bit of G's entry, which flags a co-occurrence in one user alone.
    residual_bits = residuals.view(np.uint32)
    residual_bits &= ~np.uint32(1)
    residual_bits |= cooccurrences.view(np.uint32) & np.uint32(1)
    return rows


@dataclass(frozen=True)
class NormalizedMatrix:
    """B, in partitions of consecutive users."""

    rows: UserMatrix
    n_entries: int
    item_counts: np.ndarray  # before sampling; they only balance the tasks

    @classmethod
    def of(
        cls,
        histories: UserMatrix,
        confidence: Confidence,
        item_counts: np.ndarray,
        *,
        settings: Settings,
        limits: RowLimits,
        seed: int,
        omitted: CSR | None = None,
    ) -> "NormalizedMatrix":
        """Weigh and normalize users' entries up to the `limits`, and none that is `omitted`."""
        runner = histories.runner
        omitted = CSR.empty(histories.n_users) if omitted is None else omitted
        key = int(random_bits(np.zeros(1, np.uint64), seed, Stream.ROW_SAMPLE)[0]) >> 1
        samples = runner.send(
            _RowSample(limits, omitted.cut(start, stop), key + start, settings.user_power)
            for start, stop in pairwise(histories.bounds)
        )
        (scales,) = runner.send([np.maximum(item_counts, 1) ** np.float32(-settings.item_power)])
        rows = histories.map(_normalize, confidence, scales, each=samples)
        return cls(rows, rows.n_entries, item_counts)

    @property
    def runner(self) -> Runner:
        """The runner that holds B."""
        return self.rows.runner

    def gram_product(self, table: np.ndarray) -> np.ndarray:
        """Return G @ table. The table has a row for each item, padded to whole SIMD vectors."""
        graph, starts = Graph(), range(0, table.shape[1], _TASK_COLUMNS)
        slices = self.runner.send(aligned_columns(table[:, n : n + _TASK_COLUMNS]) for n in starts)
        # Partitions that lie `stride` apart are on one worker, if the workers are a power of 2.
        parts = self.rows.parts
        stride = max(len(parts) // _TASK_PARTITIONS, min(len(parts), _TASK_PARTITIONS))
        products = [
            [graph.add(_gram_product, one, *parts[n::stride], placement=n) for one in slices]
            for n in range(stride)
        ]
        sums = [graph.merge(add_up, list(each)) for each in zip(*products, strict=True)]
        return np.concatenate(self.runner.compute(graph, sums), axis=1)

    def eigenpairs(self, rank: int, seed: int) -> Eigenpairs:
        """Estimate G's `rank` leading eigenpairs.

        A small matrix gets fewer, since a full basis would only give each history back.
        """
        n_items = len(self.item_counts)
        rank = max(min(rank, self.rows.n_users // 4, n_items // 4), 1)
        vectors = aligned_zeros(n_items, rank)
        add_noise(vectors, rank, np.arange(n_items, dtype=np.uint32), 1, seed, Stream.SVD)
        for precision in _PASSES:
            product = self.gram_product(vectors)
            vectors, values = _orthonormalize(product, precision, self.runner.local)
            del product
        return Eigenpairs(vectors, values)

    def project(self, items: np.ndarray, eigenpairs: Eigenpairs) -> np.ndarray:
        """Return new rows of V for some `items`, as (G V / e)[items].

        Repeating that would blow up a direction that has grown stronger than its eigenvalue says.
        So each row is held to what every true eigenvector basis obeys: sum(e V_i^2) <= G_ii.
        """
        vectors, values = eigenpairs
        sums = self.rows.reduce(_gram_rows, *self.runner.send([vectors, items]))
        rows, diagonal = sums[:, :-1] / np.where(values, values, np.inf), sums[:, -1]
        explained = np.maximum(np.square(rows) @ values, 1e-30)
        bounded: np.ndarray = rows * np.sqrt(np.minimum(diagonal / explained, 1))[:, None]
        return bounded

    def stacked(self) -> "NormalizedMatrix":
        """Return B as one partition, if `neighbors` would otherwise hold such a copy beside it."""
        if self.runner.remote or self.runner.uses_gpu:
            return self
        whole = replace(self.rows, parts=[self.rows.gather()], bounds=[0, self.rows.n_users])
        return replace(self, rows=whole)

    def _add_panel(self, graph: Graph, columns: range) -> Handle:
        """Add a task that returns all rows of B, with only the entries in these `columns`."""
        parts = self.rows.parts
        if len(columns) < len(self.item_counts):
            parts = graph.each(_columns_between, [parts], columns.start, columns.stop)
        return graph.add(CSR.stack, *parts)

    def _item_batches(self, items: np.ndarray, panels: list[range]) -> list[np.ndarray]:
        """Cut ascending `items` into batches of like work, each of which lies in one panel."""
        work = self.item_counts[items] + 16  # a row has a fixed cost too
        n_batches = self.runner.threads()  # A GPU's task takes as long as its busiest item.
        if not self.runner.uses_gpu:
            for_threads = min(_TASKS_PER_THREAD * n_batches, int(work.sum()) // _WORK_WORTH_A_TASK)
            n_batches = max(for_threads, len(items) // _BATCH_ITEMS, 1)
        bounds = _balanced_bounds(work, n_batches)
        panel_starts = np.searchsorted(items, [columns.start for columns in panels])
        return np.split(items, np.union1d(bounds, panel_starts)[1:-1])

    def neighbors(self, items: np.ndarray, n_neighbors: int, eigenpairs: Eigenpairs) -> CSR:
        """Return the rows of R for some ascending `items`.

        G is searched one range of B's columns at a time, which is as wide as a task's memory
        allows. B with only the entries of one such range is a panel.
        """
        runner, n_items = self.runner, len(self.item_counts)
        if not n_neighbors:
            return CSR.empty(len(items))
        if runner.uses_gpu and n_items**2 > max(_FEW_CELLS, _CELLS_PER_ENTRY * self.n_entries):
            return replace(self, rows=self.rows.on(runner.host)).neighbors(
                items, n_neighbors, eigenpairs
            )
        n_panels = math.ceil(_PANEL_BYTES * self.n_entries / runner.task_memory())
        bounds = _balanced_bounds(self.item_counts, max(n_panels, 1))
        panels = [range(start, stop) for start, stop in pairwise(bounds)]
        batches = self._item_batches(items, panels)
        sent = runner.send(batches)

        by_item: list[Handle] = []  # for each batch, its rows of B'
        for columns in panels:
            graph = Graph()
            panel = self._add_panel(graph, columns)
            own = [n for n, batch in enumerate(batches) if int(batch[0]) in columns]
            groups = np.array_split(own, min(runner.threads(), _TRANSPOSING_TASKS))
            tasks = []
            for group in filter(len, groups):
                rows = graph.add(_rows_of_transpose, panel, n_items, *(sent[n] for n in group))
                tasks += [graph.add(getitem, rows, n) for n in range(len(group))]
            *found, panel = runner.persist(graph, [*tasks, panel])
            by_item += found

        best: list[Handle] = [min(n_neighbors, n_items)] * len(batches)
        for columns in reversed(panels):
            graph = Graph()
            if columns is not panels[-1]:  # the last one is still at hand
                panel = self._add_panel(graph, columns)
            tasks = graph.each(_search_panel, [best, sent, by_item], panel, n_items)
            best = runner.persist(graph, tasks)
        return self._residual_rows(best, sent, eigenpairs)

    def _residual_rows(
        self, best: list[Handle], batches: list[Handle], eigenpairs: Eigenpairs
    ) -> CSR:
        """Return the rows of R for `batches` of items, from each batch's largest entries of G."""
        graph = Graph()
        tasks = graph.each(_residuals, [best, batches], *self.runner.send([eigenpairs]))
        return CSR.stack(*self.runner.compute(graph, tasks))
