"""The kinds of argument that the public methods take, and their conversion."""

import os
from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa

from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings, as_ratings

# Anything that `read_ratings` takes, its result, or the result of `to_blocks`. The types come
# from libraries that need not be installed, so they are told apart at run time.
RatingsLike: TypeAlias = object
# One id, or a sequence, array or Series of ids.
IdsLike: TypeAlias = object
# A local path or an fsspec URL.
PathLike: TypeAlias = str | os.PathLike[str]
# Where a table of results goes: to a path, or to a function that is called with each piece of it.
Destination: TypeAlias = PathLike | Callable[[pa.Table], object]


def ratings_of(X: RatingsLike, y: object = None) -> Ratings:
    """Return `X` as `Ratings`. With `y`, `X` holds only the ids and `y` holds the ratings."""
    return as_ratings(X.ratings if isinstance(X, Blocks) else X, y)


def optional_ratings(X: RatingsLike | None) -> Ratings | None:
    """Return `X` as `Ratings`, or None if it is None."""
    return None if X is None else ratings_of(X)
