"""The option `popularity`: moving lists towards the head or the long tail of the catalogue.

A personal score is proportional to a power of the item's number of users (model/list_model.py).
The option adds to that exponent. Below 0, it also weakens the term that is popularity alone.
"""

from dataclasses import replace
from functools import lru_cache, partial

from bsvd_dask.model.list_model import ListModel
from bsvd_dask.model.model import Model, Side

# What a `popularity` of 1 adds to the exponent. With a much lower exponent, everybody would get the
# same rare items.
_EXPONENT_RANGE = 0.4
# The share of `Settings.cold_start` that a `popularity` of -1 removes. It is below 1, so that a
# user without a history still gets a meaningful order.
_COLD_START_RANGE = 0.9
_CACHED_SETTINGS = 4  # each holds an index of the items


def _steer(lists: ListModel, items: Side, popularity: float) -> tuple[ListModel, Side]:
    """Return `lists` with its settings shifted by `popularity`, and the items with an empty cache.

    `lists` already includes the content scores. The items' features are dropped, so that
    `Model.scoring_lists` does not add them a second time.
    """
    old, towards_tail = lists.settings, max(-popularity, 0)
    settings = old._replace(
        popularity=old.popularity + _EXPONENT_RANGE * popularity,
        fallback=old.fallback * (1 - towards_tail),
        cold_start=old.cold_start * (1 - _COLD_START_RANGE * towards_tail),
    )
    return lists.with_settings(settings), replace(items, features=None)


def steered(model: Model, popularity: float) -> Model:
    """Return a copy of `model` with the option `popularity` built into its settings."""
    if not popularity:
        return model
    lists, items = model.scoring_lists, model.items
    assert lists is not None
    # The cache gets a copy of the side that holds it. A reference cycle would keep a replaced
    # model in memory until the garbage collector runs.
    versions = items.cached(
        "steered", lambda: lru_cache(_CACHED_SETTINGS)(partial(_steer, lists, replace(items)))
    )
    steered_lists, steered_items = versions(popularity)
    return replace(model, lists=steered_lists, items=steered_items)
