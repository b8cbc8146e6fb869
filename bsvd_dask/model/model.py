"""The fitted arrays, and what they predict."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.kernels.pairs import add_dots
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.timeline import Clock, Timeline, to_seconds
from bsvd_dask.ratings.ids import Ids

BASELINE_RIDGE = 4  # as if each row had this many more ratings at the mean
_FARTHEST = 5  # deviations


def at(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, with zeros for row -1."""
    taken = values.take(rows, axis=0)
    taken[rows < 0] = 0
    return taken


@dataclass(frozen=True)
class Rows:
    """All users or all items, in the order of their ids. Values are in rating units."""

    ids: Ids
    factors: np.ndarray
    bias: np.ndarray
    baseline_bias: np.ndarray
    counts: np.ndarray  # of training ratings
    picks: np.ndarray | None = None  # the ranking vectors of picks.py
    weights: np.ndarray | None = None  # what a rating adds to the other row's anchors; bias last
    periods: np.ndarray | None = None  # the time terms of items
    moments: Lists | None = None  # the time terms of users
    rated: Lists | None = None  # the users' training ratings, if they are kept

    @cached_property
    def labels(self) -> np.ndarray:
        """The ids as users see them."""
        return self.ids.to_numpy()

    @cached_property
    def derived(self) -> dict[Any, Any]:
        """A cache for what is worked out from these rows, such as an index."""
        return {}

    @property
    def parts(self) -> dict[str, Any]:
        """The arrays and lists that these rows have, by name."""
        named = ((field.name, getattr(self, field.name)) for field in fields(self)[1:])
        return {name: part for name, part in named if part is not None}

    def take(self, rows: np.ndarray, ids: Ids) -> "Rows":
        """Some of these rows under `ids`. Row -1 is blank."""
        taken: dict[str, Any] = {
            name: part.take(rows) if isinstance(part, Lists) else at(part, rows)
            for name, part in self.parts.items()
        }
        return Rows(ids, **taken)

    def __sizeof__(self) -> int:  # how Dask weighs an object
        parts = self.ids, *self.parts.values()
        return sum(getattr(part, "nbytes", None) or sys.getsizeof(part) for part in parts)

    def __getstate__(self) -> dict[str, Any]:
        return {"ids": self.ids} | self.parts


class Units(NamedTuple):
    """The ratings' mean and deviation, and the range into which a rating is pulled for learning."""

    mean: float
    scale: float
    least: float
    most: float

    @classmethod
    def of(cls, mean: float, scale: float, fences: tuple[float, float]) -> "Units":
        """New ratings may lie somewhat beyond all that training saw."""
        reach = _FARTHEST * scale
        return cls(mean, scale, min(fences[0], mean - reach), max(fences[1], mean + reach))

    def pulled_in(self, values: np.ndarray) -> np.ndarray:
        return values.clip(np.float32(self.least), np.float32(self.most))


class Ridge(NamedTuple):
    """The penalty under which training left one side's rows, for ratings of deviation 1.

    A row with n ratings pays `per_row + per_rating * n` for each squared unit away from its
    anchor: the sum of the other side's `weights` over its ratings, times `n ** -power`.
    Without weights the anchor is `centre`, or zero.
    """

    per_row: float = 3.25
    per_rating: float = 0.025
    bias_per_row: float = 3.25
    bias_per_rating: float = 0
    power: float = 1
    has_bias: bool = True
    settled: bool = False  # whether training ends near the least of errors and penalty
    centre: Sequence[float] = ()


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
    ridges: tuple[Ridge, Ridge] = (Ridge(), Ridge())
    strengths: tuple[float, ...] | None = None  # the squared singular values behind `picks`
    clock: Clock | None = None  # for time terms
    fences: tuple[float, float] | None = None  # to which training pulled ratings in

    def __sizeof__(self) -> int:
        return self.users.__sizeof__() + self.items.__sizeof__()

    @property
    def sides(self) -> tuple[Rows, Rows]:
        return self.users, self.items

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users.ids), len(self.items.ids)

    @property
    def units(self) -> Units:
        return Units.of(self.mean, self.scale, self.fences or self.bounds)

    def changed(self, axis: int, **parts: Any) -> "Model":
        """This model with other `parts` in the rows of one side."""
        rows = replace(self.sides[axis], **parts)
        return replace(self, items=rows) if axis else replace(self, users=rows)

    @cached_property
    def lean(self) -> "Model":
        """This model without its ratings, as workers get it."""
        return self.changed(0, rated=None)

    @property
    def timeline(self) -> Timeline | None:
        if self.clock is None or self.users.moments is None or self.items.periods is None:
            return None
        return Timeline(self.clock, self.users.moments, self.items.periods)

    def with_timeline(self, timeline: Timeline) -> "Model":
        """This model with other time terms."""
        model = self.changed(0, moments=timeline.moments).changed(1, periods=timeline.periods)
        return replace(model, clock=timeline.clock)

    def time_terms(self, axis: int, rows: np.ndarray, seconds: np.ndarray | None) -> Any:
        """What time adds for the rows of one side, if anything."""
        return 0.0 if (timeline := self.timeline) is None else timeline.terms(axis, rows, seconds)

    def seconds(self, times: np.ndarray | None = None) -> np.ndarray | None:
        """A source's times as seconds, if there are any and they matter."""
        return None if times is None or self.clock is None else to_seconds(times, self.clock.unit)

    def predict(
        self, users: np.ndarray, items: np.ndarray, seconds: np.ndarray | None = None
    ) -> np.ndarray:
        """Clipped predictions for pairs of rows."""
        scores = np.zeros(len(users))
        add_dots(self.users.factors, users, self.items.factors, items, scores)
        if self.most_product is not None:
            scores.clip(0, self.most_product, out=scores)
        scores += self.offset
        for axis, rows in enumerate((users, items)):
            scores += at(self.sides[axis].bias, rows)
            scores += self.time_terms(axis, rows, seconds)
        if not self.centred:
            unknown = np.flatnonzero((users < 0) | (items < 0))
            scores[unknown] = self.baseline(users[unknown], items[unknown])
        return scores.clip(*self.bounds, out=scores)

    def baseline(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The baseline's clipped predictions."""
        scores = np.float64(self.mean) + at(self.users.baseline_bias, users)
        return (scores + at(self.items.baseline_bias, items)).clip(*self.bounds)
