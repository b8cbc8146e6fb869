"""Two-stage lists: fetch candidates from a faiss index, and re-rank them with the full model.

bsvd export model.bsvd --lists --out lists.npz
python examples/vector_index.py model.bsvd lists.npz
"""

import sys

import faiss
import numpy as np
import pandas as pd

from bsvd_dask import Recommender


def build_index(export):
    """An HNSW graph for approximate maximum inner product search."""
    vectors = export["item_vectors"]
    index = faiss.IndexHNSWFlat(vectors.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    index.add(vectors)
    return index


def fetch_candidates(index, export, n_candidates=200):
    """Pairs of each user and the unseen items with the best dense scores."""
    queries = export["user_vectors"].astype(np.float32)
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
