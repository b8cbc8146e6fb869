"""The list model with features: content-based scores for what has few interactions or none.

An item's features give it a predicted row of V, and its nearest neighbours by tf-idf cosine, C.
In the terms of item_item/score.py, the item i with n_i users gets::

    S_i += share(n_i) exposure (x V diag(...) predicted_i + neighbors sum_j x_j C_ij)

`share` is 1 for a cold item, which nobody has, and falls as users arrive. `exposure` scales the
whole content score, and so decides how often cold items are listed. `neighbors` weighs C against
the regression. features/content_fit.py chooses both. The two terms have the same form as those of
S, so they are added to V and R, and scoring needs no other code.

A user's features act as a few pseudo-items in their history. The row of V for those is predicted
from the features by a regression. They fade by the same `share`.
"""

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.space import TOKEN_KINDS
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.score import Content, Profiles
from bsvd_dask.item_item.weights import Weighting
from bsvd_dask.kernels.cpu.gram import NO_ENTRY, keep_largest_cooccurrences, unpack_largest
from bsvd_dask.kernels.cpu.sorting import bincount

_FADING_COUNT = 4  # with so many interactions, the features keep a quarter of their weight
_MAX_USERS_FOR_NEIGHBORS = 32  # an item with more users gets no content neighbours
_MAX_NEIGHBORS, _FEWEST_NEIGHBORS = 64, 8
_MAX_ENTRIES = 2**23  # of C, unless that leaves an item too few
_MIN_PRODUCTS, _PRODUCTS_PER_ITEM = 2**24, 256  # the budget of the search for neighbours
_IMPORTANCE_FLOOR = 0.002  # is added to each group's explained variance
_PSEUDO_ITEMS = 4  # that the features of a user without a history are worth


def content_shares(features: CSR, counts: np.ndarray) -> np.ndarray:
    """Return `share` for each row of `features`, given its number of interactions in `counts`.

    A row without features gets 0.
    """
    shares = (_FADING_COUNT / (_FADING_COUNT + counts)) ** 2
    return np.where(features.counts > 0, shares, 0).astype(np.float32)


def _searched_features(features: SideFeatures) -> CSR:
    """Return the tokens by which items are compared, each group scaled by its importance.

    A token that m items have costs m^2 products, so the commonest tokens are dropped until the
    search fits its budget. Little is lost, since the regression learns common tokens best.
    """
    matrix, space = features.matrix, features.space
    is_token = [group.kind in TOKEN_KINDS for group in space.groups]
    importance = (features.lists.explained + _IMPORTANCE_FLOOR) * is_token
    scales = np.sqrt(importance / max(importance.sum(), _IMPORTANCE_FLOOR))[space.group_of_feature]
    frequencies = bincount(matrix.indices, len(scales)) * (scales > 0)
    ascending = np.sort(frequencies)
    budget = max(_MIN_PRODUCTS, _PRODUCTS_PER_ITEM * len(matrix))
    too_common = ascending[np.square(ascending, dtype=np.float64).cumsum() > budget]
    scales[(frequencies < 2) | (frequencies >= too_common.min(initial=len(matrix) + 1))] = 0
    values = matrix.data * scales.astype(np.float32)[matrix.indices]
    return CSR(matrix.indptr, matrix.indices, values).where(values > 0)


def nearest_by_content(features: SideFeatures, items: np.ndarray) -> CSR:
    """Return the rows of C for `items`: their largest cosines with any other item."""
    searched, n_items = _searched_features(features), len(features.matrix)
    k = int(np.clip(_MAX_ENTRIES // max(len(items), 1), _FEWEST_NEIGHBORS, _MAX_NEIGHBORS))
    best = np.full((len(items), k), NO_ENTRY)
    by_feature = searched.transposed(len(features.space.keys))
    keep_largest_cooccurrences(searched.take(items).triple, items, by_feature.triple, n_items, best)
    return CSR(*unpack_largest(best))


def _add(left: CSR, right: CSR) -> CSR:
    """Return the sum of two square matrices."""
    from scipy.sparse import csr_array

    shape = len(left), len(left)
    total = csr_array(left.triple[::-1], shape) + csr_array(right.triple[::-1], shape)
    return CSR(total.indptr.astype(np.int64), total.indices.astype(np.uint32), total.data)


def _content_links(features: SideFeatures, counts: np.ndarray, weights: np.ndarray) -> CSR:
    """Return the items x items matrix to add to R: `weights[i] * C_ij` at row j and column i."""
    items = np.flatnonzero((weights > 0) & (counts <= _MAX_USERS_FOR_NEIGHBORS))
    nearest = nearest_by_content(features, items)
    nearest.data[:] *= np.repeat(weights[items], nearest.counts)
    own = CSR.join(len(counts), [nearest], [items])
    # An item that nobody has also needs a row, for `similar_items` and for a visitor who has it.
    of_cold = own.take(np.where(counts == 0, np.arange(len(counts)), -1))
    return own.transposed(len(counts)).merged(of_cold)


def item_content(lists: ListModel, features: SideFeatures, counts: np.ndarray) -> Content:
    """Return V and R with the content scores. `counts` are the items' numbers of users."""
    weights, shares = features.weights, content_shares(features.matrix, counts)
    exposure = np.interp(len(counts), weights.catalogue_sizes, weights.exposures)
    predicted = features.lists.predict(features.matrix)
    predicted *= shares[:, None]
    history_vectors = predicted * np.float32(weights.history)
    history_vectors += lists.vectors
    predicted *= np.float32(exposure)
    predicted += lists.vectors
    neighbors = lists.neighbors
    if weights.neighbors:
        scale = np.float32(exposure * weights.neighbors / lists.settings.sparse)
        neighbors = _add(neighbors, _content_links(features, counts, shares * scale))
    return Content(predicted, history_vectors, neighbors, counts > 0)


def with_user_features(profiles: Profiles, features: SideFeatures, rows: np.ndarray) -> Profiles:
    """Return the `profiles` of the users at `rows`, with what their features add."""
    if features.lists.is_constant:
        return profiles
    own = features.matrix.take(rows)
    added = _PSEUDO_ITEMS * content_shares(own, profiles.histories.counts)
    projections = profiles.projections + added[:, None] * features.lists.predict(own)
    evidence = profiles.evidence.copy()
    evidence[:, Weighting.ALL] += added
    return profiles._replace(
        projections=projections, evidence=evidence, liking=profiles.liking + added
    )
