"""Train on worker processes, from a Parquet folder that they read themselves."""

import tempfile

import dask.dataframe as dd
from distributed import Client, LocalCluster

from bsvd_dask import BlockSVD, datasets, read_ratings

if __name__ == "__main__":  # the workers import this file too
    # Without this address, the dashboard would listen on every interface.
    cluster = LocalCluster(n_workers=2, dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster), tempfile.TemporaryDirectory() as folder:
        dd.from_pandas(datasets.make_ratings(), npartitions=4).to_parquet(folder)
        train, test = read_ratings(folder).split(test_size=0.2)
        model = BlockSVD().fit(train)
        print(model.evaluate(test))
        print("mean prediction:", model.predict(dd.read_parquet(folder)).mean().compute())
