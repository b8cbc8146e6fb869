"""A self-contained HTML report on a fitted model: a verdict, metrics, plots and sample lists.

The page is the Jinja template report.html, with the plots embedded as SVG.
"""

import base64
import os
from importlib.resources import files
from io import BytesIO
from typing import NamedTuple

import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa
from matplotlib.figure import Figure

from bsvd_dask import __version__, checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.period import SourcePeriod, period_of_source
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import SECONDS_A_DAY, to_seconds
from bsvd_dask.engine.runner import Runner
from bsvd_dask.experiments import plots
from bsvd_dask.experiments.verdict import verdict
from bsvd_dask.factors.part import Factors
from bsvd_dask.io.location import StorageOptions, locate
from bsvd_dask.io.write.atomic import replacing
from bsvd_dask.io.write.writers import check_out
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model
from bsvd_dask.recommender import Recommender
from bsvd_dask.recommender.overview import overview
from bsvd_dask.recommender.titles import Titles, TitlesLike
from bsvd_dask.serving.batches import need_ratings
from bsvd_dask.tuning.metrics import LIST_LENGTH, Scores

_SAMPLE_LENGTH = 5  # the number of items shown for a sample user
_SAMPLE_QUANTILES = np.array([0.1, 0.5, 0.9])  # of the users' numbers of ratings


class _RatedItem(NamedTuple):
    name: object  # the item's title, or else its id
    rating: float  # given or predicted; for events, the count or the score
    because: object = None  # for a recommendation: the user's own item that adds most to its score


class _SampleUser(NamedTuple):
    """One section of sample recommendations."""

    user: object  # None for the visitor without ratings
    n_ratings: int
    favourites: list[_RatedItem]
    recommended: list[_RatedItem]


def _data_url(figure: Figure) -> str:
    """Return a figure as an SVG in a `data:` URL."""
    stream = BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def _item_name(model: Model, titles: pa.Array | None, row: int) -> object:
    """Return an item's title, or else its id."""
    title = None if titles is None else titles[row].as_py()
    return title or model.items.labels[row]


def _favourites(model: Model, titles: pa.Array | None, user: int) -> list[_RatedItem]:
    """Return a user's highest kept ratings. Of equal ratings, the more popular item comes first."""
    if model.users.rated is None:
        return []
    rated = model.users.rated.cut(user, user + 1)
    rated = rated if model.events is None else rated.where(rated.data > 0)
    best = np.lexsort((-model.items.counts[rated.indices], -rated.data))[:_SAMPLE_LENGTH]
    return [_RatedItem(_item_name(model, titles, rated.indices[n]), rated.data[n]) for n in best]


def _recommended(model: Model, titles: pa.Array | None, top_n: pd.DataFrame) -> list[_RatedItem]:
    """Return the items of one user's list, with their predicted ratings or else their scores."""
    ratings = top_n.get("predicted_rating", top_n.score)
    reasons = top_n.get("because", [None] * len(top_n))

    def name(item: int | str) -> object:
        return _item_name(model, titles, model.items.ids.position(item))

    return [
        _RatedItem(name(item), rating, None if pd.isna(because) else name(because))
        for item, rating, because in zip(top_n.item.tolist(), ratings, reasons, strict=True)
    ]


def _sample_users(
    estimator: Recommender, history: Ratings | None, titles: pa.Array | None, exclude_seen: bool
) -> list[_SampleUser]:
    """Return samples for a light, a median and a heavy user, and for a visitor without ratings."""
    model = estimator._fitted()
    by_activity = np.argsort(model.users.counts, kind="stable")
    rows = by_activity[np.unique((_SAMPLE_QUANTILES * len(by_activity)).astype(int))]
    labels = model.users.labels[rows]
    reasons = exclude_seen and model.can_blend
    lists = estimator.recommend(
        labels, _SAMPLE_LENGTH, exclude_seen=exclude_seen, history=history, reasons=reasons
    )
    assert lists is not None
    samples = [
        _SampleUser(
            user=label,
            n_ratings=int(model.users.counts[row]),
            favourites=_favourites(model, titles, row),
            recommended=_recommended(model, titles, lists[lists.user == label]),
        )
        for row, label in zip(rows, labels, strict=True)
    ]
    for_visitor = _recommended(model, titles, estimator.recommend_for(None, _SAMPLE_LENGTH))
    return [*samples, _SampleUser(None, 0, [], for_visitor)]


def _extremes(part: RatingColumns, found: SourcePeriod) -> np.ndarray:
    """Return the first and the last of a partition's times, without those of a wrong clock."""
    assert part.times is not None
    seconds = to_seconds(part.times, found.unit)
    seconds = seconds[np.isfinite(seconds) & ~found.period.is_odd(seconds)]
    return np.array([seconds.min(), seconds.max()]) if len(seconds) else seconds


def _dates(test: EncodedRatings, runner: Runner) -> list[str]:
    """Return the first and the last day of `test` in words, or nothing if it has no times."""
    if (found := period_of_source(test, runner)) is None:
        return []
    seconds = np.concatenate(runner.gather(runner.map(_extremes, test.parts, found)))
    days = [int(end // SECONDS_A_DAY) for end in (seconds.min(), seconds.max())]
    if found.unit == SECONDS_A_DAY:  # small numbers, which may as well count weeks
        return [f"time {day}" for day in days]
    return [str(np.datetime64(day, "D")) for day in days]


def _scores_with_repeats(model: Recommender, test: Ratings, train: Ratings | None) -> Scores:
    """Return the scores of lists that may repeat a user's items, if the test shows many repeats."""
    scores = model.evaluate(test, history=train, exclude_seen=False)
    own, popular = (scores.get(key) or 0 for key in ("repeat_baseline_ndcg", "baseline_ndcg"))
    return scores if own > popular else {}


def _figures(
    estimator: Recommender, test: Ratings | None, train: Ratings | None
) -> dict[str, Figure]:
    """Return those plots for which there is data, by their names in the template."""
    model, figures = estimator._fitted(), {}
    has_training_data = train is not None or model.users.rated is not None
    if has_training_data:
        figures["spread"] = plots.head_and_tail(estimator, train, LIST_LENGTH)
    if has_training_data and test is not None and ListModel in model:
        figures["trade"] = plots.accuracy_and_coverage(estimator, test, train, LIST_LENGTH)
    if Factors not in model:
        return figures
    figures["learning"] = plots.learning_curves(estimator)
    if test is not None or has_training_data:
        plotted = train if test is None else test
        figures["activity"] = plots.error_by_activity(estimator, plotted)
        figures["residuals"] = plots.residuals(estimator, plotted)
    if has_training_data:
        figures["balance"] = plots.block_balance(estimator, train)
    return figures


def write_report(
    model: Recommender,
    out: str | os.PathLike[str],
    ratings: object = None,
    *,
    history: object = None,
    titles: TitlesLike | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Write an HTML page with a verdict on a model, its metrics, plots and sample recommendations.

    Parameters
    ----------
    out
        The file to write, ending in .html or .htm.
    ratings
        Held-out ratings to score. Without them, the plots of errors show the training ratings.
    history
        The training ratings, for a model that does not keep them.
    titles
        Items' titles, as a file, a table or a mapping.
    storage_options
        fsspec's options for an `out` that is a URL.
    """
    fitted = model._fitted()
    titled = Titles.read(titles, fitted.items.ids, "item")
    test = None if ratings is None else model.read_ratings(ratings)
    train = None if history is None else model.read_ratings(history)
    inputs = [path for part in (test, train) if part is not None for path in part.origin.paths]
    path = locate(checks.path("out", out), storage_options)
    check_out(path, [*inputs, titled.path], [".html", ".htm"])
    has_training_ratings = train is not None or fitted.users.rated is not None

    events = Factors not in fitted
    if events:
        need_ratings(fitted, train)
    figures = _figures(model, test, train)
    scores: Scores = {}
    repeats: Scores = {}
    dates: list[str] = []
    if test is not None:
        cutoff = LIST_LENGTH if has_training_ratings else None
        scores = model.evaluate(test, n=cutoff, history=train)
        repeats = _scores_with_repeats(model, test, train) if events else {}
        if not (fitted.events and fitted.events.positions):
            with model._runner() as runner:
                dates = test.run_pass(runner, _dates)

    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = template.render(
        version=__version__,
        overview=overview(fitted, len(model._epochs)),
        scores=scores,
        repeats=repeats,
        dates=dates,
        events=events,
        blends=fitted.can_blend,
        types=fitted.event_types,
        n=LIST_LENGTH,
        has_training_ratings=has_training_ratings,
        findings=verdict(scores, LIST_LENGTH) + verdict(repeats, LIST_LENGTH),
        images={name: _data_url(figure) for name, figure in figures.items()},
        samples=_sample_users(model, train, titled.titles, exclude_seen=has_training_ratings),
    )
    with replacing(path) as stream:
        stream.write(page.encode())
