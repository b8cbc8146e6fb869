"""NDCG@10 of the default lists, beside popularity and `implicit`."""

import numpy as np
import pandas as pd
import scipy.sparse
from common import data_folder, header, real_sets, row
from implicit.als import AlternatingLeastSquares
from implicit.bpr import BayesianPersonalizedRanking
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD

PEERS = {
    "ALS": lambda: AlternatingLeastSquares(random_state=0),
    "ALS, tuned": lambda: AlternatingLeastSquares(32, regularization=10, alpha=3, random_state=0),
    "BPR": lambda: BayesianPersonalizedRanking(random_state=0),
}


def ndcg(lists, liked):
    """`lists` has user, item and rank. Each user of `liked` counts."""
    hits = lists.merge(liked[["user", "item"]])
    found, sizes = (
        (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum(),
        liked.user.value_counts(),
    )
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[sizes.clip(upper=10) - 1]
    return (found.reindex(sizes.index, fill_value=0) / ideal).mean()


def peer_lists(peer, model, train):
    """A peer learns from the liked ratings, and passes over all that a user has rated."""
    pairs = [pd.Index(getattr(model, f"{s}_ids_")).get_indexer(train[s]) for s in ("user", "item")]
    seen = scipy.sparse.csr_matrix((np.ones(len(train), "f4"), pairs))
    liked = scipy.sparse.csr_matrix(((train.rating >= train.rating.mean()).to_numpy("f4"), pairs))
    liked.eliminate_zeros()
    peer.fit(liked, show_progress=False)
    items, scores = peer.recommend(np.arange(seen.shape[0]), seen, 10)
    users, ranks = np.nonzero(scores > -1e30)
    listed = model.user_ids_[users], model.item_ids_[items[users, ranks]], ranks + 1
    return pd.DataFrame(dict(zip(("user", "item", "rank"), listed, strict=True)))


if __name__ == "__main__":
    folder = data_folder(__doc__)
    header("Set", "Blend", "By rating", "Most liked", *PEERS)
    for name, train, test in real_sets(folder):
        model = BlockSVD(verbose=False).fit(train)
        liked = test[(test.rating >= train.rating.mean()) & test.user.isin(model.user_ids_)]
        figures = [ndcg(model.recommend(by=by), liked) for by in ("blend", "rating")]
        figures.append(model.evaluate(test, n=10)["baseline_ndcg"])
        with threadpool_limits(1, "blas"):
            figures += [ndcg(peer_lists(make(), model, train), liked) for make in PEERS.values()]
        row(name, *(f"{figure:#.3g}" for figure in figures))
