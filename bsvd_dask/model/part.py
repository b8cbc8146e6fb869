"""`Part`: all that the rest of the package asks of a part of a model, and the parts by name.

Scoring, updates and the model file call these members on every part that a model has.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive, Json
from bsvd_dask.model import file_names as names
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.terms import Term

if TYPE_CHECKING:
    from bsvd_dask.data.user_matrix import UserMatrix
    from bsvd_dask.model.change import Addition, Change, History
    from bsvd_dask.model.model import Model


class Stored(NamedTuple):
    """What a part puts into a model file, by the names that it has there."""

    header: dict[str, Json]
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Part(ABC):
    """Something that a model has learnt, and that adds terms to its scores. It is immutable.

    Subclass it as a frozen dataclass, set `name`, write `fit` and `terms`, and pass the class to
    `register`. Every other member has a default. By those, the fields are arrays or JSON values,
    and the part is fitted anew whenever a rating changes. If its arrays can reveal one user's
    ratings, also write `without_histories`.
    """

    name: ClassVar[str]
    # For users and for items, the fields that are arrays with a row for each.
    row_arrays: ClassVar[tuple[tuple[str, ...], tuple[str, ...]]] = (), ()
    # A part comes after those that it is learnt from. The package's own have 0 to 2.
    order: ClassVar[int] = 100
    learnt_from: ClassVar[tuple[str, ...]] = ()  # It is fitted anew when one of these parts is.
    ranks: ClassVar[bool] = True  # whether its terms are reason enough to rank by the blend
    runs_on_gpu: ClassVar[bool] = False  # whether `terms` can take histories of CuPy arrays

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields, so that no cached value is pickled."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __sizeof__(self) -> int:  # Dask schedules by this size
        values = self.__getstate__().values()
        return sum(getattr(value, "nbytes", None) or sys.getsizeof(value) for value in values)

    @classmethod
    def fit(cls, model: "Model", ratings: "Callable[[], UserMatrix]") -> Self | None:
        """Return this part for a model that has just been fitted, or None if it gets none.

        Calling `ratings` gives all the model's ratings or events, in its numbering. The package's
        own parts keep this default, since they are made in the course of the fit. This is called
        for every fit, and gets none of the estimator's parameters.
        """
        return None

    # Scores

    @abstractmethod
    def terms(
        self, model: "Model", spec: ScoreSpec, users: np.ndarray, histories: CSR
    ) -> Sequence[Term]:
        """Return what this part adds to the scores of the rows `users`, who have `histories`.

        A row of `histories` is in the order of the items, and has times only for kept or given
        events. The list model's terms have a root mean square of about 1 over the items.

        The items' side of each term must not depend on the users, because it is indexed only once.
        Give unknown users (see `ScoreSpec.known`) only `Offsets`.
        """

    @property
    def time_unit(self) -> float | None:
        """The seconds per unit of a source's numeric times, if this part needs times to be read."""
        return None

    # Changes. The `model` has its final ids and counts, and the earlier parts have had their turn.

    def renumbered(self, axis: int, old_rows: np.ndarray) -> Self:
        """Return this part for other users (axis 0) or items.

        Row r is the one that was `old_rows[r]`, or a new one without ratings if that is -1.
        """
        moved: dict[str, Any] = {
            name: take_or_zero(getattr(self, name), old_rows) for name in self.row_arrays[axis]
        }
        return replace(self, **moved) if moved else self

    def refit_reason(self, model: "Model", change: "Change | None") -> str | None:
        """Say why this part must be fitted anew, or return None if `update` will do.

        `change` is None if no rating has changed, or if the ratings are not at hand.
        """
        return None if change is None else "ratings have changed"

    def update(self, model: "Model", change: "Change") -> "Model":
        """Return `model` once this part has learnt a change for which it needs no refit."""
        return model

    def refit(self, model: "Model", change: "Change | None", history: "History") -> "Model":
        """Return `model` with this part fitted anew. Without a `change`, it stays as it is."""
        if change is None:
            return model
        fitted = self.fit(model, lambda: change.by_user)
        return model.without_part(type(self)) if fitted is None else model.with_part(fitted)

    def fold_in(self, model: "Model", addition: "Addition") -> "Model":
        """Return `model` once this part has learnt some new rows. No other row may change."""
        return model

    def fold_in_visitor(self, model: "Model", ratings: CSR) -> "Model":
        """Return `model`, whose only user is new, once this part has learnt their `ratings`."""
        return model

    # The model file

    def without_histories(self) -> Self:
        """Return this part without the arrays that come from one user's ratings alone."""
        return self

    def stored(self) -> Stored:
        """Return what the file holds of this part."""
        key, values = names.PART_PREFIX + self.name, self.__getstate__()
        arrays = {name: v for name, v in values.items() if isinstance(v, np.ndarray)}
        others = {name: v for name, v in values.items() if name not in arrays}
        others |= {name: v.item() for name, v in others.items() if isinstance(v, np.generic)}
        return Stored({key: others}, {f"{key}.{name}": array for name, array in arrays.items()})

    @classmethod
    def placeholder(cls, model: "Model") -> Stored:
        """Return what the format requires of a `model` that lacks this part."""
        return Stored({}, {})

    @classmethod
    def read(cls, archive: Archive, model: "Model") -> Self | None:
        """The inverse of `stored`, or None if the file lacks this part.

        `model` has the parts that come earlier. The kernels check no bounds, so this raises a
        `ValueError` for arrays that do not fit together.
        """
        if (values := archive.header.get(key := names.PART_PREFIX + cls.name)) is None:
            return None
        own = [name for name in archive.names() if name.startswith(f"{key}.")]
        arrays = {name.removeprefix(f"{key}."): archive.array(name) for name in own}
        for n_rows, per_row in zip(model.shape, cls.row_arrays, strict=True):
            if any(arrays[name].shape[:1] != (n_rows,) for name in per_row):
                raise ValueError(f"the arrays of its part {cls.name!r} have the wrong shape")
        return cls(**values, **arrays)


PartClass = TypeVar("PartClass", bound=type[Part])

PARTS: dict[str, type[Part]] = {}


def register(part: PartClass) -> PartClass:
    """Offer a `Part` class to every later fit, and let files have it. Usable as a decorator."""
    PARTS[part.name] = part
    return part


def registered_parts() -> list[type[Part]]:
    """Return the registered classes, in the order that a model has its parts."""
    return sorted(PARTS.values(), key=lambda part: (part.order, part.name))
