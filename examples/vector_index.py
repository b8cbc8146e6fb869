"""Two-stage lists: fetch candidates from a faiss index, and re-rank them with the full model.

bsvd export model.bsvd --lists --out lists.npz
python examples/vector_index.py model.bsvd lists.npz
"""

import sys

import faiss
import numpy as np
import pandas as pd

from bsvd_dask import Recommender


def column_scales(export):
    """The size of each column of the users. Moved to the items, it makes their distances matter."""
    return np.sqrt((export["user_vectors"] ** 2).mean(axis=0)).clip(1e-9).astype(np.float32)


def build_index(export):
    """An HNSW graph of the items.

    HNSW misses much if it searches by inner product. So one more coordinate makes all vectors
    equally long, and the nearest one then has the greatest product (Bachrach and others 2014).
    """
    vectors = export["item_vectors"] * column_scales(export)
    squares = (vectors**2).sum(axis=1)
    index = faiss.IndexHNSWFlat(vectors.shape[1] + 1, 32)
    index.add(np.column_stack([vectors, np.sqrt(squares.max() - squares)]))
    return index


def fetch_candidates(index, export, n_candidates=200):
    """Pairs of each user and the unseen items with the best dense scores."""
    queries = export["user_vectors"].astype(np.float32) / column_scales(export)
    queries = np.pad(queries, [(0, 0), (0, 1)])
    seen_items = np.split(export["seen_indices"], export["seen_indptr"][1:-1])
    found = []
    for query, seen in zip(queries, seen_items, strict=True):
        k = n_candidates + len(seen)
        _, (rows,) = index.search(query[None], k, params=faiss.SearchParametersHNSW(efSearch=k))
        found.append(rows[(rows >= 0) & ~np.isin(rows, seen)][:n_candidates])
    users = np.repeat(export["user_ids"], [len(rows) for rows in found])
    return pd.DataFrame({"user": users, "item": export["item_ids"][np.concatenate(found)]})


if __name__ == "__main__":
    model, export = Recommender.load(sys.argv[1]), np.load(sys.argv[2])
    lists = model.rerank(fetch_candidates(build_index(export), export), n=10)
    lists.to_csv(sys.stdout, index=False)
