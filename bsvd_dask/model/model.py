"""A fitted matrix factorization with biases (Koren, Bell and Volinsky 2009), as plain arrays.

    prediction = clip(offset + b_u + b_i + p_u . q_i + any time-dependent biases)

Users and items are addressed by row, their position among the sorted ids. Row -1 is an unknown id.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.time_units import to_seconds
from bsvd_dask.factors.prior import FactorPrior, FittedSide, estimate_factor_prior
from bsvd_dask.factors.row_values import RowValues
from bsvd_dask.factors.time_bias import TimeBias, TimeBinning
from bsvd_dask.features.content_scores import ContentListModel, with_user_features
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.options import Reading
from bsvd_dask.item_item.older_files import stored_queries
from bsvd_dask.item_item.part import ListModel, Profiles, z_scores
from bsvd_dask.kernels.cpu.sddmm import add_dots
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.model.drift import Drift
from bsvd_dask.model.question import Question
from bsvd_dask.scores.cache import Cache
from bsvd_dask.scores.score import Score
from bsvd_dask.scores.terms import Dense, Offsets, Term

FIXED_BASELINE_PENALTY = 4  # that of models from before the baseline chose its own
_ROWS_AT_A_TIME = 2**16  # bounds temporary arrays
_WINSOR_DEVIATIONS = 5  # a new rating within this many deviations of the mean is never clipped
# Without a top-N model, an unknown user gets popularity and item bias, both with this weight.
_WEIGHT_WITHOUT_LISTS = 1.25
_SAMPLED_USERS = 1000  # The norm of a typical query is estimated from so many.


def take_or_zero(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with zeros for row -1."""
    taken = values.take(rows, axis=0)
    taken[rows < 0] = 0
    return taken


@dataclass(frozen=True)
class Side:
    """What a model holds about all its users, or about all its items.

    Every array has one row for each of the n ids, in their order. Values are in rating units.
    """

    ids: Ids
    factors: np.ndarray  # float32 (n, k)
    bias: np.ndarray  # float32 (n,)
    baseline_bias: np.ndarray  # float32 (n,): the bias in a model that has no factors
    counts: np.ndarray  # (n,): the number of training ratings
    # users only: their side of the top-N scores in a file of version 2 (item_item/older_files.py).
    svd_vectors: np.ndarray | None = None
    period_bias: np.ndarray | None = None  # items only; see `TimeBias`
    time_bins: CSR | None = None  # users only; see `TimeBias`
    rated: CSR | None = None  # users only: the training ratings, if the model keeps them
    fitted_counts: np.ndarray | None = None  # `counts` at the last fit; None until they change
    withheld: CSR | None = None  # users only: pairs that were not learnt, but count as seen
    recent_likes: np.ndarray | None = None  # items only, until an update: see data/recency.py
    features: SideFeatures | None = None  # if set, the values above include their prior
    # Further arrays that only the training method reads. It chooses their names.
    solver_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def labels(self) -> np.ndarray:
        """The ids as users see them."""
        return self.ids.to_numpy()

    @property
    def in_catalogue(self) -> np.ndarray:
        """A mask of the ids that come from a table of features.

        They stay in the model even if they have no rating.
        """
        if self.features is None:
            return np.zeros(len(self.ids), bool)
        marks: np.ndarray = (self.features.matrix.counts > 0) | (self.counts == 0)
        return marks

    @cached_property
    def cache(self) -> Cache:
        """What has been computed for this side's rows. A changed side starts with an empty one."""
        return Cache()

    @property
    def arrays(self) -> dict[str, np.ndarray | CSR]:
        """The fields that hold an array or a CSR matrix, by name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: v for name, v in values.items() if isinstance(v, np.ndarray | CSR)}

    def with_fitted_counts(self) -> "Side":
        """Return this side with `fitted_counts` set. Call it before `counts` change."""
        return replace(self, fitted_counts=self.counts) if self.fitted_counts is None else self

    def take(self, rows: np.ndarray, ids: Ids) -> "Side":
        """Return a side that has these `rows` under the given `ids`. Row -1 gives zeros."""
        taken: dict[str, Any] = {
            name: array.take(rows) if isinstance(array, CSR) else take_or_zero(array, rows)
            for name, array in self.arrays.items()
        }
        extra = {name: take_or_zero(array, rows) for name, array in self.solver_arrays.items()}
        features = self.features and self.features.take(rows)
        return Side(ids, **taken, features=features, solver_arrays=extra)

    def with_copied_values(self) -> "Side":
        """Return this side with factors, biases and counts that no other model shares."""
        return replace(
            self,
            factors=self.factors.copy(),
            bias=self.bias.copy(),
            baseline_bias=self.baseline_bias.copy(),
            counts=self.counts.copy(),
        )

    def read_values(self, rows: np.ndarray) -> RowValues:
        """Return a copy of the factors and biases of `rows`, with any feature prior taken out."""
        values = RowValues(self.factors[rows], self.bias[rows], self.baseline_bias[rows])
        if self.features is None:
            return values
        return self.features.without_prior(values, rows, self.counts[rows])

    def write_values(self, rows: np.ndarray, values: RowValues) -> None:
        """The inverse of `read_values`: apply any feature prior, and overwrite `rows` in place."""
        if self.features is not None:
            values = self.features.with_prior(values, rows, self.counts[rows])
        self.factors[rows], self.bias[rows], self.baseline_bias[rows] = values

    def with_features_in_place(self, features: SideFeatures | None, rows: np.ndarray) -> "Side":
        """Return this side with new `features`, which may differ from the old only in `rows`.

        The factors and biases of those rows get the new prior in place, so no other model may share
        these arrays. See `with_copied_values`.
        """
        changed = replace(self, features=features)
        for part in np.array_split(rows, len(rows) // _ROWS_AT_A_TIME + 1):
            changed.write_values(part, self.read_values(part))
        return changed

    def __sizeof__(self) -> int:  # Dask schedules by this size
        held = self.ids, self.features, *self.arrays.values(), *self.solver_arrays.values()
        return sum(getattr(part, "nbytes", None) or sys.getsizeof(part) for part in held)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields, and no cache."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


class RatingScale(NamedTuple):
    """The ratings' mean and standard deviation, and the range to which outliers are clipped."""

    mean: float
    scale: float
    low: float
    high: float

    @classmethod
    def of(cls, mean: float, scale: float, clip_bounds: tuple[float, float]) -> "RatingScale":
        """Widen training's `clip_bounds`, since new ratings may lie beyond all that it saw."""
        margin = _WINSOR_DEVIATIONS * scale
        low, high = clip_bounds
        return cls(mean, scale, min(low, mean - margin), max(high, mean + margin))

    def winsorise(self, ratings: np.ndarray) -> np.ndarray:
        """Clip outliers, as training does before it learns from them."""
        return ratings.clip(np.float32(self.low), np.float32(self.high))


class RidgePenalty(NamedTuple):
    """The L2 penalty with which fold-in and update solve a side's rows, for ratings of deviation 1.

    A row with n ratings pays `(per_row + per_rating * n) * |factors - prior mean|^2`, and likewise
    for its bias. With an implicit-feedback prior, the prior mean is the sum of the other side's
    prior weights over the row's ratings, times `n ** -count_exponent`. Otherwise it is
    `prior_mean`, or zero if that is empty. Unless training `converged`, `Model.factor_prior` can
    take the place of `per_row` and `per_rating`; see factors/methods/ridge.py.
    """

    per_row: float = 3.25
    per_rating: float = 0.025
    bias_per_row: float = 3.25
    bias_per_rating: float = 0
    count_exponent: float = 1
    has_bias: bool = True
    converged: bool = False  # whether training ends near the minimum of its regularized loss
    prior_mean: Sequence[float] = ()


class EventLog(NamedTuple):
    """What a model of events knows about its input."""

    time_unit: float | None = None  # the seconds per unit of the source's times, if it had any
    digests: tuple[str, ...] = ()  # of the latest batches, so that none is counted twice


@dataclass(frozen=True)
class Model:
    """A fitted factorization, and the bias-only baseline of the same ratings. It is immutable."""

    users: Side
    items: Side
    method: str  # the name of the solver that fitted it
    offset: float  # the constant term of every prediction
    mean: float  # of the training ratings
    scale: float  # their standard deviation
    bounds: tuple[float, float]  # the lowest and the highest prediction
    centred: bool = True  # whether the offset and one side's bias make a prediction by themselves
    max_product: float | None = None  # if set, p . q is clipped to between 0 and this
    penalties: tuple[RidgePenalty, RidgePenalty] = (RidgePenalty(), RidgePenalty())
    lists: ListModel | None = None  # the top-N model, if it was fitted
    events: EventLog | None = None  # set if the model is of events, and so has no factors or biases
    time_binning: TimeBinning | None = None  # set if biases vary with time
    clip_bounds: tuple[float, float] | None = None  # the range to which training clipped ratings
    reading: Reading | None = None  # how the training source was read, if that is known
    train_rmse: float = 0.0  # of the epoch that the model is from
    stored_prior: FactorPrior | None = None  # see `factor_prior`
    drift: Drift = field(default_factory=Drift)
    # For users and for items: a baseline bias is shrunk as if it had this many more ratings of 0.
    baseline_penalties: tuple[float, float] = (FIXED_BASELINE_PENALTY, FIXED_BASELINE_PENALTY)
    baseline_for_unknown: bool = False  # see `uses_baseline_for_unknown`
    # If set, a known user with an unknown item gets the model's user bias, and not the baseline's.
    unknown_items_are_rare: bool = False

    def __sizeof__(self) -> int:
        return sum(part.__sizeof__() for part in (self.users, self.items, self.lists))

    @property
    def sides(self) -> tuple[Side, Side]:
        """The users (axis 0) and the items (axis 1)."""
        return self.users, self.items

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users.ids), len(self.items.ids)

    @property
    def n_factors(self) -> int:
        return int(self.users.factors.shape[1])

    @property
    def rating_scale(self) -> RatingScale:
        return RatingScale.of(self.mean, self.scale, self.clip_bounds or self.bounds)

    def count_out_of_range(self, ratings: np.ndarray) -> int:
        """Return how many of `ratings` lie outside the range that the last fit learnt from."""
        low, high = np.array(self.clip_bounds or self.bounds, np.float32)
        return int(np.count_nonzero((ratings < low) | (ratings > high)))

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

    def with_stored_prior(self) -> "Model":
        """Return this model with its `factor_prior` frozen. Call it before any row changes.

        A prior that was re-estimated from the solved rows would shrink them more at every update.
        """
        return replace(self, stored_prior=self.factor_prior)

    @property
    def uses_baseline_for_unknown(self) -> bool:
        """Whether a pair with an unknown id gets the baseline's biases in place of the model's.

        The model's own were fitted beside the factors, and predict worse without them. Only centred
        models from bsvd-dask 0.2.0 and before use their own.
        """
        return self.baseline_for_unknown or not self.centred

    def with_side(self, axis: int, side: Side) -> "Model":
        """Return this model with other users (axis 0) or items (axis 1)."""
        return replace(self, items=side) if axis else replace(self, users=side)

    @cached_property
    def without_ratings(self) -> "Model":
        """This model without its training ratings, as workers get it."""
        return replace(self, users=replace(self.users, rated=None, withheld=None))

    def without_histories(self) -> "Model":
        """Return this model without its ratings, and without the arrays that would reveal them."""
        users = replace(self.users, rated=None, withheld=None, svd_vectors=None)
        lists = self.lists and self.lists.without_single_users()
        return replace(self, users=users).with_lists(lists)

    def with_lists(self, lists: ListModel | None) -> "Model":
        """Return this model with another top-N model, and without what its sides have cached."""
        return replace(self, lists=lists, users=replace(self.users), items=replace(self.items))

    @property
    def scoring_lists(self) -> ListModel | None:
        """The top-N model by which to score: `lists`, with what any item features add."""
        lists, items = self.lists, self.items
        if lists is None or items.features is None:
            return lists
        return items.cache.get(
            "lists", partial(ContentListModel.of, lists, items.features, items.counts)
        )

    def profiles(self, users: np.ndarray, histories: CSR) -> Profiles:
        """Return `scoring_lists.profiles` for the rows `users`, with what any features add."""
        assert self.scoring_lists is not None
        profiles, features = self.scoring_lists.profiles(histories), self.users.features
        return profiles if features is None else with_user_features(profiles, features, users)

    def _list_terms(self, question: Question, users: np.ndarray, histories: CSR) -> Sequence[Term]:
        if question.by != "blend" or (lists := self.scoring_lists) is None:
            return ()
        if question.popularity:
            steer = partial(lists.steered, question.popularity)
            lists = self.items.cache.variant(question.popularity).get("lists", steer)
        if not question.known:
            return lists.terms_without_history()
        dense, popularity, sparse = lists.personal_terms(self.profiles(users, histories))
        if self.users.svd_vectors is not None:
            stored = stored_queries(lists, self.users.svd_vectors[users])
            has_stored = stored.popularity > 0  # a user who was folded in later has zeros
            dense.queries[has_stored] = stored.dense[has_stored]
            popularity.queries[has_stored, 0] = stored.popularity[has_stored]
        return dense, popularity, sparse

    def _rating_terms(self, question: Question, users: np.ndarray) -> Sequence[Term]:
        is_baseline = not question.known and self.uses_baseline_for_unknown
        times = None if question.seconds is None else np.array([question.seconds])

        def item_bias() -> np.ndarray:
            bias = self.items.baseline_bias if is_baseline else self.items.bias
            return bias + self.time_terms(1, np.arange(len(bias)), times)

        cache = self.items.cache
        bias = cache.get(("bias", is_baseline), item_bias) if times is None else item_bias()
        weight, constants, max_product = 1.0, None, np.inf
        if question.by == "blend":
            lists = self.lists
            weight = _WEIGHT_WITHOUT_LISTS if lists is None else lists.settings.rating_weight
            weight /= self.scale
        else:
            constant = np.float64(self.mean if is_baseline else self.offset)
            constants = constant + take_or_zero(self.users.bias, users)
            constants += self.time_terms(
                0, users, None if times is None else times.repeat(len(users))
            )
            max_product = np.inf if self.max_product is None else self.max_product
        terms: list[Term] = [Offsets(bias, weight, constants)]
        if question.known:
            queries = self.users.factors[users] * np.float32(weight)
            norm = self._typical_norm * weight
            terms.append(Dense(queries, self.items.factors, None, norm, max_product=max_product))
        elif question.by == "blend" and self.lists is None:
            counts = self.items.counts
            popularity = cache.get("popularity", lambda: z_scores(counts, counts > 0))
            terms.append(Offsets(popularity, _WEIGHT_WITHOUT_LISTS, is_popularity=True))
        return terms

    @cached_property
    def _typical_norm(self) -> float:
        return float(row_norms(self.users.factors[:: self.shape[0] // _SAMPLED_USERS + 1]).mean())

    def score(self, question: Question, users: np.ndarray, histories: CSR) -> Score:
        """Return the score of the users at the rows `users`. `histories` has a row for each."""
        terms = [
            *self._list_terms(question, users, histories),
            *self._rating_terms(question, users),
        ]
        cache = self.items.cache.variant(question.popularity)
        return Score(
            terms,
            (len(users), self.shape[1]),
            cache.get((question.by, question.known), Cache),
            offsets_vary=question.seconds is not None,
        )

    @property
    def now(self) -> float | None:
        """The time, in seconds, from which the age of events is counted, if they have any."""
        return None if self.lists is None else self.lists.confidence.now

    @property
    def time_unit(self) -> float | None:
        """The seconds per unit of a source's numeric times, or None if the model uses no times."""
        if self.events is not None:
            return self.events.time_unit
        return None if self.time_binning is None else self.time_binning.unit

    @property
    def time_bias(self) -> TimeBias | None:
        """The time-dependent biases, if the model has any."""
        binning, user_bins = self.time_binning, self.users.time_bins
        if binning is None or user_bins is None or self.items.period_bias is None:
            return None
        return TimeBias(binning, user_bins, self.items.period_bias)

    def with_time_bias(self, time_bias: TimeBias) -> "Model":
        """Return this model with other time-dependent biases."""
        return replace(
            self,
            users=replace(self.users, time_bins=time_bias.user_bins),
            items=replace(self.items, period_bias=time_bias.item_periods),
            time_binning=time_bias.binning,
        )

    def time_terms(
        self, axis: int, rows: np.ndarray, seconds: np.ndarray | None
    ) -> np.ndarray | float:
        """Return the time-dependent bias of one side's `rows`, or 0 if the model has none."""
        time_bias = self.time_bias
        return 0.0 if time_bias is None else time_bias.terms(axis, rows, seconds)

    def seconds(self, times: np.ndarray | None) -> np.ndarray | None:
        """Convert a source's times to seconds. None if there are none, or the model uses none."""
        if times is None or self.time_unit is None:
            return None
        return to_seconds(times, self.time_unit)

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
