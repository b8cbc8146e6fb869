"""Example data: the MovieLens data sets, and generators of synthetic ratings and events."""

from bsvd_dask.datasets.movielens import fetch_movielens
from bsvd_dask.datasets.shop import make_events
from bsvd_dask.datasets.synthetic import SHAPES, make_ratings

__all__ = ["SHAPES", "fetch_movielens", "make_events", "make_ratings"]
