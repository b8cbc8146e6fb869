"""`Score`: a sum of terms, with top-N search, scores of pairs, explanations and an export."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.cpu import pair_scores
from bsvd_dask.kernels.cpu.topk import Barred, TopK, row_norms
from bsvd_dask.kernels.devices import beside
from bsvd_dask.scores.cache import Cache
from bsvd_dask.scores.index import TopKIndex
from bsvd_dask.scores.terms import Dense, Offsets, Sparse, Term

_UNSCALED = np.empty(0, np.float32)  # This is how the kernels take a term without scales.


def _scaled(term: Sparse) -> CSR:
    matrix = term.matrix
    return CSR(matrix.indptr, matrix.indices, matrix.data * term.scales[matrix.indices])


def _stacked_queries(terms: Sequence[Sparse], n_items: int) -> CSR | None:
    """Return the queries of sparse `terms` side by side, for their stacked matrices."""
    queries = [term.queries for term in terms]
    if len(queries) < 2:
        return queries[0] if queries else None
    shifted = [
        CSR(each.indptr, each.indices + np.uint32(n * n_items), each.data)
        for n, each in enumerate(queries)
    ]
    return CSR.join(len(queries[0]), shifted, [slice(None)] * len(queries))


def _as_entries(barred: Barred) -> CSR:
    """Return a row for each query, with an entry for each item that it bars."""
    owners = np.repeat(np.arange(len(barred.row_indptr) - 1), np.diff(barred.row_indptr))
    bars = np.split(barred.query_values, barred.query_indptr[1:-1])
    rows = (np.unique(owners[np.isin(barred.row_values, own)]).astype(np.uint32) for own in bars)
    return CSR.stack(*(CSR(np.array([0, len(r)]), r, np.ones(len(r), np.float32)) for r in rows))


class Score:
    """The scores of some users for all items: the sum of `terms`, of the `shape` (users, items).

    `cache` keeps what is computed from the items' side of the terms, such as their index. Scores
    may share one if that side is the same. With `offsets_vary`, their offsets may still differ.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        shape: tuple[int, int],
        cache: Cache | None = None,
        *,
        offsets_vary: bool = False,
    ) -> None:
        self.n_users, self.n_items = shape
        self._cache, self._offsets_vary = cache or Cache(), offsets_vary
        # The kernels need a dense term, so a score that has none gets one without columns.
        self._dense = [term for term in terms if isinstance(term, Dense)] or [
            Dense(np.empty((self.n_users, 0), np.float32), np.empty((self.n_items, 0), np.float32))
        ]
        self._terms = terms
        self._offsets = [term for term in terms if isinstance(term, Offsets)]
        self.max_product = float(min(term.max_product for term in self._dense))
        if self.max_product < np.inf and len(self._dense) > 1:
            raise ValueError("A term with max_product must be the only dense one of its score.")

    # The terms of each kind, added up

    @cached_property
    def offsets(self) -> np.ndarray:
        """The part of each item's score that is the same for every user, in float32."""

        def add() -> np.ndarray:
            zeros = np.zeros(self.n_items, np.float32)
            total = sum((term.values * term.weight for term in self._offsets), zeros)
            return total.astype(np.float32, copy=False)

        return add() if self._offsets_vary else self._cache.get("offsets", add)

    @cached_property
    def _constants(self) -> np.ndarray:
        """The part of each user's scores that is the same for every item, in float64."""
        given = (term.constants for term in self._offsets if term.constants is not None)
        return sum(given, np.zeros(self.n_users))

    @cached_property
    def _sparse(self) -> list[Sparse]:
        """The sparse terms, all with the same scales, which is what the kernels take."""
        terms = [term for term in self._terms if isinstance(term, Sparse)]
        if all(term.scales is terms[0].scales for term in terms):
            return terms
        matrices = self._cache.get("matrices", lambda: list(map(_scaled, terms)))
        ones = self._cache.get("scales", lambda: np.ones(self.n_items, np.float32))
        return [Sparse(t.queries, matrix, ones) for t, matrix in zip(terms, matrices, strict=True)]

    def _allowed_offsets(self, allowed: np.ndarray | None) -> np.ndarray:
        return self.offsets if allowed is None else np.where(allowed, self.offsets, -np.inf)

    def _for_kernels(self, allowed: np.ndarray | None = None) -> pair_scores.Terms:
        dense, factors = self._dense, [(t.queries.triple, t.matrix.triple) for t in self._sparse]
        return pair_scores.Terms(
            [(t.queries, t.vectors, _UNSCALED if t.scales is None else t.scales) for t in dense],
            (factors, self._sparse[0].scales) if factors else None,
            self._allowed_offsets(allowed),
            self._constants,
            self.max_product,
        )

    # Top-N

    def _build_index(self) -> TopKIndex:
        vectors = [term.scaled_vectors() for term in self._dense]
        norms = [term.typical_norm for term in self._dense]
        index = TopKIndex.build(vectors, self.offsets, norms, self.max_product)
        if not (sparse := self._sparse):
            return index
        return index.with_matrix(CSR.stack(*(term.matrix for term in sparse)), sparse[0].scales)

    def _search_on_gpu(
        self, n: int, excluded: CSR, allowed: np.ndarray | None, barred: Barred | None
    ) -> TopK:
        from bsvd_dask.kernels.cuda import topk

        terms, sparse = self._for_kernels(allowed), None
        own = beside(excluded.indptr, self._sparse)
        if (queries := _stacked_queries(own, self.n_items)) is not None:
            sparse = queries.triple, CSR.stack(*map(_scaled, own)).triple
        return topk.top_k(terms, sparse, (excluded.indptr, excluded.indices), n, barred)

    def search(
        self,
        n: int,
        excluded: CSR,
        allowed: np.ndarray | None = None,
        barred: Barred | None = None,
    ) -> TopK:
        """Return each user's `n` best items, in main memory.

        `excluded` has a row of items to leave out for each user, and the mask `allowed` marks the
        items that may be listed at all. The search runs on the device that holds `excluded`. The
        CPU uses an index, which its first search builds.
        """
        if not isinstance(excluded.indptr, np.ndarray):
            return self._search_on_gpu(n, excluded, allowed, barred)
        built = self._cache.get("index", self._build_index)
        if allowed is None and not self._offsets_vary:
            # The index may have been built by a score whose offsets vary.
            index = self._cache.get("usual index", lambda: built.with_offsets(self.offsets))
        else:
            index = built.with_offsets(self._allowed_offsets(allowed))
        queries = [term.queries for term in self._dense]
        top = index.search(
            queries, excluded, n, _stacked_queries(self._sparse, self.n_items), barred
        )
        top.scores[:] += self._constants[:, None]
        return top

    def scan(
        self, n: int, excluded: CSR, allowed: np.ndarray | None = None, barred: Barred | None = None
    ) -> TopK:
        """Return what `search` does by a linear scan, which makes no copy of the items."""

        def measure() -> np.ndarray:
            scales = (1 if term.scales is None else term.scales for term in self._dense)
            pairs = zip(self._dense, scales, strict=True)
            return np.stack([row_norms(term.vectors) * scale for term, scale in pairs])

        if barred is not None:
            excluded = excluded.merged(_as_entries(barred))
        norms, seen = self._cache.get("norms", measure), (excluded.indptr, excluded.indices)
        return pair_scores.scan(self._for_kernels(allowed), norms, seen, n)

    # Given pairs

    def _of_unknown_item(self) -> np.ndarray:
        scores = self._constants.copy()
        for term in self._dense:
            if term.is_popularity:
                scores += term.queries @ term.scaled_vectors().min(axis=0)
        if any(term.is_popularity for term in self._offsets):
            scores += self.offsets.min()
        return scores

    def at(self, pairs: CSR) -> np.ndarray:
        """Return the float64 score at each entry of `pairs`, which has a row for each user.

        A column beyond the items is an unknown item, which has only the lowest popularity.
        """
        if pairs.indices.max(initial=0) < self.n_items:
            return pair_scores.score_pairs(self._for_kernels(), pairs.indptr, pairs.indices)
        is_known = pairs.indices < self.n_items
        scores = np.repeat(self._of_unknown_item(), pairs.counts)
        scores[is_known] = self.at(pairs.where(is_known))
        return scores

    def contributions(self, entries: CSR, items: np.ndarray) -> np.ndarray:
        """Return what some entries of the users' histories add to the scores of some items.

        Row n of `entries` has entries of one history, whose contribution to the score of `items[n]`
        is wanted. Its values are the uint32 positions of those entries among all the histories'.
        """
        total = np.zeros(len(entries.indices), np.float32)
        for term in self._dense + self._sparse:
            total += term.contributions(entries, items)
        return total

    def popularity(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return what the terms of popularity add to the score of `users[n]` for `items[n]`."""
        total = np.zeros(len(items), np.float32)
        for term in self._terms:
            if isinstance(term, Dense) and term.is_popularity:
                products = np.einsum("nk,nk->n", term.queries[users], term.vectors[items])
                total += products if term.scales is None else products * term.scales[items]
            elif isinstance(term, Offsets) and term.is_popularity:
                total += term.values[items] * term.weight
        return total

    # The export. `user_vectors() @ item_vectors().T` is the score without its sparse terms.

    @property
    def width(self) -> int:
        """The number of columns of all the dense terms."""
        return sum(term.vectors.shape[1] for term in self._dense)

    def user_vectors(self) -> np.ndarray:
        """Return a float64 row for each user, so that NumPy sums as precisely as `search` does."""
        queries = [term.queries for term in self._dense]
        return np.column_stack([*queries, np.ones(self.n_users), self._constants])

    def item_vectors(self) -> np.ndarray:
        """Return a float32 row for each item."""
        vectors = [term.scaled_vectors() for term in self._dense]
        return np.column_stack([*vectors, self.offsets, np.ones_like(self.offsets)])
