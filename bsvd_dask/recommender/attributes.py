"""The estimator's fitted attributes, by name. `BlockSVD` describes them."""

from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from bsvd_dask.data.input_report import InputReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.epochs import EpochReport, best_epoch
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import RatingsLike


def of_model(model: Model) -> dict[str, object]:
    """Return the attributes that show `model`."""
    factors = Factors.shown_for(model)
    attributes: dict[str, object] = {
        "global_mean_": factors.offset,
        "method_": model.method,
        "keeps_ratings_": model.users.rated is not None,
    }
    for name, side, values in zip(("user", "item"), model.sides, factors.sides, strict=True):
        attributes[f"{name}_ids_"] = side.labels
        attributes[f"{name}_factors_"] = values.factors
        attributes[f"{name}_bias_"] = values.bias
    return attributes


def of_epochs(epochs: tuple[EpochReport, ...]) -> dict[str, object]:
    """Return `history_` and `best_epoch_`."""
    history = pd.DataFrame(map(asdict, epochs), columns=[each.name for each in fields(EpochReport)])
    return {
        "history_": history.astype({"validation_rmse": float}),
        "best_epoch_": best_epoch(epochs).epoch if epochs else 0,
    }


def of_input(X: RatingsLike, ratings: Ratings, report: InputReport | None) -> dict[str, object]:
    """Return `n_features_in_`, any `input_report_` and, for named columns, `feature_names_in_`."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    attributes: dict[str, object] = {
        "n_features_in_": shape[1] if len(shape) == 2 else ratings.origin.roles.schema.width or 3
    }
    names = list(getattr(X, "column_names", getattr(X, "columns", ()))) if len(shape) == 2 else []
    if names and all(isinstance(name, str) for name in names):
        attributes["feature_names_in_"] = np.array(names, object)
    if report:
        attributes["input_report_"] = report.to_dict()
    return attributes
