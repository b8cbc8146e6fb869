"""Top-N models from `implicit`, tuned on validation pairs, and the NDCG of any lists."""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse
from implicit.als import AlternatingLeastSquares
from implicit.bpr import BayesianPersonalizedRanking
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from threadpoolctl import threadpool_limits


def als(factors, regularization, alpha):
    return lambda: AlternatingLeastSquares(
        factors, regularization, alpha, iterations=10, random_state=0
    )


GRIDS = {
    "ALS, tuned": [als(32, 10, 3), als(128, 30, 5), als(128, 100, 20), als(128, 100, 60)],
    "BPR": [lambda: BayesianPersonalizedRanking(random_state=0)],
    "Item neighbours, tuned": [lambda: CosineRecommender(200), lambda: BM25Recommender(200)],
}


def ndcg(lists, relevant, n):
    """The mean over the users of `relevant`. `lists` has the columns user, item and rank."""
    hits = lists.merge(relevant[["user", "item"]])
    found = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum()
    sizes = relevant.user.value_counts()
    ideal = np.cumsum(1 / np.log2(np.arange(2, n + 2)))[sizes.clip(upper=n) - 1]
    return (found.reindex(sizes.index, fill_value=0) / ideal).mean()


def to_matrix(pairs, users, items):
    """Distinct `pairs` as a matrix of ones, over the indexes `users` and `items`."""
    positions = users.get_indexer(pairs.user), items.get_indexer(pairs.item)
    shape = len(users), len(items)
    return scipy.sparse.csr_matrix((np.ones(len(pairs), "f4"), positions), shape)


def peer_ndcg(make, learnt, seen, relevant, n):
    """Fit a peer to the pairs `learnt`, and score its lists of the items that are not `seen`."""
    users, items = pd.Index(seen.user.unique()), pd.Index(seen.item.unique())
    relevant = relevant[relevant.user.isin(users)]
    rows = users.get_indexer(relevant.user.unique())
    with threadpool_limits(1, "blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its own conversions between sparse formats
        peer = make()
        peer.fit(to_matrix(learnt, users, items), show_progress=False)
        listed, scores = peer.recommend(rows, to_matrix(seen, users, items)[rows], n)
    owners, ranks = np.nonzero((scores > -1e30) & (listed >= 0))
    lists = {"user": users[rows[owners]], "item": items[listed[owners, ranks]], "rank": ranks + 1}
    return ndcg(pd.DataFrame(lists), relevant, n)


def tuned_ndcg(grid, learnt, seen, relevant, n):
    """`peer_ndcg` of the settings in `grid` that do best on a tenth of `learnt`."""
    if len(grid) > 1:
        held = learnt.sample(frac=0.1, random_state=0)
        rest, still_seen = learnt.drop(held.index), seen.drop(held.index)
        held = held[held.user.isin(held.user.unique()[:3000])]
        grid = [max(grid, key=lambda make: peer_ndcg(make, rest, still_seen, held, n))]
    return peer_ndcg(grid[0], learnt, seen, relevant, n)
