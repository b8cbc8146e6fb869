"""The hyperparameters of the list model, and the options of its fit."""

from typing import Literal, NamedTuple


class Settings(NamedTuple):
    """The hyperparameters in the equations of part.py.

    Those that `Point` in tuning.py names can change without a new SVD, and are tuned. A new field
    also needs a name in storage.py, which must go on reading files that lack it.
    """

    spectrum: float = 0.35  # the exponent of the eigenvalues in S
    sparse: float = 1.0  # the weight of x R in S
    popularity: float = 0.2  # the exponent of n_i in S
    trend: float = 0.0  # the exponent of trend_i in S
    trend_half_life: float | None = None  # in seconds: what counts as recent in `ListModel.trend`
    fallback: float = 0.0  # from 0 to 1: how far every list leans towards the most liked items
    user_power: float = 0.2  # the exponent of n_u in B
    item_power: float = 0.3  # the exponent of n_i in B and x
    cold_start: float = 0.8  # the `popularity_weight` of a user without a history
    rating_weight: float = 0.7  # in the blend, of the predicted rating in standard deviations


class ListOptions(NamedTuple):
    """The options that the fit was given. They are kept so that an update can refit with them."""

    rank: int = 128
    n_neighbors: int | None = None  # None lets each fit choose
    half_life: float | Literal["auto"] | None = "auto"  # in seconds. None ignores all times
    seed: int = 0
