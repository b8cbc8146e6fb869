"""The parameters of `BlockSVD` that concern the list model, checked."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.item_item.settings import ListFitOptions

_MAX_RANK, _MAX_NEIGHBORS = 1024, 4096


def list_options(parameters: Mapping[str, object], *, events: bool) -> ListFitOptions:
    """Check `BlockSVD`'s parameters for the list model. For events, `n_factors` is its rank."""
    options = ListFitOptions(seed=checks.seed(parameters["random_state"]))
    if events and (rank := parameters["n_factors"]) is not None:
        options = options._replace(rank=checks.whole("n_factors", rank, 1, _MAX_RANK))
    if (given := parameters["n_neighbors"]) is not None:
        n_neighbors = checks.whole("n_neighbors", given, 0, _MAX_NEIGHBORS)
        options = options._replace(n_neighbors=n_neighbors)
    half_life = parameters["half_life"]
    if half_life is None:
        return options._replace(half_life=None)
    if isinstance(half_life, str) and half_life == "auto":
        return options
    days = checks.number("half_life", in_days(half_life), zero=False)
    return options._replace(half_life=float(days * SECONDS_A_DAY))


def in_days(half_life: object) -> object:
    """Return a `timedelta` as its number of days, and anything else as it is."""
    if isinstance(half_life, np.timedelta64):
        return float(half_life / np.timedelta64(1, "D"))
    return half_life / timedelta(days=1) if isinstance(half_life, timedelta) else half_life
