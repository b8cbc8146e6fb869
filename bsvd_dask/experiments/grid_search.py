"""The trials of `tune` for top-N lists: a small grid, scored by NDCG.

Each fit already learns the weights of its score. What is left to search needs a fit for each trial:
the numbers of factors and of neighbours.
"""

from itertools import product

from bsvd_dask.estimator import BlockSVD
from bsvd_dask.experiments.folds import Fold, Parameters, score_parameters
from bsvd_dask.factors.methods.hyperparameters import MAX_FACTORS
from bsvd_dask.factors.part import Factors
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model
from bsvd_dask.tuning.tuner import Tuner

_PARAMETERS = "n_factors", "n_neighbors"
_FACTOR_MULTIPLES = (2, 0.5, 0.25)
_NEIGHBORS = (64, 256, 512)


def _grid(model: BlockSVD, fitted: Model) -> list[Parameters]:
    """Return the grid of trials, starting with the model's own settings.

    Points are sorted by the sum of their positions on the two axes. `fitted` is the model of the
    first trial, which shows what the defaults came to. A parameter that the user has set is fixed.
    """
    lists = fitted.get(ListModel)
    factors, neighbors = axes = [[getattr(model, name)] for name in _PARAMETERS]
    if model.n_factors is None:
        size = (
            fitted[Factors].n_factors if Factors in fitted else len(fitted[ListModel].eigenvalues)
        )
        factors += [min(max(int(size * m), 1), MAX_FACTORS) for m in _FACTOR_MULTIPLES]
    if model.n_neighbors is None and lists is not None:
        neighbors += _NEIGHBORS
    points = sorted(product(*(range(len(axis)) for axis in axes)), key=sum)
    return [
        {name: axis[step] for name, axis, step in zip(_PARAMETERS, axes, point, strict=True)}
        for point in points
    ]


def search_grid(tuner: Tuner[Parameters], model: BlockSVD, fold: Fold) -> None:
    """Run the trials for the lists of `model` on `fold`. Each is scored by its NDCG."""
    grid: list[Parameters] = []

    def score(parameters: Parameters) -> float:
        fitted, ndcg = score_parameters(model, parameters, fold, "ndcg")
        if not grid:
            grid.extend(_grid(model, fitted._fitted()))
        return ndcg

    tuner.run([{name: getattr(model, name) for name in _PARAMETERS}], score)
    tuner.run(grid[1:], score)
