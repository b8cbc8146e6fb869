"""The learnt weights of the list model's terms. score.py has the equations."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bsvd_dask.model.score_spec import Horizon


class Weighting(IntEnum):
    """The ways to weigh the items of a history. All start from the items' confidence weights."""

    ALL = 0  # as they are
    FREQUENT = 1  # to the fourth power, which favours what the user takes often
    FADING = 2  # fading with each later basket
    LAST = 3  # only the last basket
    YOUNG = 4  # fading with age
    UNSEEN = 5  # likewise, and only what does not count as seen, such as views without a purchase


class Matrix(IntEnum):
    """The item-item matrices that a weighted history is multiplied by."""

    LOW_RANK = 0  # V diag((e / e_last)^spectrum) V'
    FLAT = 1  # V V'. Mixing it with the first has the effect of another `spectrum`
    NEIGHBORS = 2  # R
    TRANSITIONS = 3  # F
    BACKWARD = 4  # F', since a visit may go back and forth
    IDENTITY = 5  # for repeats
    REPEAT_RATES = 6  # a diagonal matrix of how often each item is taken again


class Audience(IntEnum):
    """For whom a term of popularity counts."""

    EVERYONE = 0
    SHORT_HISTORY = 1  # by 1 / (1 + the sum of the history's positive confidence weights)
    ACTIVE = 2  # by how recent the user's latest event is


# Each item has up to this many kinds of popularity: over all time, and under each of its trends.
N_POPULARITIES = 5
# The option `popularity` of 1 adds this to the exponent of an item's number of users. With a much
# lower exponent, everybody would get the same rare items.
_EXPONENT_RANGE = 0.4
# The option `popularity` of -1 leaves this share of the terms of popularity. It is above 0, so that
# a user without a history still gets a meaningful order.
_LEAST_POPULARITY = 0.1


class Weights(NamedTuple):
    """One weight for each term of a score, and the exponents of the items' scales."""

    personal: np.ndarray  # (`Weighting`, `Matrix`)
    popular: np.ndarray  # (`N_POPULARITIES`, `Audience`)
    rating: np.ndarray  # (2,): of a predicted rating's b_i and p_u . q_i, in standard deviations
    exponents: np.ndarray  # (`N_POPULARITIES`,): of an item's number of users, and of its trends

    @classmethod
    def zeros(cls, dtype: type = np.float32) -> "Weights":
        """Return new arrays of zeros."""
        shapes = (len(Weighting), len(Matrix)), (N_POPULARITIES, len(Audience)), 2, N_POPULARITIES
        return cls(*(np.zeros(shape, dtype) for shape in shapes))

    @classmethod
    def from_vector(cls, vector: np.ndarray) -> "Weights":
        """The inverse of `to_vector`."""
        zeros = cls.zeros()
        pieces = np.split(vector.astype(np.float32), np.cumsum([each.size for each in zeros[:-1]]))
        return cls(*(piece.reshape(each.shape) for piece, each in zip(pieces, zeros, strict=True)))

    def to_vector(self) -> np.ndarray:
        """Return all the numbers in one flat array, in the order of the fields."""
        return np.concatenate([each.ravel() for each in self])

    def steered(self, popularity: float) -> "Weights":
        """Return the weights that move lists towards the long tail (-1) or the head (1)."""
        exponents, popular = self.exponents.copy(), self.popular.copy()
        exponents[0] += _EXPONENT_RANGE * popularity
        popular *= 1 - (1 - _LEAST_POPULARITY) * max(-popularity, 0)
        return self._replace(exponents=exponents, popular=popular)

    def without_trends(self) -> "Weights":
        """Return the weights under which all popularity is that over all time."""
        is_plain = np.arange(N_POPULARITIES) == 0
        popular = is_plain[:, None] * self.popular.sum(axis=0)
        return self._replace(popular=popular, exponents=self.exponents * is_plain)


class ContentWeights(NamedTuple):
    """The weights of the terms that items' features add; see features/content_scores.py."""

    regression: float = 0.0
    neighbors: float = 0.0  # with the gains of the low-rank term
    plain_neighbors: float = 0.0  # with gains that need no events


class Task(NamedTuple):
    """What a set of `Weights` is learnt for."""

    horizon: Horizon = "ahead"
    repeats: bool = False  # whether items that the user has seen may be listed too
