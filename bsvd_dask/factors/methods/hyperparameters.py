"""The settings that every method has, and how a user's parameters override a method's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bsvd_dask import checks
from bsvd_dask.errors import InputError
from bsvd_dask.model.epochs import EpochReport, best_epoch

MAX_FACTORS = 1024
MAX_SCHEDULED_RATE = 0.25  # a short schedule starts no higher than this
_PARAMETERS = (
    "n_factors",
    "n_epochs",
    "learning_rate",
    "regularization",
    "momentum",
    "tol",
    "ranking",
)


class PerGroup(NamedTuple):
    """One number, such as a learning rate, for each group of learnt parameters."""

    user_factors: float
    item_factors: float
    user_bias: float
    item_bias: float

    @classmethod
    def all(cls, value: float) -> "PerGroup":
        """The same number for every group."""
        return cls(value, value, value, value)

    def factors(self, axis: int) -> float:
        """The number for the users' (axis 0) or the items' (axis 1) factors."""
        return self.item_factors if axis else self.user_factors

    def bias(self, axis: int) -> float:
        """The number for the users' (axis 0) or the items' (axis 1) bias."""
        return self.item_bias if axis else self.user_bias

    def overridden(self, name: str, value: object, *, zero: bool) -> "PerGroup":
        """Apply the user's parameter `name`: None, one number, or a mapping over some groups.

        `zero` says whether a single number may be 0. A number in a mapping always may.
        """
        if value is None:
            return self
        if not isinstance(value, Mapping):
            return PerGroup.all(checks.number(name, value, zero=zero))
        for group in value:
            checks.choice(f"Each key of {name}", group, self._fields)
        return self._replace(
            **{key: checks.number(f"{name}[{key!r}]", v, zero=True) for key, v in value.items()}
        )


@dataclass(frozen=True)
class Hyperparameters:
    """A method's settings. `BlockSVD` documents those that a user can pass."""

    n_factors: int
    learning_rate: PerGroup  # of the first epoch
    regularization: PerGroup
    n_epochs: int = 500
    final_rate_share: float = 1  # the last epoch's learning rate, as a share of the first's
    momentum: float | None = None  # None for a method that has none
    tol: float | None = None
    ranking: bool = False
    given: Mapping[str, object] = field(default_factory=dict)  # the parameters that the user set

    def is_regularization_given(self, group: str) -> bool:
        """Whether the user set the regularization of a field of `PerGroup`."""
        value = self.given.get("regularization")
        return group in value if isinstance(value, Mapping) else value is not None

    @property
    def has_schedule(self) -> bool:
        """Whether the learning rate falls from epoch to epoch."""
        return self.final_rate_share != 1

    def rate_share(self, epoch: int) -> float:
        """The exponential learning-rate schedule: the share of the first rate at `epoch` >= 1."""
        return float(self.final_rate_share ** ((epoch - 1) / max(self.n_epochs - 1, 1)))

    def with_epochs(self, n_epochs: int) -> "Hyperparameters":
        """Change the number of epochs.

        A falling schedule is rescaled, so that half the epochs take steps twice as long.
        """
        if not self.has_schedule:
            return replace(self, n_epochs=n_epochs)
        speed_up = self.n_epochs / n_epochs
        # A lone epoch is also the last, whose steps must be short.
        highest_rate = MAX_SCHEDULED_RATE if n_epochs > 1 else MAX_SCHEDULED_RATE / 2
        first_speed_up = min(speed_up, highest_rate / max(self.learning_rate))
        return replace(
            self,
            n_epochs=n_epochs,
            learning_rate=PerGroup(*(rate * first_speed_up for rate in self.learning_rate)),
            final_rate_share=self.final_rate_share * speed_up / first_speed_up,
        )

    def overridden(self, parameters: Mapping[str, object], min_factors: int) -> "Hyperparameters":
        """Validate and apply those of `BlockSVD`'s `parameters` that are not None."""
        result = self
        if (n_epochs := parameters.get("n_epochs")) is not None:
            result = result.with_epochs(checks.whole("n_epochs", n_epochs, 1))
        if (n_factors := parameters.get("n_factors")) is not None:
            n_factors = checks.whole("n_factors", n_factors, min_factors, MAX_FACTORS)
            result = replace(result, n_factors=n_factors)
        if (momentum := parameters.get("momentum")) is not None:
            momentum = checks.number("momentum", momentum, zero=True)
            if momentum >= 1 or self.momentum is None:
                message = 'momentum must be below 1, and only method="svdbatch" has any.'
                raise InputError(message, "momentum", "method")
            result = replace(result, momentum=momentum)
        if (tol := parameters.get("tol")) is not None:
            result = replace(result, tol=checks.number("tol", tol, zero=True))
        if (ranking := parameters.get("ranking")) is not None:
            checks.choice("ranking", ranking, (None, True, False))
            result = replace(result, ranking=bool(ranking))
        rate, penalty = parameters.get("learning_rate"), parameters.get("regularization")
        return replace(
            result,
            given={name: v for name in _PARAMETERS if (v := parameters.get(name)) is not None},
            learning_rate=result.learning_rate.overridden("learning_rate", rate, zero=False),
            regularization=result.regularization.overridden("regularization", penalty, zero=True),
        )


class LearntRegularization(NamedTuple):
    """The regularization that a fit estimates from its ratings. Only some methods use it."""

    bias_penalties: tuple[float, float] = (4, 4)  # the baseline's, for users and for items
    baseline_error: float = 1  # its mean squared training error, in training units
    factor_multiplier: float = 1  # on the factors' regularization


class EarlyStopping(NamedTuple):
    """A method's rule for ending a fit before `n_epochs`. The user's `tol` overrides it."""

    # With validation ratings, stop once the best epoch lies `patience` epochs back and the error
    # exceeds the best by the share `min_rise`. None is a quarter of `n_epochs`, and at least five.
    patience: int | None = None
    min_rise: float = 0
    training_tol: float | None = None  # `tol` for a fit that has no validation ratings
    holds_out: bool = False  # without validation ratings, hold out one rating of each user

    def needs_validation(self, settings: Hyperparameters) -> bool:
        """Whether a fit without validation ratings should hold some out.

        If the method's paper stops on the training error, the user's `tol` asks for that rule.
        """
        return self.holds_out and (self.training_tol is None or settings.tol is None)

    def is_finished(self, reports: Sequence[EpochReport], settings: Hyperparameters) -> bool:
        """Whether training should stop after the last of these epochs."""
        if len(reports) >= settings.n_epochs:
            return True
        if len(reports) < 2:
            return False
        previous, last = reports[-2:]
        tol = settings.tol
        if tol is None and last.validation_rmse is None:
            tol = self.training_tol
        if tol is not None:
            return previous.rmse - last.rmse < tol
        best = best_epoch(reports)
        patience = self.patience or max(settings.n_epochs // 4, 5)
        return last.epoch - best.epoch >= patience and last.rmse >= best.rmse * (1 + self.min_rise)
