"""The fixed hyperparameters of the list model, and the options of its fit."""

from typing import Literal, NamedTuple


class Settings(NamedTuple):
    """The constants in the equations of score.py. A model keeps those that it was fitted with."""

    spectrum: float = 0.35  # the exponent of the eigenvalues
    sparse: float = 1.0  # the weight of x R that the estimate of a user's gain assumes
    user_power: float = 0.2  # the exponent of n_u in B
    item_power: float = 0.3  # the exponent of n_i in B and x
    # A history of nothing but dislikes gets this much less popularity than an empty one, so that it
    # can push a best-seller out of the list. Hold-outs have too few of those to learn it from.
    dislike_discount: float = 0.7


class ListFitOptions(NamedTuple):
    """The options that the fit was given. They are kept so that an update can refit with them."""

    rank: int = 128
    n_neighbors: int | None = None  # None lets each fit choose
    half_life: float | Literal["auto"] | None = "auto"  # in seconds. None ignores all times
    seed: int = 0
