"""Each method's settings, and how a user's parameters change them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bsvd_dask import checks

MOST_FACTORS = 1024


class Groups(NamedTuple):
    """A number for each group of learnt values."""

    user_factors: float
    item_factors: float
    user_bias: float
    item_bias: float

    @classmethod
    def all(cls, value: float) -> "Groups":
        return cls(value, value, value, value)

    def of(self, axis: int) -> tuple[float, float]:
        """The numbers for one side's factors and bias."""
        return self[axis], self[2 + axis]

    def given(self, name: str, value: Any, *, zero: bool) -> "Groups":
        """These numbers with a user's number, or mapping, in their place."""
        if value is None:
            return self
        if not isinstance(value, Mapping):
            return Groups.all(checks.number(name, value, zero=zero))
        for group in value:
            checks.choice(f"Each key of {name}", group, self._fields)
        return self._replace(
            **{key: checks.number(f"{name}[{key!r}]", v, zero=True) for key, v in value.items()}
        )


@dataclass(frozen=True)
class Recipe:
    """How to train, in units of the ratings' deviation. docs/methods.md has the equations."""

    n_factors: int
    n_epochs: int
    start: float  # the length of a row's first factors, or less if there are fewer than 64
    rates: Groups  # of the first epoch
    last_rate: float  # of the last epoch, as a share of the first's
    regularization: Groups
    prior: float  # a row with this many ratings is regularized twice as hard as a busy one
    knee: float  # a row with more ratings takes shorter steps
    error_limit: float
    tol: float | None = None

    def slowing(self, epoch: int) -> float:
        """The share of the first epoch's rates that `epoch` (from 1) uses."""
        return float(self.last_rate ** ((epoch - 1) / max(self.n_epochs - 1, 1)))

    @property
    def patience(self) -> int:
        """Epochs without a new best validation error after which training stops."""
        return max(self.n_epochs // 4, 5)

    def lasting(self, n_epochs: int) -> "Recipe":
        """The recipe for another number of epochs: fewer take longer steps."""
        stretch = self.n_epochs / n_epochs
        first = min(stretch, _FASTEST_RATE / max(self.rates))
        rates = Groups(*(rate * first for rate in self.rates))
        return replace(
            self, n_epochs=n_epochs, rates=rates, last_rate=self.last_rate * stretch / first
        )


_FASTEST_RATE = 0.25

RECIPES = {
    "biased": Recipe(
        n_factors=64,
        n_epochs=20,
        start=0.04,
        rates=Groups.all(0.09),
        last_rate=1 / 12,
        regularization=Groups.all(0.025),
        prior=130,
        knee=100,
        error_limit=4,
    ),
}


def make_recipe(
    method: Any, n_factors: Any, n_epochs: Any, learning_rate: Any, regularization: Any, tol: Any
) -> Recipe:
    """Check `BlockSVD`'s parameters, and fill those that are None from the method."""
    checks.choice("method", method, RECIPES)
    recipe = RECIPES[method]
    if n_epochs is not None:
        recipe = recipe.lasting(checks.whole("n_epochs", n_epochs, 1))
    if n_factors is not None:
        recipe = replace(recipe, n_factors=checks.whole("n_factors", n_factors, 0, MOST_FACTORS))
    return replace(
        recipe,
        rates=recipe.rates.given("learning_rate", learning_rate, zero=False),
        regularization=recipe.regularization.given("regularization", regularization, zero=True),
        tol=recipe.tol if tol is None else checks.number("tol", tol, zero=True),
    )
