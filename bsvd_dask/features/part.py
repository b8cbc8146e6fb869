"""The part that comes from features of users and items.

It is a prior on the factors and biases (side.py), and it gives the list model its terms of content
(content_scores.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.side import HasRowPriors
from bsvd_dask.features.content_scores import item_content, with_user_features
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.storage import read_side_features, write_features
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.part import AddsContent, ListModel
from bsvd_dask.item_item.scorer import Content, Profiles
from bsvd_dask.model.change import Change, History
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Part, Stored, register
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.terms import Term

# The feature maps are fitted anew once this share of a side's rated rows has other features.
_MAX_CHANGED_SHARE = 0.1


@register
@dataclass(frozen=True)
class Features(Part, HasRowPriors, AddsContent):
    """The features of the users, of the items or of both, and what was learnt from them."""

    name = "features"
    order = 2
    learnt_from = (ListModel.name,)
    ranks = False
    runs_on_gpu = True

    users: SideFeatures | None = None
    items: SideFeatures | None = None

    @property
    def sides(self) -> tuple[SideFeatures | None, SideFeatures | None]:
        """The features of the users (axis 0) and of the items (axis 1)."""
        return self.users, self.items

    def with_side(self, axis: int, features: SideFeatures | None) -> Self:
        """Return this part with other features for one side."""
        return replace(self, items=features) if axis else replace(self, users=features)

    # Scores

    def terms(
        self, model: Model, spec: ScoreSpec, users: np.ndarray, histories: CSR
    ) -> Sequence[Term]:
        return ()

    def row_prior(self, axis: int) -> SideFeatures | None:
        return self.sides[axis]

    def content_for(self, lists: ListModel, counts: np.ndarray) -> Content | None:
        if lists.confidence.types.weights:  # a few light events must not displace the features
            counts = lists.likes
        return None if self.items is None else item_content(lists, self.items, counts)

    def add_to_profiles(self, profiles: Profiles, users: np.ndarray) -> Profiles:
        return profiles if self.users is None else with_user_features(profiles, self.users, users)

    # Changes

    def renumbered(self, axis: int, old_rows: np.ndarray) -> Self:
        features = self.sides[axis]
        return self.with_side(axis, features and features.take(old_rows))

    def refit_reason(self, model: Model, change: Change | None) -> str | None:
        for features, side in zip(self.sides, model.sides, strict=True):
            if features and features.n_changes > _MAX_CHANGED_SHARE * np.count_nonzero(side.counts):
                return f"the features of {features.n_changes:,} rated ids have changed"
        return None

    def refit(self, model: Model, change: Change | None, history: History) -> Model:
        # What learns is imported on first use, because a fitted model needs no Dask.
        from bsvd_dask.features.update import refit_features

        return refit_features(model, history.ratings, history.runner)

    # The model file

    def stored(self) -> Stored:
        return write_features(self.sides)

    @classmethod
    def read(cls, archive: Archive, model: Model) -> Self | None:
        users, items = (read_side_features(archive, model, axis) for axis in range(2))
        return cls(users, items) if users or items else None


def side_features(model: Model, axis: int) -> SideFeatures | None:
    """Return the features of the model's users (axis 0) or items, if they have any."""
    features = model.get(Features)
    return None if features is None else features.sides[axis]


def in_catalogue(model: Model, axis: int) -> np.ndarray:
    """Mark one side's ids that come from a table of features. They stay even without a rating."""
    if (features := side_features(model, axis)) is None:
        return np.zeros(model.shape[axis], bool)
    marks: np.ndarray = (features.matrix.counts > 0) | (model.sides[axis].counts == 0)
    return marks


def with_side_features(
    model: Model, axis: int, features: SideFeatures | None, rows: np.ndarray, before: Model
) -> Model:
    """Return the model with other `features` for one side, which differ only in `rows`.

    The factors and biases of those rows get the new prior. That happens in place, unless the model
    shares them with `before`.
    """
    if (factors := model.get(Factors)) is not None:
        side = factors.sides[axis].unshared(before[Factors].sides[axis])
        side.change_prior(rows, side_features(model, axis), features)
        model = model.with_part(factors.with_side(axis, side), same_items=axis == 0)
    both = (model.get(Features) or Features()).with_side(axis, features)
    if not any(both.sides):
        return model.without_part(Features)
    return model.with_part(both, same_items=axis == 0)
