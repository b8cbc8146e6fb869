"""Recommenders from ratings or events, trained in waves of Dask tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bsvd_dask import datasets
    from bsvd_dask.blocks.matrix import Blocks, to_blocks
    from bsvd_dask.data.ratings import Ratings, read_ratings
    from bsvd_dask.estimator import BlockSVD, load
    from bsvd_dask.experiments import plots
    from bsvd_dask.experiments.folds import cross_validate
    from bsvd_dask.experiments.report import write_report
    from bsvd_dask.experiments.search import tune
    from bsvd_dask.model.epochs import EpochReport
    from bsvd_dask.recommender import Recommender

__version__ = "0.4.0"
__all__ = [
    "BlockSVD",
    "Blocks",
    "EpochReport",
    "Ratings",
    "Recommender",
    "cross_validate",
    "datasets",
    "load",
    "plots",
    "read_ratings",
    "to_blocks",
    "tune",
    "write_report",
]

# Names load on first use, so that a command pays only for what it needs.
_HOMES = {
    "BlockSVD": "estimator",
    "Blocks": "blocks.matrix",
    "EpochReport": "model.epochs",
    "Ratings": "data.ratings",
    "Recommender": "recommender",
    "cross_validate": "experiments.folds",
    "load": "estimator",
    "read_ratings": "data.ratings",
    "to_blocks": "blocks.matrix",
    "tune": "experiments.search",
    "write_report": "experiments.report",
}
_MODULES = {"datasets": "datasets", "plots": "experiments.plots"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
