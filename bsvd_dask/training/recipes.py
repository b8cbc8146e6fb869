"""Each method's settings, and how a user's parameters change them.

docs/methods.md has the equations.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bsvd_dask import checks
from bsvd_dask.kernels.rows import Form, Limits, Plane, width_for
from bsvd_dask.ratings.spread import Spread

MOST_FACTORS = 1024
_FASTEST_RATE = 0.25
_NOISY = 0.3  # the mean squared error from which data gets the full regularization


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
    """How to train. The defaults are plain SGD on raw ratings, as in the papers."""

    method: str
    n_factors: int
    rates: Groups  # of the first epoch
    regularization: Groups
    n_epochs: int = 500

    # What is learnt.
    bias_pace: float = 0  # a bias's step, as a share of its rate; 0 for no biases
    planes: tuple[Plane, Plane] = (Plane.NONE, Plane.NONE)
    momentum: float | None = None  # for a side that sums its gradient over an epoch
    means: bool = False  # no descent: biases are means of residuals
    ridges: tuple[float, float] | None = None  # on the weights behind factors' and biases' anchors
    timed: bool = False  # biases also vary with time
    ranking: bool = False  # also the vectors for blended recommendations

    # In which units, and within which limits.
    standardised: bool = False  # also lets regularization follow the noise
    start: float = 0  # the length of first factors, if standardised
    bounded: bool = False  # the prediction is the least rating plus a product clipped to the range
    error_limit: float = math.inf

    # How steps vary.
    last_rate: float = 1  # of the last epoch, as a share of the first's
    prior: float = 0  # a row with this many ratings is regularized twice as hard as a busy one
    knee: float = math.inf  # a row with more ratings takes shorter steps

    # When it stops.
    tol: float | None = None  # the user's
    delta: float | None = None  # the method's own, for a fit without validation ratings
    patience: int | None = None  # epochs without a new best validation error; None scales it
    rise: float = 0  # and the share by which the error must then exceed the best
    holds_out: bool = False  # without validation ratings, take one of each user's

    @property
    def form(self) -> Form:
        return Form(width_for(self.n_factors), *self.planes)

    @property
    def centred(self) -> bool:
        """Whether the offset and one side's bias make a prediction by themselves."""
        return self.standardised or self.means

    @property
    def constrained(self) -> bool:
        """Whether users have anchors, which the CPU refits after each epoch."""
        return Plane.ANCHOR in self.planes[0]

    def slowing(self, epoch: int) -> float:
        """The share of the first epoch's rates that `epoch` (from 1) uses."""
        return float(self.last_rate ** ((epoch - 1) / max(self.n_epochs - 1, 1)))

    def noise(self, last_error: float) -> float:
        """The share of the factors' regularization that applies. Clean data wants less."""
        return min(max(last_error / _NOISY, 0.02), 1) if self.standardised else 1

    def units(self, spread: Spread) -> Spread:
        """The centre, scale and range in which this method sees the ratings."""
        if self.standardised:
            return spread
        return spread.raw(spread.extremes[0] if self.bounded else 0.0)

    def limits(self, units: Spread) -> Limits:
        """What the kernels clip."""
        if self.bounded:
            return Limits(self.error_limit, 0.0, units.bounds[1] - units.bounds[0])
        return Limits(self.error_limit)

    def lasting(self, n_epochs: int) -> "Recipe":
        """The recipe for another number of epochs. Where rates fall, fewer take longer steps."""
        if self.last_rate == 1:
            return replace(self, n_epochs=1 if self.means else n_epochs)
        stretch = self.n_epochs / n_epochs
        first = min(stretch, _FASTEST_RATE / max(self.rates))
        rates = Groups(*(rate * first for rate in self.rates))
        last_rate = self.last_rate * stretch / first
        return replace(self, n_epochs=n_epochs, rates=rates, last_rate=last_rate)


# From the papers' start, the validation error creeps up for a while before the factors part ways,
# so a small rise means little.
_PATIENT: dict[str, Any] = {"patience": 10, "rise": 0.005}


def _ma(method: str, rate: float, regularization: float, **more: Any) -> Recipe:
    settings: dict[str, Any] = _PATIENT | {"bounded": True, "holds_out": True} | more
    return Recipe(method, 10, Groups.all(rate), Groups.all(regularization), **settings)


_BIASED = Recipe(
    "biased",
    n_factors=64,
    rates=Groups.all(0.09),
    regularization=Groups.all(0.025),
    n_epochs=20,
    bias_pace=0.5,
    ranking=True,
    standardised=True,
    start=0.04,  # starting small keeps out directions of mere noise
    error_limit=4,
    last_rate=1 / 12,
    prior=130,
    knee=100,
)
_COMPOUND = replace(
    _BIASED,
    method="compound",
    rates=Groups.all(0.15),
    regularization=Groups(0.04, 0.04, 0.021, 0.021),
    n_epochs=24,
    planes=(Plane.ANCHOR | Plane.WEIGHTS,) * 2,
    ridges=(15, 14),
    start=0.7,  # under this much regularization, small factors would never grow
    last_rate=1 / 19,
    prior=240,
    knee=130,
)
_ALL = (
    _BIASED,
    _COMPOUND,
    replace(
        _COMPOUND, method="temporal", regularization=Groups(0.04, 0.04, 0.019, 0.019), timed=True
    ),
    Recipe("pmf", 30, Groups.all(0.0002), Groups.all(0.01), delta=1e-4, **_PATIENT),
    Recipe(
        "bsvd",
        n_factors=12,
        rates=Groups(0.019, 0.004, 0.004, 0.013),
        regularization=Groups(0.019, 0.019, 0.019, 0.007),
        bias_pace=1,
        delta=1e-4,
        **_PATIENT,
    ),
    Recipe("avgb", 0, Groups.all(0), Groups.all(0), n_epochs=1, means=True),
    _ma("svdnr", 0.003, 0),
    _ma("svd", 0.003, 0.05),
    _ma("svduser", 0.001, 0.05, planes=(Plane.SUM, Plane.NONE)),
    _ma("svdbatch", 0.0002, 0, planes=(Plane.SUM, Plane.SUM), momentum=0.9),
    _ma("csvd", 0.003, 0.05, planes=(Plane.ANCHOR, Plane.WEIGHTS), bias_pace=1),
)
RECIPES = {recipe.method: recipe for recipe in _ALL}


def make_recipe(parameters: Mapping[str, Any]) -> Recipe:
    """Check `BlockSVD`'s parameters, and fill those that are None from the method."""
    checks.choice("method", parameters["method"], RECIPES)
    recipe = RECIPES[parameters["method"]]
    if (n_epochs := parameters["n_epochs"]) is not None:
        recipe = recipe.lasting(checks.whole("n_epochs", n_epochs, 1))
    if (k := parameters["n_factors"]) is not None:
        # Without biases, a model needs factors.
        k = checks.whole(
            "n_factors", k, int(not recipe.bias_pace and not recipe.means), MOST_FACTORS
        )
        recipe = replace(recipe, n_factors=0 if recipe.means else k)
    if (momentum := parameters["momentum"]) is not None:
        if checks.number("momentum", momentum, zero=True) >= 1 or recipe.momentum is None:
            raise ValueError('momentum must be below 1, and only method="svdbatch" has any.')
        recipe = replace(recipe, momentum=float(momentum))
    if (tol := parameters["tol"]) is not None:
        recipe = replace(recipe, tol=checks.number("tol", tol, zero=True))
    checks.choice("ranking", parameters["ranking"], (None, True, False))
    if parameters["ranking"] is not None:
        recipe = replace(recipe, ranking=bool(parameters["ranking"]))
    rates = recipe.rates.given("learning_rate", parameters["learning_rate"], zero=False)
    penalties = recipe.regularization.given(
        "regularization", parameters["regularization"], zero=True
    )
    return replace(recipe, rates=rates, regularization=penalties)
