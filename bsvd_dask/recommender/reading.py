"""What the estimator knows and says about its input."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from bsvd_dask.data.input_report import InputReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import InputError
from bsvd_dask.recommender.arguments import RatingsLike, ratings_of
from bsvd_dask.recommender.state import RecommenderState


def refuse_fit_parameters(parameters: Mapping[str, object]) -> None:
    """Refuse the keyword arguments that `fit` does not have.

    `sample_weight` is not in its signature, because that is how scikit-learn's meta-estimators
    learn that weights are not supported.
    """
    for name, value in parameters.items():
        if name != "sample_weight":
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}")
        if value is not None:
            raise InputError(
                "fit does not support sample_weight: every rating counts the same. Leave it out "
                "or, with metadata routing, request it only for scoring."
            )


def feature_attributes(X: RatingsLike, ratings: Ratings) -> dict[str, object]:
    """Return scikit-learn's `n_features_in_` and, for named columns, `feature_names_in_`."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    attributes: dict[str, object] = {
        "n_features_in_": shape[1] if len(shape) == 2 else ratings.origin.width or 3
    }
    names = list(getattr(X, "column_names", getattr(X, "columns", ()))) if len(shape) == 2 else []
    if names and all(isinstance(name, str) for name in names):
        attributes["feature_names_in_"] = np.array(names, object)
    return attributes


class ReadingMethods(RecommenderState):
    """The part of `Recommender` that reads further ratings, and reports on them."""

    def read_ratings(self, source: RatingsLike, **options: Any) -> Ratings:
        """Read `source` like `bsvd_dask.read_ratings`, reusing the training source's options.

        Those options apply wherever the columns match. `update`, `fold_in` and `evaluate` already
        read their input this way, so call this only to add or override an option.
        """
        return ratings_of(source, model=self._fitted(), **options).for_reuse(self._resources())

    @contextmanager
    def _reporting(self, ratings: Ratings, *, batch: bool = False) -> Iterator[None]:
        """Warn of what looks wrong in `ratings`, and keep their report as `input_report_`.

        The warnings come before the block's work if the ratings have been read, and otherwise
        after it. A `batch` is new ratings for a model that exists.
        """

        def warned_report() -> InputReport | None:
            if (report := ratings.report) is not None:
                report = report.for_batch() if batch else report
                report.warn(stacklevel=6 if batch else 5)  # a batch is read by a helper
            return report

        report = warned_report()
        yield
        if report := report or warned_report():
            self.input_report_ = report.to_dict()
