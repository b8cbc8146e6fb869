"""A fitted model: ids, counts, any kept ratings, and parts.

Users and items are addressed by row, their position among the sorted ids. Row -1 is an unknown id.
"""

import sys
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.time_units import POSITIONS, to_seconds
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.options import Reading
from bsvd_dask.kernels.transfer import to_host
from bsvd_dask.model.drift import Drift
from bsvd_dask.model.marks import Marks
from bsvd_dask.model.part import Part
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.cache import Cache
from bsvd_dask.scores.score import Score
from bsvd_dask.scores.terms import Term

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Side:
    """A model's users, or its items. Every array has one row for each id, in their order."""

    ids: Ids
    counts: np.ndarray  # the number of training ratings
    fitted_counts: np.ndarray | None = None  # `counts` at the last fit; None until they change
    rated: CSR | None = None  # users only: the training ratings, if the model keeps them
    recent_events: CSR | None = None  # beside `rated`, for timed events: see data/event_log.py
    recent_likes: np.ndarray | None = None  # items only, until an update: see data/recent_likes.py
    # Users only; see updates/returning.py. The time, in seconds, from which a user's rows of a
    # history count. It is infinite if none do, and `rated` or else `returned` has their ratings.
    since: np.ndarray | None = None
    returned: CSR | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """The ids as users see them."""
        return self.ids.to_numpy()

    @cached_property
    def cache(self) -> Cache:
        """What has been computed for these rows. A changed side starts with an empty one."""
        return Cache()

    @property
    def arrays(self) -> dict[str, np.ndarray | CSR]:
        """The fields that hold an array or a CSR matrix, by name."""
        return {k: v for k, v in self.__getstate__().items() if isinstance(v, np.ndarray | CSR)}

    def with_fitted_counts(self) -> "Side":
        """Return this side with `fitted_counts` set. Call it before `counts` change."""
        return replace(self, fitted_counts=self.counts) if self.fitted_counts is None else self

    def take(self, rows: np.ndarray, ids: Ids) -> "Side":
        """Return a side that has these `rows` under the given `ids`. Row -1 gives zeros."""
        taken: dict[str, Any] = {
            name: array.take(rows) if isinstance(array, CSR) else take_or_zero(array, rows)
            for name, array in self.arrays.items()
        }
        if self.since is not None:
            taken["since"][rows < 0] = -np.inf
        return Side(ids, **taken)

    def of_returned(self, pairs: CSR) -> CSR | None:
        """Return `pairs` with only the rows of users for whom no history counts, if any exist."""
        if self.since is None or not (marked := self.since == np.inf).any():
            return None
        return pairs.mask_rows(marked)

    def __sizeof__(self) -> int:  # Dask schedules by this size
        held = self.ids, *self.arrays.values()
        return sum(getattr(each, "nbytes", None) or sys.getsizeof(each) for each in held)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields, and no cache."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


class EventLog(NamedTuple):
    """What a model of events needs to read more of them."""

    time_unit: float | None = None  # the seconds per unit of the source's times, if it had any
    digests: tuple[str, ...] = ()  # of the latest files that `update` took
    folded: tuple[str, ...] = ()  # of the latest untimed batches that only `fold_in` took
    types: EventTypes = EventTypes()

    @property
    def positions(self) -> bool:
        """Whether the times only give the order of each user's events."""
        return self.time_unit == POSITIONS


class Forgotten(NamedTuple):
    """How a model recognises a forgotten user who returns, where times cannot tell."""

    salt: str
    hashes: np.ndarray  # uint64, ascending


@dataclass(frozen=True)
class Model:
    """What a fit leaves. It is immutable.

    A part is found by its class: `model[Factors]`, `model.get(Factors)` and `Factors in model`.
    """

    users: Side
    items: Side
    method: str  # the name of the method that fitted it
    # By their `order`. The first is `Factors` or, for events, `ListModel`.
    parts: tuple[Part, ...] = ()
    events: EventLog | None = None  # set if its input is read as events, which add up
    reading: Reading | None = None  # how the training source was read, if that is known
    drift: Drift = field(default_factory=Drift)
    marks: Marks | None = None  # the pairs of `mark_seen`
    forgotten: Forgotten | None = None

    def __sizeof__(self) -> int:
        return sum(each.__sizeof__() for each in (*self.sides, *self.parts))

    @property
    def sides(self) -> tuple[Side, Side]:
        """The users (axis 0) and the items (axis 1)."""
        return self.users, self.items

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users.ids), len(self.items.ids)

    @property
    def is_blank(self) -> bool:
        """Whether it has no ratings or events, and so goes by features alone."""
        return not self.users.counts.any()

    def rows_of(self, ids: tuple[Ids, Ids]) -> list[np.ndarray]:
        """Return the rows of some users, and those of some items. An unknown id gets -1."""
        return [side.ids.locate(own.values) for side, own in zip(self.sides, ids, strict=True)]

    def with_side(self, axis: int, side: Side) -> "Model":
        """Return this model with other users (axis 0) or items (axis 1)."""
        return replace(self, items=side) if axis else replace(self, users=side)

    def with_marks(self, added: Marks | None) -> "Model":
        """Return this model with more pairs that count as seen."""
        if added is not None and self.marks is not None:
            added = self.marks.merged(added, (self.users.ids, self.items.ids))
        return replace(self, marks=added or self.marks)

    @cached_property
    def known_marks(self) -> Marks | None:
        """The marks of the items that the model has, with their rows as columns."""
        return self.marks and self.marks.among(self.items.ids)

    # Parts

    def get(self, kind: type[Kind]) -> Kind | None:
        """Return the part that is an instance of `kind`, or None if there is none."""
        for part in self.parts:
            if isinstance(part, kind):
                return part
        return None

    def __getitem__(self, kind: type[Kind]) -> Kind:
        if (part := self.get(kind)) is None:
            raise KeyError(f"This model has no {kind.__name__}.")
        return part

    def __contains__(self, kind: type) -> bool:
        return self.get(kind) is not None

    def _with_parts(self, parts: list[Part], *, same_items: bool = False) -> "Model":
        ordered = tuple(sorted(parts, key=lambda part: (part.order, part.name)))
        items = self.items if same_items else replace(self.items)
        return replace(self, parts=ordered, users=replace(self.users), items=items)

    def with_part(self, part: Part, *, same_items: bool = False) -> "Model":
        """Return this model with `part`, in place of any of the same name.

        What the sides have cached is dropped. Pass `same_items` if the items' side of every term is
        as it was, so that their indexes stay.
        """
        others = [each for each in self.parts if each.name != part.name]
        return self._with_parts([*others, part], same_items=same_items)

    def without_part(self, kind: type[Part]) -> "Model":
        """Return this model without any part of this `kind`."""
        return self._with_parts([part for part in self.parts if not isinstance(part, kind)])

    # Scores

    @property
    def can_blend(self) -> bool:
        """Whether lists can go by more than the predicted rating."""
        return any(part.ranks for part in self.parts)

    def score(self, spec: ScoreSpec, users: np.ndarray, histories: CSR) -> Score:
        """Return the score of the users at the rows `users`. `histories` has a row for each.

        It has the terms of all parts or, for `by="rating"`, of the first alone.
        """
        parts = self.parts if spec.by == "blend" else self.parts[:1]
        terms: list[Term] = []
        for part in parts:
            terms += part.terms(
                self, spec, users, histories if part.runs_on_gpu else to_host(histories)
            )
        shape, varies = (len(users), self.shape[1]), spec.seconds is not None
        return Score(terms, shape, self.cache_for(spec), offsets_vary=varies)

    def cache_for(self, spec: ScoreSpec) -> Cache:
        """Return the cache of what has been computed from the items for scores like `spec`."""
        return self.items.cache.variant(spec.popularity).get(spec._replace(seconds=None), Cache)

    # Ratings and their times

    @property
    def event_types(self) -> EventTypes | None:
        """What the model's events mean, or None for a model of ratings."""
        return None if self.events is None else self.events.types

    def excluded(self, histories: CSR, *, exclude_seen: bool) -> CSR:
        """Return the pairs of `histories` that lists leave out, without times and types."""
        if self.events is not None:
            return self.events.types.excluded(histories, exclude_seen=exclude_seen)
        return CSR(*histories.triple) if exclude_seen else CSR.empty(len(histories))

    @cached_property
    def without_ratings(self) -> "Model":
        """This model without its training ratings and marks, as workers get it."""
        return replace(self, users=replace(self.users, rated=None, recent_events=None), marks=None)

    def without_histories(self) -> "Model":
        """Return this model as it is saved without its ratings. It is still personal data."""
        model = self.without_ratings
        if (rated := self.users.rated) is not None:
            model = model.with_side(0, replace(model.users, returned=self.users.of_returned(rated)))
        return model._with_parts([part.without_histories() for part in self.parts])

    @property
    def time_unit(self) -> float | None:
        """The seconds per unit of a source's numeric times, or None if the model uses no times."""
        if self.events is not None:
            return self.events.time_unit
        return next((part.time_unit for part in self.parts if part.time_unit is not None), None)

    def seconds(self, times: np.ndarray | None) -> np.ndarray | None:
        """Convert a source's times to seconds. None if there are none, or the model uses none."""
        if times is None or self.time_unit is None:
            return None
        return to_seconds(times, self.time_unit)
