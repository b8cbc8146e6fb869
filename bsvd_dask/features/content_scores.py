"""The list model with features: content-based scores for what has few interactions or none.

An item's features give it a predicted row of V, and its nearest neighbours by tf-idf cosine, C.
In the terms of item_item/score.py, the item i with n_i users gets these further terms::

    scale_i share(n_i) (regression q . predicted_i + sum_j (neighbors x_j + plain y_j) C_ij)

q is the user's query for the dense term. x is their history with the gains of that term, and y the
same with gains that go only by its length. `share` is 1 for a cold item, which nobody has, and
falls as users arrive. content_fit.py learns the three `ContentWeights` of each task.

A user's features act as a few pseudo-items in their history. The row of V for those is predicted
from the features by a regression. They fade by the same `share`.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.space import TOKEN_KINDS
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.scorer import Content, Profiles
from bsvd_dask.item_item.weights import Weighting
from bsvd_dask.kernels.cpu.gram import NO_ENTRY, keep_largest_cooccurrences, unpack_largest
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.kernels.transfer import to_host

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_FADING_COUNT = 4  # with so many interactions, the features keep a quarter of their weight
_MAX_USERS_FOR_NEIGHBORS = 32  # an item with more users gets no content neighbours
_MAX_NEIGHBORS, _FEWEST_NEIGHBORS = 64, 8
_MAX_ENTRIES = 2**23  # of C, unless that leaves an item too few
_MIN_PRODUCTS, _PRODUCTS_PER_ITEM = 2**24, 256  # the budget of the search for neighbours
_IMPORTANCE_FLOOR = 0.002  # is added to each group's explained variance
_PRIOR_PAIRS = 200  # each further so many pairs halve an unproven belief in the features
_PSEUDO_ITEMS = 4  # that the features of a user without a history are worth


def content_shares(features: CSR, counts: np.ndarray) -> np.ndarray:
    """Return `share` for each row of `features`, given its number of interactions in `counts`.

    A row without features gets 0.
    """
    shares = (_FADING_COUNT / (_FADING_COUNT + counts)) ** 2
    return np.where(features.counts > 0, shares, 0).astype(np.float32)


def prior_share(user_counts: np.ndarray) -> float:
    """Return how far features are believed without proof, given the users' numbers of pairs.

    A user's first pair links no items, so it is no evidence.
    """
    return float(0.5 ** ((user_counts.sum() - np.count_nonzero(user_counts)) / _PRIOR_PAIRS))


def trust(features: SideFeatures, user_counts: np.ndarray) -> float:
    """Return how surely the features bear on taste, from 0 to 1."""
    explained = float(features.lists.explained.sum())
    return max(explained / (explained + _IMPORTANCE_FLOOR), prior_share(user_counts))


def _budget(n_items: int) -> int:
    return max(_MIN_PRODUCTS, _PRODUCTS_PER_ITEM * n_items)


def _searched_features(features: SideFeatures) -> CSR:
    """Return the tokens by which items are compared, each group scaled by its importance.

    Without any tokens, numbers and vectors stand in.

    A token that m items have costs m^2 products, so the commonest tokens are dropped until the
    search fits its budget. Little is lost, since the regression learns common tokens best. While
    features lead it cannot, and they stay.
    """
    matrix, space = features.matrix, features.space
    is_token = np.array([group.kind in TOKEN_KINDS for group in space.groups])
    importance = (features.lists.explained + _IMPORTANCE_FLOOR) * (is_token | ~is_token.any())
    scales = np.sqrt(importance / max(importance.sum(), _IMPORTANCE_FLOOR))[space.group_of_feature]
    frequencies = bincount(matrix.indices, len(scales)) * (scales > 0)
    ascending = np.sort(frequencies)
    budget = np.inf if features.lead else _budget(len(matrix))
    too_common = ascending[np.square(ascending, dtype=np.float64).cumsum() > budget]
    scales[(frequencies < 2) | (frequencies >= too_common.min(initial=len(matrix) + 1))] = 0
    values = matrix.data * scales.astype(np.float32)[matrix.indices]
    return CSR(matrix.indptr, matrix.indices, values).where(values > 0)


def to_scipy(matrix: CSR, n_columns: int) -> "csr_array":
    """Return `matrix` as SciPy has it."""
    from scipy.sparse import csr_array  # slow to import

    return csr_array(matrix.triple[::-1], (len(matrix), n_columns))


class ContentSearch(NamedTuple):
    """Finds the nearest items by content."""

    by_item: CSR
    by_feature: CSR

    @classmethod
    def of(cls, features: SideFeatures) -> "ContentSearch":
        searched = _searched_features(features)
        by_feature = searched.transposed(len(features.space.keys))
        if features.lead:  # To fit the budget, a common token finds only some of its items.
            most = max(_budget(len(searched)) // max(len(searched.data), 1), _MAX_NEIGHBORS)
            places = np.arange(len(searched.data)) - by_feature.indptr[by_feature.rows]
            by_feature = by_feature.where(places < most)
        return cls(searched, by_feature)

    def cosines(self, items: np.ndarray) -> CSR:
        """Return all cosines of `items` that are above 0. A row's columns are in no order."""
        own = to_scipy(self.by_item.take(items), len(self.by_feature))
        found = own @ to_scipy(self.by_feature, len(self.by_item))
        return CSR(found.indptr.astype(np.int64), found.indices.astype(np.uint32), found.data)

    def nearest(self, items: np.ndarray, k: int = _MAX_NEIGHBORS) -> CSR:
        """Return the rows of C for `items`: their `k` largest cosines with any other item."""
        best, own = np.full((len(items), k), NO_ENTRY), self.by_item.take(items).triple
        keep_largest_cooccurrences(own, items, self.by_feature.triple, len(self.by_item), best)
        return CSR(*unpack_largest(best))


def _content_links(features: SideFeatures, counts: np.ndarray, shares: np.ndarray) -> CSR:
    """Return the items x items matrix that has `shares[i] * C_ij` at row j and column i."""
    items = np.flatnonzero((shares > 0) & (counts <= _MAX_USERS_FOR_NEIGHBORS))
    k = int(np.clip(_MAX_ENTRIES // max(len(items), 1), _FEWEST_NEIGHBORS, _MAX_NEIGHBORS))
    nearest = ContentSearch.of(features).nearest(items, k)
    nearest.data[:] *= np.repeat(shares[items], nearest.counts)
    own = CSR.join(len(counts), [nearest], [items])
    # An item that events link to no other also needs a row, for a visitor who has it.
    return own.transposed(len(counts)).merged(own.mask_rows((counts == 0) | features.lead))


def item_content(lists: ListModel, features: SideFeatures, counts: np.ndarray) -> Content:
    """Return what the items' features add to `lists`. `counts` are the items' numbers of users."""
    shares, sizes = content_shares(features.matrix, counts), features.weights.catalogue_sizes
    weights = {task: each.at(len(counts), sizes) for task, each in features.tasks.items()}

    def vectors(weight: float) -> np.ndarray:
        if not weight:
            return lists.vectors
        predicted = features.lists.predict(features.matrix)
        predicted *= (weight * shares)[:, None]
        predicted += lists.vectors
        return predicted

    links = CSR.empty(len(counts))
    if any(each.neighbors or each.plain_neighbors for each in weights.values()):
        links = _content_links(features, counts, shares)
    has_users = counts > 0 if counts.any() else counts == 0
    return Content(vectors, vectors(features.weights.history), links, weights, has_users)


def with_user_features(profiles: Profiles, features: SideFeatures, rows: np.ndarray) -> Profiles:
    """Return the `profiles` of the users at `rows`, with what their features add."""
    if features.lists.is_constant:
        return profiles
    own = features.matrix.take(rows)
    added = _PSEUDO_ITEMS * content_shares(own, to_host(profiles.histories.counts))
    predicted = added[:, None] * features.lists.predict(own)
    added, predicted = (np.asarray(each, like=profiles.liking) for each in (added, predicted))
    projections = profiles.projections + predicted
    evidence = profiles.evidence.copy()
    evidence[:, Weighting.ALL] += added
    return profiles._replace(
        projections=projections, evidence=evidence, liking=profiles.liking + added
    )
