"""What a model is asked to score."""

from typing import Literal, NamedTuple, TypeAlias

# What a list is for. "ahead" is the coming weeks, and "next" the user's very next event. "timeless"
# is any time within the log. "unknown" is for a user who has no history.
Horizon: TypeAlias = Literal["ahead", "next", "timeless", "unknown"]


class ScoreSpec(NamedTuple):
    """Which score some users are to get.

    With `by="rating"` it is the predicted rating. With "blend" it is the list score, to which every
    part of the model adds its terms. An unknown user gets the terms that need no history.
    """

    by: str = "blend"
    known: bool = True  # whether the model has seen the users
    seconds: float | None = None  # the time for which to score, if biases vary with time
    popularity: float = 0.0  # from -1 for the long tail to 1 for the head of the catalogue
    horizon: Horizon = "ahead"
    repeats: bool = False  # whether it ranks the items that a user has seen beside the others
