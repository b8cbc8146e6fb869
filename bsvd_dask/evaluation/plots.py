"""Plots of a fitted model. Each function returns a Matplotlib `Figure`, and shows nothing."""

from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.slots import waves
from bsvd_dask.evaluation.findings import ACTIVITY, RESIDUALS, count_blocks, measure_errors
from bsvd_dask.model.epochs import best_epoch
from bsvd_dask.recommender import Recommender

__all__ = ["block_balance", "error_by_activity", "learning_curves", "residuals"]

_OURS, _SECOND, _BASELINE = "#1f6fb2", "#d9730d", "#8a8f98"


class _Figure(Figure):
    """A figure that a notebook shows even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(stream := BytesIO(), format="png")
        return stream.getvalue()


def _figure(n_panels: int = 1, **options: Any) -> tuple[Figure, list[Any]]:
    figure = _Figure(figsize=(8.5, 3.2), layout="constrained")
    panels = list(figure.subplots(1, n_panels, squeeze=False, **options)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def learning_curves(model: Recommender) -> Figure:
    """The RMSE of training and, if there were any, of the validation ratings, by epoch."""
    model._fitted()
    (figure, (panel,)), history = _figure(), model._epochs
    epochs = [report.epoch for report in history]
    panel.plot(epochs, [r.train_rmse for r in history], ".-", color=_OURS, label="training")
    if history[0].validation_rmse is not None:
        errors = [report.validation_rmse for report in history]
        panel.plot(epochs, errors, ".-", color=_SECOND, label="validation")
        panel.axvline(best_epoch(history), color=_BASELINE, linestyle=":", label="the epoch kept")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel="epoch", ylabel="RMSE")
    panel.legend(frameon=False)
    return figure


def error_by_activity(model: Recommender, ratings: Any = None) -> Figure:
    """The RMSE on `ratings` beside the baseline's, by how many training ratings a row has.

    Without `ratings`, this and `residuals` show the kept training ratings, which flatter the model.
    """
    figure, panels = _figure(2, sharey=True)
    names = ["new", *(EngFormatter(sep="")(start) + "+" for start in ACTIVITY[1:])]
    sums = measure_errors(model, ratings).by_activity
    for panel, (counts, own, baseline), side in zip(panels, sums, ("user", "item"), strict=True):
        groups = np.flatnonzero(counts)
        for squares, shift, label, color in (
            (own, -0.2, "model", _OURS),
            (baseline, 0.2, "biases only", _BASELINE),
        ):
            heights = np.sqrt(squares[groups] / counts[groups])
            panel.bar(np.arange(len(groups)) + shift, heights, 0.4, color=color, label=label)
        shares = counts / counts.sum()
        labels = [
            f"{names[g]}\n{shares[g]:.0%}" if shares[g] > 0.005 else f"{names[g]}\n<1%"
            for g in groups
        ]
        panel.set_xticks(range(len(groups)), labels, fontsize=8)
        panel.set_xlabel(f"training ratings of the {side}, and share of the ratings")
    panels[0].set_ylabel("RMSE")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure


def residuals(model: Recommender, ratings: Any = None) -> Figure:
    """How the ratings less their predictions are spread, beside the baseline's."""
    (figure, (panel,)), edges = _figure(), RESIDUALS * model._fitted().scale
    own, baseline = measure_errors(model, ratings).residuals
    panel.stairs(own / own.sum(), edges, fill=True, color=_OURS, alpha=0.85, label="model")
    panel.stairs(baseline / own.sum(), edges, color=_SECOND, linewidth=1.5, label="biases only")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set(xlabel="rating less prediction", ylabel="share of the ratings")
    panel.legend(frameon=False)
    return figure


def block_balance(model: Recommender, history: Any = None, n_blocks: int = 8) -> Figure:
    """The training ratings in each block of a grid, and the fullest and mean block of each wave."""
    counts = count_blocks(model, history, check_stripes(n_blocks) or 8)
    figure, (grid, panel) = _figure(2, width_ratios=[2, 3])
    image = grid.imshow(counts, cmap="Blues", vmin=0, interpolation="none")
    figure.colorbar(image, label="ratings", format=EngFormatter(sep=""))
    grid.set(xlabel="item stripe", ylabel="user stripe")
    sizes = np.array([[counts[block] for block in wave] for wave in waves(len(counts))])
    panel.bar(range(len(sizes)), sizes.max(axis=1), color=_BASELINE, label="fullest block")
    panel.bar(range(len(sizes)), sizes.mean(axis=1), color=_OURS, label="mean block")
    for axis in (grid.xaxis, grid.yaxis, panel.xaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    panel.set(xlabel="wave", ylabel="ratings")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure
