"""The options of every call that makes lists, and their one check."""

from typing import NamedTuple

from bsvd_dask import checks
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.data.time_units import parse_time, to_seconds, unclear_time
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import Factors, time_binning
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import Horizon
from bsvd_dask.serving.caps import Caps
from bsvd_dask.serving.filters import Filter
from bsvd_dask.serving.top_n import TopNQuery

_EARLY_1973 = 1e8  # in seconds since 1970


class ListOptions(NamedTuple):
    """The arguments that shape lists, not yet checked. `Recommender.recommend` describes them."""

    n: object = 1
    by: str | None = None
    popularity: object = None
    diversity: object = 0
    reasons: bool = False
    exclude_seen: bool = True
    items: object = None  # or users, in lists of users
    exclude_items: object = None  # likewise
    min_ratings: object = None
    max_per: object = None
    at: object = None


def _time_in_seconds(model: Model, at: object) -> float | None:
    """Convert the option `at`, which is a date, its text or a number, to seconds."""
    if at is None:
        return None
    if (binning := time_binning(model)) is None:
        raise InputError(
            'at= needs a model that varies with time. Fit with method="temporal".', "at", "method"
        )
    parsed = parse_time(at)
    seconds = to_seconds(parsed, binning.unit)
    # A number such as 2024 or 20241231 is meant as a date, but as seconds it would be in 1970.
    is_number = parsed.dtype.kind != "M"
    if is_number and 0 < seconds[0] < _EARLY_1973 < binning.start:
        raise unclear_time(at)
    return float(seconds[0])


def _horizon(model: Model, by: str | None, visit: CSR | None) -> Horizon:
    """Return what the lists are for. Refuse `by="next"` if the model has learnt no order."""
    lists, is_in_order = model.get(ListModel), visit is not None and visit.times is not None
    if lists is not None and lists.knows_order:
        return "next" if by == "next" or (by is None and is_in_order) else "ahead"
    if by != "next":
        return "ahead"
    options: tuple[str, ...]
    if model.events is None or lists is None:
        cause, options = 'is of ratings. Fit them as events, with method="implicit"', ("method",)
    elif lists.options.half_life is None:
        cause, options = 'was told to ignore it. Fit again with half_life="auto"', ("half_life",)
    elif model.events.time_unit is None:
        cause = "learnt from events without times. Fit again with timestamp= or position="
        options = "timestamp", "position"
    else:
        cause, options = "comes from an older version. Fit it again, or update it", ()
    message = f'by="next" needs the order of events, but this model {cause}, or leave by= out.'
    raise InputError(message, "by", *options)


def make_query(
    model: Model, options: ListOptions, axis: int = 1, visit: CSR | None = None
) -> TopNQuery:
    """Check the options for top-N lists of items (axis 1) or of users (axis 0).

    After a `visit` (see visitor.py) that is in order, lists are by default for the next event.
    """
    by, popularity = options.by, options.popularity
    checks.choice("reasons", options.reasons, (True, False))
    checks.choice("by", by, (None, "blend", "rating", "next"))
    if by == "blend" and not model.can_blend:
        raise InputError(
            'by="blend" needs the list model. Fit with ranking=True, or use by="rating".',
            "by",
            "ranking",
        )
    if by == "rating" and Factors not in model:
        raise InputError("A model of events predicts no ratings. Leave by= out.", "by")
    filters = options.items, options.exclude_items, options.min_ratings
    passing = Filter.of(model.sides[axis], "item" if axis else "user", *filters)
    query = TopNQuery(
        n=checks.whole("n", options.n, 1, MAX_IDS),
        by="blend" if model.can_blend and by != "rating" else "rating",
        horizon=_horizon(model, by, visit),
        popular_if_unknown=by != "rating",
        filter=passing,
        caps=Caps.of(model, options.max_per, passing.allowed),
        seconds=_time_in_seconds(model, options.at),
        exclude_seen=options.exclude_seen,
        repeats=model.events is not None and not options.exclude_seen,
        popularity=0.0 if popularity is None else checks.between("popularity", popularity, -1, 1),
        diversity=checks.between("diversity", options.diversity, 0, 1),
        reasons=options.reasons,
    )
    if query.popularity:
        require_blend(query, "popularity=", "popularity")
    if query.reasons:
        require_blend(query, "reasons=True", "reasons")
    if query.diversity and query.by == "rating" and not model[Factors].n_factors:
        raise InputError(
            "diversity= compares the items' factors, and this model has none. Fit one with "
            "n_factors above 0.",
            "diversity",
            "n_factors",
        )
    return query


def make_neighbor_query(model: Model, options: ListOptions, axis: int) -> TopNQuery:
    """Check the options for lists of similar users (axis 0) or items."""
    if options.by == "next":
        raise InputError(
            'by="next" ranks for a user\'s next event, and similarity has no order. Leave by= out. '
            "For what follows an item, recommend to a visitor who has only that one.",
            "by",
        )
    return make_query(model, options, axis)


def require_blend(query: TopNQuery, purpose: str, *options: str) -> None:
    """Refuse a query that ranks by predicted ratings alone. `purpose` is the message's subject."""
    if query.by != "blend":
        raise InputError(
            f"{purpose} needs the list model, but these lists go by predicted ratings alone. "
            'Leave by="rating" out, and fit with ranking=True.',
            *options,
            "by",
            "ranking",
        )
