"""The part that SGD learns: a matrix factorization with biases (Koren, Bell and Volinsky 2009).

    prediction = clip(offset + b_u + b_i + p_u . q_i + any time-dependent biases)

To the blend it adds b_i and p_u . q_i, each with its weight from the list model's `Weights.rating`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.prior import FactorPrior, FittedSide, estimate_factor_prior
from bsvd_dask.factors.row_values import RatingScale, RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.factors.storage import read_factors, write_factors
from bsvd_dask.factors.time_bias import TimeBias, TimeBinning
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.scorer import z_scores
from bsvd_dask.kernels.cpu.sddmm import add_dots
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.model.change import Addition, Change
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Part, Stored, register
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.terms import Dense, Offsets, Term

FIXED_BASELINE_PENALTY = 4  # Models from before the baseline chose its own penalty have this one.
# Without a list model, an unknown user gets popularity and item bias, both with this weight.
_WEIGHT_WITHOUT_LISTS = 1.25
_SAMPLED_USERS = 1000  # The norm of a typical query is estimated from so many users.


@register
@dataclass(frozen=True)
class Factors(Part):
    """A fitted factorization, and the bias-only baseline of the same ratings."""

    name = "factors"
    order = 0
    runs_on_gpu = True
    ranks = False

    users: FactorSide
    items: FactorSide
    offset: float  # the constant term of every prediction
    mean: float  # of the training ratings
    scale: float  # their standard deviation
    bounds: tuple[float, float]  # the lowest and the highest prediction
    centred: bool = True  # whether the offset and one side's bias make a prediction by themselves
    max_product: float | None = None  # if set, p . q is clipped to between 0 and this
    penalties: tuple[RidgePenalty, RidgePenalty] = (RidgePenalty(), RidgePenalty())
    time_binning: TimeBinning | None = None  # set if biases vary with time
    clip_bounds: tuple[float, float] | None = None  # the range to which training clipped ratings
    train_rmse: float = 0.0  # of the epoch that the model is from
    stored_prior: FactorPrior | None = None  # see `factor_prior`
    # For users and for items: a baseline bias is shrunk as if it had this many more ratings of 0.
    baseline_penalties: tuple[float, float] = (FIXED_BASELINE_PENALTY, FIXED_BASELINE_PENALTY)
    baseline_for_unknown: bool = False  # see `uses_baseline_for_unknown`
    # If set, a known user with an unknown item gets the model's user bias, and not the baseline's.
    unknown_items_are_rare: bool = False

    @classmethod
    def shown_for(cls, model: Model) -> "Factors":
        """Return the model's factors, for attributes and files that every model must have.

        A model without any is shown with no columns of factors, and with biases of 0.
        """
        if (factors := model.get(Factors)) is not None:
            return factors
        users, items = (
            FactorSide(
                np.empty((n, 0), np.float32),
                np.zeros(n, np.float32),
                np.zeros(n, np.float32),
                side.counts,
            )
            for n, side in zip(model.shape, model.sides, strict=True)
        )
        return cls(users, items, offset=0.0, mean=0.0, scale=1.0, bounds=(0.0, 0.0))

    @property
    def sides(self) -> tuple[FactorSide, FactorSide]:
        """The users (axis 0) and the items (axis 1)."""
        return self.users, self.items

    def with_side(self, axis: int, side: FactorSide) -> Self:
        """Return these factors with other users (axis 0) or items (axis 1)."""
        return replace(self, items=side) if axis else replace(self, users=side)

    @property
    def n_factors(self) -> int:
        return int(self.users.factors.shape[1])

    # The range of the ratings

    @property
    def rating_scale(self) -> RatingScale:
        return RatingScale.of(self.mean, self.scale, self.clip_bounds or self.bounds)

    def count_out_of_range(self, ratings: np.ndarray) -> int:
        """Return how many of `ratings` lie outside the range that the last fit learnt from."""
        low, high = np.array(self.clip_bounds or self.bounds, np.float32)
        return int(np.count_nonzero((ratings < low) | (ratings > high)))

    def with_wider_bounds(self, ratings: np.ndarray) -> Self:
        """Let predictions reach any of the new `ratings` that is not an outlier."""
        ends = np.append(ratings[ratings == self.rating_scale.winsorise(ratings)], self.bounds)
        return replace(
            self,
            bounds=(float(ends.min()), float(ends.max())),
            clip_bounds=self.clip_bounds or self.bounds,  # which go on saying what the fit saw
        )

    # The prior for new and changed rows

    @cached_property
    def factor_prior(self) -> FactorPrior | None:
        """The prior for fold-in and update, or None if they should use training's own penalty."""
        if self.stored_prior is not None or self.penalties[0].converged or not self.n_factors:
            return self.stored_prior
        return self.estimate_factor_prior()

    def estimate_factor_prior(self) -> FactorPrior:
        """Estimate the factors' prior from their present values."""
        sides = [
            FittedSide(side.factors, side.counts, penalty.prior_mean)
            for side, penalty in zip(self.sides, self.penalties, strict=True)
        ]
        return estimate_factor_prior(sides, self.scale, self.train_rmse)

    # Time-dependent biases

    @property
    def time_unit(self) -> float | None:
        return None if self.time_binning is None else self.time_binning.unit

    @property
    def time_bias(self) -> TimeBias | None:
        """The time-dependent biases, if there are any."""
        binning, user_bins = self.time_binning, self.users.time_bins
        if binning is None or user_bins is None or self.items.period_bias is None:
            return None
        return TimeBias(binning, user_bins, self.items.period_bias)

    def with_time_bias(self, time_bias: TimeBias) -> Self:
        """Return these factors with other time-dependent biases."""
        return replace(
            self,
            users=replace(self.users, time_bins=time_bias.user_bins),
            items=replace(self.items, period_bias=time_bias.item_periods),
            time_binning=time_bias.binning,
        )

    def time_terms(
        self, axis: int, rows: np.ndarray, seconds: np.ndarray | None
    ) -> np.ndarray | float:
        """Return the time-dependent bias of one side's `rows`, or 0 if there is none."""
        time_bias = self.time_bias
        return 0.0 if time_bias is None else time_bias.terms(axis, rows, seconds)

    # Predictions and scores

    @property
    def uses_baseline_for_unknown(self) -> bool:
        """Whether a pair with an unknown id gets the baseline's biases in place of the model's.

        The model's own were fitted beside the factors, and predict worse without them. Only centred
        models from bsvd-dask 0.2.0 and before use their own.
        """
        return self.baseline_for_unknown or not self.centred

    def predict(
        self, users: np.ndarray, items: np.ndarray, seconds: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the float64 prediction for each pair of a user row and an item row."""
        scores = np.zeros(len(users))
        add_dots(self.users.factors, users, self.items.factors, items, scores)
        if self.max_product is not None:
            scores.clip(0, self.max_product, out=scores)
        scores += self.offset
        for axis, rows in enumerate((users, items)):
            scores += take_or_zero(self.sides[axis].bias, rows)
        if self.uses_baseline_for_unknown:
            is_unknown = users < 0 if self.unknown_items_are_rare else (users < 0) | (items < 0)
            unknown = np.flatnonzero(is_unknown)
            scores[unknown] = self.baseline(users[unknown], items[unknown])
        for axis, rows in enumerate((users, items)):
            scores += self.time_terms(axis, rows, seconds)
        return scores.clip(*self.bounds, out=scores)

    def baseline(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the bias-only baseline's prediction for each pair of rows."""
        scores = np.float64(self.mean) + take_or_zero(self.users.baseline_bias, users)
        return (scores + take_or_zero(self.items.baseline_bias, items)).clip(*self.bounds)

    @cached_property
    def _typical_norm(self) -> float:
        factors = self.users.factors
        return float(row_norms(factors[:: len(factors) // _SAMPLED_USERS + 1]).mean())

    def _item_biases(self, of_baseline: bool, seconds: float | None) -> np.ndarray:
        bias = self.items.baseline_bias if of_baseline else self.items.bias
        times = None if seconds is None else np.array([seconds])
        return bias + self.time_terms(1, np.arange(len(bias)), times)

    def _constants(self, users: np.ndarray, of_baseline: bool, seconds: float | None) -> np.ndarray:
        constant = np.float64(self.mean if of_baseline else self.offset)
        times = None if seconds is None else np.full(len(users), seconds)
        return constant + take_or_zero(self.users.bias, users) + self.time_terms(0, users, times)

    def terms(
        self, model: Model, spec: ScoreSpec, users: np.ndarray, histories: CSR
    ) -> Sequence[Term]:
        of_baseline, cache = (
            not spec.known and self.uses_baseline_for_unknown,
            model.items.cache,
        )
        compute = partial(self._item_biases, of_baseline, spec.seconds)
        bias = cache.get(("bias", of_baseline), compute) if spec.seconds is None else compute()
        if spec.by == "rating":
            weight, max_product = 1.0, np.inf if self.max_product is None else self.max_product
            offsets = Offsets(bias, constants=self._constants(users, of_baseline, spec.seconds))
        else:
            lists, max_product = model.get(ListModel), np.inf
            both = [_WEIGHT_WITHOUT_LISTS] * 2 if lists is None else lists.weights_for(spec).rating
            bias_weight, weight = (float(each) / self.scale for each in both)
            offsets = Offsets(bias, bias_weight)
        if spec.known:
            queries, norm = (
                self.users.factors[users] * np.float32(weight),
                self._typical_norm * weight,
            )
            return offsets, Dense(queries, self.items.factors, None, norm, max_product=max_product)
        if spec.by == "rating" or ListModel in model:
            return (offsets,)
        counts = self.items.counts
        popularity = cache.get("popularity", lambda: z_scores(counts, counts > 0))
        return offsets, Offsets(popularity, _WEIGHT_WITHOUT_LISTS, is_popularity=True)

    # Changes. What learns is imported on first use, because a fitted model needs no Dask.

    def renumbered(self, axis: int, old_rows: np.ndarray) -> Self:
        return self.with_side(axis, self.sides[axis].take(old_rows))

    def refit_reason(self, model: Model, change: Change | None) -> str | None:
        from bsvd_dask.factors.refit import refit_reason

        return None if change is None else refit_reason(model, change)

    def update(self, model: Model, change: Change) -> Model:
        from bsvd_dask.factors.update import update_factors

        return model.with_part(update_factors(model, change))

    def fold_in(self, model: Model, addition: Addition) -> Model:
        from bsvd_dask.factors.fold_in import fold_in_rows

        same_items = not len(addition.new_rows[1])
        return model.with_part(fold_in_rows(model, addition), same_items=same_items)

    def fold_in_visitor(self, model: Model, ratings: CSR) -> Model:
        from bsvd_dask.factors.fold_in import solve_visitor_in_place

        solve_visitor_in_place(model, ratings)  # no other model has the visitor's row
        return model

    # The model file

    def stored(self) -> Stored:
        return write_factors(self)

    @classmethod
    def placeholder(cls, model: Model) -> Stored:
        return write_factors(cls.shown_for(model))

    @classmethod
    def read(cls, archive: Archive, model: Model) -> Self | None:
        return cls(**read_factors(archive, model)) if model.events is None else None


def with_stored_prior(model: Model) -> Model:
    """Return the model with any `Factors.factor_prior` frozen. Call it before any row changes.

    A prior that was re-estimated from the solved rows would shrink them more at every update.
    """
    factors = model.get(Factors)
    if factors is None or factors.stored_prior is factors.factor_prior:
        return model
    return model.with_part(replace(factors, stored_prior=factors.factor_prior), same_items=True)


def time_binning(model: Model) -> TimeBinning | None:
    """Return how the model's biases vary with time, or None if they do not."""
    factors = model.get(Factors)
    return None if factors is None else factors.time_binning


def lowest_liked(model: Model) -> float:
    """Return the lowest value that counts as a like: the mean rating, or 0 for events."""
    factors = model.get(Factors)
    return 0.0 if factors is None else factors.mean
