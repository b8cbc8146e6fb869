"""The fitted arrays, and what they predict."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bsvd_dask.kernels.pairs import add_dots
from bsvd_dask.ratings.ids import Ids


@dataclass(frozen=True)
class Rows:
    """All users or all items, in the order of their ids. Values are in rating units."""

    ids: Ids
    factors: np.ndarray
    bias: np.ndarray
    baseline_bias: np.ndarray
    counts: np.ndarray  # of training ratings

    @cached_property
    def labels(self) -> np.ndarray:
        """The ids as users see them."""
        return self.ids.to_numpy()

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.ids.__sizeof__() + self.factors.nbytes + 4 * self.bias.nbytes


def _at(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(rows >= 0, values[rows], 0).astype(np.float64)


@dataclass(frozen=True)
class Model:
    """A biased SVD, and the bias-only baseline of the same ratings. Row -1 is an unknown id."""

    users: Rows
    items: Rows
    offset: float  # what every prediction starts from
    mean: float  # of the training ratings
    scale: float  # their standard deviation
    bounds: tuple[float, float]
    centred: bool = True  # whether the offset and one side's bias make a prediction by themselves
    most_product: float | None = None  # if set, the product is clipped to between 0 and this

    def __sizeof__(self) -> int:
        return self.users.__sizeof__() + self.items.__sizeof__()

    def predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Clipped predictions for pairs of rows."""
        scores = np.zeros(len(users))
        add_dots(self.users.factors, users, self.items.factors, items, scores)
        if self.most_product is not None:
            scores.clip(0, self.most_product, out=scores)
        scores += self.offset + _at(self.users.bias, users) + _at(self.items.bias, items)
        if not self.centred:
            unknown = np.flatnonzero((users < 0) | (items < 0))
            scores[unknown] = self.baseline(users[unknown], items[unknown])
        return scores.clip(*self.bounds, out=scores)

    def baseline(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The baseline's clipped predictions."""
        biases = _at(self.users.baseline_bias, users) + _at(self.items.baseline_bias, items)
        return (self.mean + biases).clip(*self.bounds)
