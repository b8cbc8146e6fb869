"""What a model's parts are told when its ratings change."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.model.model import Model

if TYPE_CHECKING:
    from bsvd_dask.data.ratings import Ratings
    from bsvd_dask.data.user_matrix import UserMatrix
    from bsvd_dask.engine.runner import Runner


class Change(NamedTuple):
    """An update of ratings, which the parts have yet to learn."""

    before: Model  # Its arrays must stay as they are.
    by_user: "UserMatrix"  # all the ratings after the change
    reread: "Callable[[Runner], UserMatrix]"  # makes `by_user` again, for another runner
    # For each row, the number of its ratings that are new, changed or gone since it was solved.
    per_user: np.ndarray
    per_item: np.ndarray
    size: float  # what it adds to `Drift.changed`
    # Gives the single events of the pairs that have several, as far as they are known.
    repeated: "Callable[[], UserMatrix | None]"


class History(NamedTuple):
    """How to reach the ratings of a model that keeps none. They include the latest change."""

    ratings: "Ratings | None"  # None if the model keeps them, or the caller did not pass them
    runner: "Runner"


class Addition(NamedTuple):
    """The ratings of new users and items, which the parts have yet to fold in."""

    before: Model  # Its arrays must stay as they are.
    by_user: CSR  # only the new ratings, with a row for each of the model's users
    new_rows: tuple[np.ndarray, np.ndarray]  # the users and the items that had no ratings
    runner: "Runner"
