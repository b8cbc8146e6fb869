"""A model that has only the items' features, for a service that has no events yet.

Its first update with ratings or events is a fit, and decides which of the two it learns from.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, NoRatingsError
from bsvd_dask.factors.methods.registry import IMPLICIT
from bsvd_dask.features.fit import Catalogue, learn_features
from bsvd_dask.features.part import Features
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.location import StorageOptions
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.options import list_options
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.settings import ListFitOptions
from bsvd_dask.item_item.tasks import start_of
from bsvd_dask.item_item.weights import Task
from bsvd_dask.kernels.memory import LANES, aligned_zeros
from bsvd_dask.model.model import EventLog, Model, Side
from bsvd_dask.model.reindex import keep_rows
from bsvd_dask.recommender.arguments import RatingsLike, training_data
from bsvd_dask.recommender.features import GivenFeatures, encode_tables, read_tables
from bsvd_dask.updates.update import FullRefit, Outcome, UpdateReport


def _blank_lists(n_items: int, options: ListFitOptions) -> ListModel:
    lists = replace(
        ListModel.untrained(n_items, Confidence(events=True), options),
        vectors=aligned_zeros(n_items, LANES),
        eigenvalues=np.zeros(LANES, np.float32),
        n_neighbors=1,  # Any number above 0 allows neighbours by content.
    )
    return replace(lists, weights={t: start_of(lists, t) for t in (Task(), Task("unknown"))})


def fit_blank(
    features: GivenFeatures,
    parameters: Mapping[str, Any],
    storage_options: StorageOptions | None,
    resources: Resources,
) -> Model:
    """Return the model of these `features` alone. Those of the items must be given."""
    nobody = Ids(pa.array([], pa.int64()), True)
    catalogues = encode_tables(read_tables(features, storage_options), [nobody, nobody])
    assert catalogues[1] is not None
    ids = Ids.sort(catalogues[1].ids, maybe_numbers=True)
    users = Side(nobody, np.zeros(0, np.int64), rated=CSR.empty(0))
    items = Side(ids, np.zeros(len(ids), np.int64))
    lists = _blank_lists(len(ids), list_options(parameters, events=True))
    with resources.open() as runner:
        model = Model(users, items, IMPLICIT, (lists,), EventLog())
        return learn_features(model, catalogues, None, runner)


def forget_blank(model: Model, users: np.ndarray, items: np.ndarray, runner: Runner) -> Outcome:
    """Return a blank `model` without the rows `users` and `items`, and what only they had."""
    if len(np.unique(items)) == model.shape[1]:
        raise InputError("That would forget every item. Delete the model instead.")
    for axis, rows in enumerate((users, items)):
        model = keep_rows(model, axis, np.isin(np.arange(model.shape[axis]), rows, invert=True))
    catalogues = Catalogue.of(model, 0), Catalogue.of(model, 1)
    model = learn_features(model.without_part(Features), catalogues, None, runner)
    return Outcome(model, UpdateReport())


def first_update(model: Model, method: str, X: RatingsLike | None) -> Outcome:
    """Return the need to fit a blank `model` to `X` or, if `X` has nothing, the model as it is."""
    if X is not None:
        with suppress(NoRatingsError):
            n = len(ratings := training_data(method, X))
            reason = "the model had only features"
            return Outcome(FullRefit(reason, ratings, model), UpdateReport(n, n, reason))
    return Outcome(model, UpdateReport())
