"""The training methods by name. docs/methods.md has their equations."""

from collections.abc import Mapping
from typing import TypeVar

from bsvd_dask import checks
from bsvd_dask.errors import InputError
from bsvd_dask.factors.methods import bhavana, biased, compound, ma, temporal
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.factors.part import Factors

SolverClass = TypeVar("SolverClass", bound=type[Solver])

# Two values of `method` name no solver. A model of events is the list model alone.
AUTO, IMPLICIT = "auto", "implicit"

SOLVERS: dict[str, type[Solver]] = {}


def register(solver: SolverClass) -> SolverClass:
    """Make a `Solver` class available as `BlockSVD(method=solver.name)`. Usable as a decorator."""
    SOLVERS[solver.name] = solver
    return solver


register(biased.Biased)
register(compound.Compound)
register(temporal.Temporal)
register(bhavana.PMF)
register(bhavana.BiasedSVD)
register(ma.Averages)
register(ma.UnregularizedSVD)
register(ma.SVD)
register(ma.UserwiseSVD)
register(ma.BatchSVD)
register(ma.ConstrainedSVD)


def make_solver(parameters: Mapping[str, object]) -> Solver:
    """Validate `BlockSVD`'s parameters, and return the solver that they ask for on ratings."""
    method = parameters["method"]
    checks.choice("method", method, (AUTO, *SOLVERS))
    solver = biased.Biased if method == AUTO else SOLVERS[str(method)]
    return solver.configure(parameters)


def solver_of(method: str, fitted: Factors) -> Solver:
    """Return the `method` of some factors, with its default settings, for fold-in and update."""
    if method not in SOLVERS:
        raise InputError(
            f"This model was fitted with the method {method!r}, which is not registered. "
            "Import the module that registers it."
        )
    solver = SOLVERS[method].configure({})
    return solver.with_learnt(solver.learnt._replace(bias_penalties=fitted.baseline_penalties))
