"""Diagnostic plots of a fitted model. Each function returns a Matplotlib `Figure` unshown."""

from io import BytesIO

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.slots import waves
from bsvd_dask.errors import InputError
from bsvd_dask.experiments.diagnostics import (
    ACTIVITY_BIN_STARTS,
    RESIDUAL_BIN_EDGES,
    ErrorsByActivity,
    block_sizes,
    summarise_errors,
)
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.epochs import best_epoch
from bsvd_dask.recommender import Recommender

__all__ = [
    "accuracy_and_coverage",
    "block_balance",
    "error_by_activity",
    "head_and_tail",
    "learning_curves",
    "residuals",
]

_BLUE, _ORANGE, _GREY = "#1f6fb2", "#d9730d", "#8a8f98"
_POPULARITY_SETTINGS = (-1, -0.5, 0, 0.5, 1)
_POPULARITY_GROUPS = {
    "top 1%": 0.01,
    "next 4%": 0.05,
    "next 15%": 0.2,
    "next 30%": 0.5,
    "last 50%": 1,
}
_SAMPLED_USERS = 5000


class _Figure(Figure):
    """A figure that a notebook shows even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        stream = BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def _subplots(*widths: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure with one row of axes, which have these relative `widths`."""
    figure = _Figure(figsize=(8.5, 3.2), layout="constrained")
    (row,) = figure.subplots(1, len(widths), squeeze=False, sharey=sharey, width_ratios=widths)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(row)


def learning_curves(model: Recommender) -> Figure:
    """Plot the training RMSE by epoch, and the validation RMSE if the fit had such ratings."""
    if Factors not in model._fitted():
        raise InputError("A model of events has no epochs to plot. Use evaluate or the report.")
    reports = model._epochs
    figure, (axes,) = _subplots(1)
    epochs = [report.epoch for report in reports]
    axes.plot(epochs, [r.train_rmse for r in reports], ".-", color=_BLUE, label="training")
    if reports[0].validation_rmse is not None:
        errors = np.array([report.validation_rmse for report in reports])
        axes.plot(epochs, errors, ".-", color=_ORANGE, label="validation")
        axes.axvline(best_epoch(reports).epoch, color=_GREY, linestyle=":", label="the epoch kept")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel="RMSE")
    axes.legend(frameon=False)
    return figure


def _draw_rmse_bars(axes: Axes, errors: ErrorsByActivity, side: str) -> None:
    """Draw the model's and the baseline's RMSE for each activity bin that has ratings."""
    bins = np.flatnonzero(errors.n_ratings)
    counts = errors.n_ratings[bins]
    x = np.arange(len(bins))
    model_rmse = np.sqrt(errors.model_squared_error[bins] / counts)
    baseline_rmse = np.sqrt(errors.baseline_squared_error[bins] / counts)
    axes.bar(x - 0.2, model_rmse, 0.4, color=_BLUE, label="model")
    axes.bar(x + 0.2, baseline_rmse, 0.4, color=_GREY, label="biases only")

    labels = []
    for start, share in zip(ACTIVITY_BIN_STARTS[bins], counts / counts.sum(), strict=True):
        name = EngFormatter(sep="")(start) + "+" if start else "new"
        labels.append(f"{name}\n{share:.0%}" if share > 0.005 else f"{name}\n<1%")
    axes.set_xticks(x, labels, fontsize=8)
    axes.set_xlabel(f"training ratings of the {side}, and share of the ratings")


def error_by_activity(model: Recommender, ratings: object = None) -> Figure:
    """Plot the RMSE on `ratings`, by the user's and by the item's number of training ratings.

    The bias-only baseline is drawn beside the model. Without `ratings`, the plot shows the kept
    training ratings, which flatter the model.
    """
    errors = summarise_errors(model, ratings)
    figure, (user_axes, item_axes) = _subplots(1, 1, sharey=True)
    _draw_rmse_bars(user_axes, errors.by_user_activity, "user")
    _draw_rmse_bars(item_axes, errors.by_item_activity, "item")
    user_axes.set_ylabel("RMSE")
    handles, labels = user_axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper right", ncols=2, frameon=False)
    return figure


def residuals(model: Recommender, ratings: object = None) -> Figure:
    """Plot a histogram of rating minus prediction, for the model and for the bias-only baseline.

    Without `ratings`, the plot shows the kept training ratings, which flatter the model.
    """
    edges = RESIDUAL_BIN_EDGES * model._fitted()[Factors].scale
    errors = summarise_errors(model, ratings)
    n_ratings = errors.model_residuals.sum()
    model_shares = errors.model_residuals / n_ratings
    baseline_shares = errors.baseline_residuals / n_ratings
    figure, (axes,) = _subplots(1)
    axes.stairs(model_shares, edges, fill=True, color=_BLUE, alpha=0.85, label="model")
    axes.stairs(baseline_shares, edges, color=_ORANGE, linewidth=1.5, label="biases only")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="rating less prediction", ylabel="share of the ratings")
    axes.legend(frameon=False)
    return figure


def block_balance(model: Recommender, history: object = None, n_blocks: int = 8) -> Figure:
    """Plot the load balance of training on a grid of `n_blocks` by `n_blocks`.

    A heat map shows the number of training ratings in each block. Bars show the largest and the
    mean block of each wave, the blocks that train in parallel. `history` is the training ratings,
    for a model that does not keep them.
    """
    sizes = block_sizes(model, history, check_stripes(n_blocks) or 8)
    figure, (heat_map, bars) = _subplots(2, 3)
    image = heat_map.imshow(sizes, cmap="Blues", vmin=0, interpolation="none")
    figure.colorbar(image, label="ratings", format=EngFormatter(sep=""))
    heat_map.set(xlabel="item stripe", ylabel="user stripe")

    by_wave = np.array([[sizes[block] for block in wave] for wave in waves(len(sizes))])
    bars.bar(range(len(by_wave)), by_wave.max(axis=1), color=_GREY, label="fullest block")
    bars.bar(range(len(by_wave)), by_wave.mean(axis=1), color=_BLUE, label="mean block")
    for axis in (heat_map.xaxis, heat_map.yaxis, bars.xaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bars.yaxis.set_major_formatter(EngFormatter(sep=""))
    bars.set(xlabel="wave", ylabel="ratings")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def head_and_tail(model: Recommender, history: object = None, n: int = 10) -> Figure:
    """Plot how lists of length `n` are spread from the most popular items to the long tail.

    Beside each group's share of the lists stands its share of the training data. The lists are
    those of up to 5,000 users. `history` is the training data, for a model that does not keep it.
    """
    fitted = model._fitted()
    users = fitted.users.labels[:: -(-fitted.shape[0] // _SAMPLED_USERS)]
    lists = model.recommend(users, n, history=history)
    assert lists is not None
    listed = pd.Index(fitted.items.labels).get_indexer(lists.item)
    by_popularity = np.argsort(-fitted.items.counts, kind="stable")
    group_ends = np.ceil(np.array([*_POPULARITY_GROUPS.values()]) * fitted.shape[1]).astype(int)

    figure, (axes,) = _subplots(1)
    x = np.arange(len(group_ends))
    for counts, shift, color, label in (
        (np.bincount(listed, minlength=fitted.shape[1]), -0.2, _BLUE, "places in the lists"),
        (fitted.items.counts, 0.2, _GREY, "training data"),
    ):
        cumulative = counts[by_popularity].cumsum() / max(counts.sum(), 1)
        shares = np.diff(cumulative[group_ends - 1], prepend=0)
        bars = axes.bar(x + shift, shares, 0.4, color=color, label=label)
        axes.bar_label(bars, fmt="{:.0%}", fontsize=9)
    axes.set_xticks(x, list(_POPULARITY_GROUPS))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="items, from the most popular to the least", ylabel="share")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def accuracy_and_coverage(
    model: Recommender, ratings: object, history: object = None, n: int = 10
) -> Figure:
    """Plot NDCG@`n` on held-out `ratings` against catalogue coverage, as `popularity=` varies.

    `history` is the training data, for a model that does not keep it.
    """
    test = model.read_ratings(ratings)
    history = None if history is None else model.read_ratings(history)
    scores = pd.DataFrame(
        [model.evaluate(test, n=n, history=history, popularity=p) for p in _POPULARITY_SETTINGS],
        index=_POPULARITY_SETTINGS,
        dtype=float,
    )
    figure, (axes,) = _subplots(1)
    axes.plot(
        scores.coverage, scores.ndcg, "o-", color=_BLUE, label="model, at each value of popularity"
    )
    for popularity, point in scores[["coverage", "ndcg"]].dropna().iterrows():
        name = f"{popularity:g}" if popularity else "default"
        axes.annotate(name, tuple(point), (5, 6), textcoords="offset points", color=_BLUE)
    baseline = scores.filter(regex="^(recent_)?baseline_ndcg").max(axis=None)
    axes.axhline(baseline, color=_GREY, linestyle=":", label="the best popularity baseline")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.08, 0.2)
    axes.set(xlabel="share of the items that are in some list", ylabel=f"NDCG@{n}")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure
