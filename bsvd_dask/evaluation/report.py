"""One self-contained HTML page about a fitted model."""

import base64
from importlib.resources import files
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from bsvd_dask import __version__, checks
from bsvd_dask.evaluation import plots
from bsvd_dask.io.atomic import replacing
from bsvd_dask.io.titles import read_titles
from bsvd_dask.io.writers import check_out
from bsvd_dask.model.overview import overview
from bsvd_dask.recommender import Recommender

_LENGTH, _SAMPLE_LENGTH = 10, 5
_SAMPLES = 0.1, 0.5, 0.9  # users at these quantiles of activity


def _image(figure: Figure) -> str:
    figure.savefig(stream := BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def _samples(estimator: Recommender, history: Any, titles: Any, seen: bool) -> list[dict[str, Any]]:
    model = estimator._fitted()
    users, items, rated = model.users, model.items, model.users.rated
    by_activity = np.argsort(users.counts, kind="stable")
    rows = np.unique((np.array(_SAMPLES) * len(by_activity)).astype(int))
    lists = estimator.recommend(
        users.labels[by_activity[rows]], _SAMPLE_LENGTH, exclude_seen=seen, history=history
    )

    def name(row: int) -> Any:
        return (titles is not None and titles[row].as_py()) or items.labels[row]

    def entries(listed: Any) -> list[tuple[Any, float]]:
        found = map(items.ids.position, listed.item.tolist())
        return list(zip(map(name, found), listed.predicted_rating, strict=True))

    assert lists is not None
    samples = []
    for row in by_activity[rows]:
        own = [] if rated is None else list(zip(*rated.cut(row, row + 1).arrays[:2], strict=True))
        own.sort(key=lambda rating: (-rating[1], -items.counts[rating[0]]))
        samples.append(
            {
                "user": users.labels[row],
                "count": int(users.counts[row]),
                "favourites": [(name(item), value) for item, value in own[:_SAMPLE_LENGTH]],
                "listed": entries(lists[lists.user == users.labels[row]]),
            }
        )
    return [*samples, {"listed": entries(estimator.recommend_for(None, _SAMPLE_LENGTH))}]


def write_report(
    model: Recommender, out: Any, ratings: Any = None, *, history: Any = None, titles: Any = None
) -> None:
    """Write a page with a model's scores, plots and sample recommendations.

    Parameters
    ----------
    ratings
        Held-out ratings to score. Without them, the plots of errors show the training ratings.
    history
        The training ratings, for a model that does not keep them.
    titles
        A file of item ids and their titles.
    """
    fitted = model._fitted()
    names = None if titles is None else read_titles(checks.path("titles", titles), fitted.items.ids)
    ratings, history = (None if r is None else model.read_ratings(r) for r in (ratings, history))
    inputs = [path for r in (ratings, history) if r is not None for path in r.origin.paths]
    check_out(checks.path("out", out), [*inputs, titles], [".html", ".htm"])
    trained = history is not None or fitted.users.rated is not None
    scored, figures = (
        history if ratings is None else ratings,
        {"learning": plots.learning_curves(model)},
    )
    if ratings is not None or trained:
        figures["activity"] = plots.error_by_activity(model, scored)
        figures["residuals"] = plots.residuals(model, scored)
    if trained:
        figures["balance"] = plots.block_balance(model, history)
    scores = None
    if ratings is not None:
        scores = model.evaluate(ratings, n=_LENGTH if trained else None, history=history)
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
        n=_LENGTH,
        trained=trained,
        images={name: _image(figure) for name, figure in figures.items()},
        samples=_samples(model, history, names, trained),
    )
    with replacing(out) as stream:
        stream.write(page.encode())
