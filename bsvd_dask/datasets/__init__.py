"""Example data: the MovieLens data sets, and a generator of synthetic ratings."""

from bsvd_dask.datasets.movielens import fetch_movielens
from bsvd_dask.datasets.synthetic import SHAPES, make_ratings

__all__ = ["SHAPES", "fetch_movielens", "make_ratings"]
