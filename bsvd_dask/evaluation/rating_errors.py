"""RMSE and MAE of predicted ratings, beside two baselines: the mean, and biases alone.

Standard errors come from the delta method, and treat the test ratings as independent. The gain
over the baseline is a paired comparison, so its standard error is far smaller than the RMSE's.
"""

import math
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.model import Model
from bsvd_dask.tuning.metrics import Scores

_GROUPS = ("known", "new_user", "new_item")


class PredictionErrors(NamedTuple):
    """Prediction minus rating, for each rating."""

    model: np.ndarray
    baseline: np.ndarray  # of the bias-only predictor


def prediction_errors(
    part: RatingColumns, model: Model, rows: list[np.ndarray]
) -> PredictionErrors:
    """Return the errors on one partition. `rows` has the model's row for each side's codes."""
    users, items = rows[0][part.users], rows[1][part.items]
    return PredictionErrors(
        model=model[Factors].predict(users, items, model.seconds(part.times)) - part.ratings,
        baseline=model[Factors].baseline(users, items) - part.ratings,
    )


def _error_sums(part: RatingColumns, model: Model, rows: list[np.ndarray]) -> dict[str, float]:
    """Return the named sums over one partition from which all scores follow."""
    errors = prediction_errors(part, model, rows)
    squared, baseline_squared = np.square(errors.model), np.square(errors.baseline)
    sums = {
        "squared": squared.sum(),
        "absolute": np.abs(errors.model).sum(),
        "baseline_squared": baseline_squared.sum(),
        "mean_squared": np.square(part.ratings - np.float64(model[Factors].mean)).sum(),
        # The second moments of the two squared errors.
        "model_model": np.einsum("n,n", squared, squared),
        "model_baseline": np.einsum("n,n", squared, baseline_squared),
        "baseline_baseline": np.einsum("n,n", baseline_squared, baseline_squared),
    }
    new_user, new_item = (rows[0] < 0)[part.users], (rows[1] < 0)[part.items]
    for group, mask in zip(_GROUPS, (~(new_user | new_item), new_user, new_item), strict=True):
        sums[f"{group}_count"] = np.count_nonzero(mask)
        sums[f"{group}_squared"] = squared.sum(where=mask)
    return sums


def _standard_errors(means: dict[str, float], n: int) -> Scores:
    """Return the standard errors of `rmse` and of `baseline_rmse - rmse`."""
    mse = np.array([means["squared"], means["baseline_squared"]])
    mixed = means["model_baseline"]
    second_moments = np.array([[means["model_model"], mixed], [mixed, means["baseline_baseline"]]])
    covariance = (second_moments - np.outer(mse, mse)) / (n - 1)  # of the two MSEs
    slopes = np.divide(0.5, np.sqrt(mse), out=np.zeros(2), where=mse > 0)  # d sqrt(x) / dx
    gradients = {"rmse_error": slopes * [1, 0], "rmse_gain_error": slopes * [-1, 1]}
    return {name: math.sqrt(max(g @ covariance @ g, 0)) for name, g in gradients.items()}


def score_predictions(
    test: EncodedRatings, model: Model, rows: list[np.ndarray], runner: Runner
) -> Scores:
    """Return RMSE, MAE, the baselines' RMSE and standard errors on `test`, by name.

    If `test` has unknown ids, there is also an RMSE for each of `_GROUPS`. `rows` is the result of
    `Model.rows_of`.
    """
    (sent_model,) = runner.send([model.without_ratings], once=True)
    (sent_rows,) = runner.send([rows])
    parts = runner.gather(runner.map(_error_sums, test.parts, sent_model, sent_rows))
    sums = {name: math.fsum(part[name] for part in parts) for name in parts[0]}
    n = len(test)
    means = {name: total / n for name, total in sums.items()}
    scores: Scores = {
        "rmse": means["squared"] ** 0.5,
        "mae": means["absolute"],
        "baseline_rmse": means["baseline_squared"] ** 0.5,
        "mean_rmse": means["mean_squared"] ** 0.5,
    }
    if n > 1:
        scores |= _standard_errors(means, n)
    if sums["known_count"] < n:
        for group in _GROUPS:
            if count := int(sums[f"{group}_count"]):
                scores[f"{group}_rmse"] = (sums[f"{group}_squared"] / count) ** 0.5
                scores[f"{group}_ratings"] = count
    return scores
