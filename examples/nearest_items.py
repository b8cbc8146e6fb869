"""Items like a given one, from exported factors and without bsvd-dask.

bsvd export model.bsvd --side item --out items.parquet
python examples/nearest_items.py items.parquet ITEM
"""

import sys

import pandas as pd
from sklearn.neighbors import NearestNeighbors

items = pd.read_parquet(sys.argv[1]).astype({"id": str}).set_index("id").filter(like="factor_")
index = NearestNeighbors(n_neighbors=6, metric="cosine").fit(items)
distances, rows = index.kneighbors(items.loc[[sys.argv[2]]])
for item, distance in zip(items.index[rows[0, 1:]], distances[0, 1:], strict=True):
    print(f"{item}\t{1 - distance:.3f}")
