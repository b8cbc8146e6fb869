"""Training from scratch: `fit`."""

import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import InputError, InputWarning
from bsvd_dask.io.location import Location, StorageOptions, locate
from bsvd_dask.io.options import Reading
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.recommender.arguments import RatingsLike, ratings_of
from bsvd_dask.recommender.features import (
    FeaturesLike,
    GivenFeatures,
    feature_report,
    read_for_fit,
    with_features,
)
from bsvd_dask.recommender.reading import ReadingMethods, feature_attributes, refuse_fit_parameters
from bsvd_dask.recommender.state import training_data
from bsvd_dask.training.device_choice import DeviceChoice
from bsvd_dask.training.events import train_on_events, unused_parameters
from bsvd_dask.training.job import Job
from bsvd_dask.training.list_fit import list_options
from bsvd_dask.training.loop import FitResult
from bsvd_dask.training.progress import Progress
from bsvd_dask.training.train import train

logger = logging.getLogger("bsvd_dask")


def _validation_ratings(validation: RatingsLike | None, reading: Reading) -> Ratings | None:
    """Return `fit`'s `validation`, which may also be scikit-learn's `(X, y)`, as `Ratings`."""
    if validation is None:
        return None
    if (
        isinstance(validation, tuple | list)
        and len(validation) == 2
        and np.ndim(validation[0]) == 2
    ):
        return ratings_of(*validation, remembered=reading)
    ratings = ratings_of(validation, remembered=reading)
    if ratings.events:
        raise InputError("validation has no ratings. Name their column with rating=.", "rating")
    return ratings


class LearningMethods(ReadingMethods):
    """The part of `Recommender` that learns from ratings."""

    def fit(
        self,
        X: RatingsLike,
        y: object = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
        validation: RatingsLike | None = None,
        callback: Callable[[EpochReport], object] | None = None,
        storage_options: StorageOptions | None = None,
        **unsupported: object,
    ) -> Self:
        """Learn from ratings or events. A fit that fails leaves the estimator as it was.

        Parameters
        ----------
        X
            Anything that `read_ratings` takes, its result, or that of `to_blocks`. With `y`, two
            columns of ids.
        item_features, user_features
            A file or a table with a column of ids, and any numbers, categories, tags or text. Or a
            tuple of ids and a matrix. Ids that have features and no ratings join the model.
            `feature_report_` says how each column was taken.
        validation
            Ratings to score after each epoch, or a tuple of pairs and ratings. The best epoch is
            kept. Without `tol`, "biased" stops early when a quarter of `n_epochs`, and at least
            five, have passed without a better one.
        callback
            Called with an `EpochReport` after each epoch. Returning True stops the fit.
        storage_options
            fsspec's options for a `checkpoint_dir` or a file of features that is a URL.
        """
        refuse_fit_parameters(unsupported)
        started, parameters = time.perf_counter(), self._learning_parameters()
        check_stripes(self.n_blocks)
        checks.choice("keep_ratings", self.keep_ratings, ("auto", True, False))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        checks.choice("verbose", self.verbose, ("auto", True, False))
        if callback is not None and not callable(callback):
            raise InputError(
                f"callback must be a function of one argument, not {callback!r}.", "callback"
            )
        checkpoint_dir = None
        source = training_data(self, X, y)
        if self.checkpoint_dir is not None and not source.events:
            folder = checks.path("checkpoint_dir", self.checkpoint_dir)
            checkpoint_dir = locate(folder, storage_options)
        device = DeviceChoice(self.device)
        catalogues = read_for_fit(GivenFeatures(user_features, item_features), storage_options)
        with self._reporting(source):
            if source.events:
                model, epochs = self._fit_events(source, validation, device)
            else:
                blocks = X if isinstance(X, Blocks) and y is None else None
                held_out = _validation_ratings(validation, source.origin.reading)
                model, epochs = self._fit_ratings(
                    blocks or source, held_out, callback, checkpoint_dir, device
                )
        model = with_features(model, catalogues, source, self._resources())
        self.device_ = device.kind
        with self._write_lock():
            for name in ("unused_ratings_", "last_update_", "feature_names_in_"):
                vars(self).pop(name, None)
            self._fit_parameters = parameters
            vars(self).update(feature_attributes(X, source))
            self._set_model(replace(model, reading=source.origin.reading), epochs)
            self._is_fresh_fit, self._checkpoint = True, checkpoint_dir
        message = "Fitted the method %r to %d users and %d items in %.1f s."
        logger.info(message, model.method, *model.shape, time.perf_counter() - started)
        return self

    @property
    def feature_report_(self) -> pd.DataFrame:
        """A row for each column of features: how it was taken, and how much it explains."""
        return feature_report(self._fitted())

    def _fit_events(
        self, events: Ratings, validation: RatingsLike | None, device: DeviceChoice
    ) -> FitResult:
        options = list_options(self._parameters(), events=True)
        unused = unused_parameters(self._parameters()) + ["validation"] * (validation is not None)
        if unused:
            message = f"A fit of events has no epochs, so it does not use {', '.join(unused)}."
            warnings.warn(InputWarning(message, *unused), stacklevel=3)
        with self._runner() as runner:
            model = train_on_events(events, options, self.keep_ratings, device, runner)
        return FitResult(model, ())

    def _fit_ratings(
        self,
        ratings: Ratings | Blocks,
        held_out: Ratings | None,
        callback: Callable[[EpochReport], object] | None,
        checkpoint_dir: Location | None,
        device: DeviceChoice,
    ) -> FitResult:
        solver = make_solver(self._parameters())
        options = list_options(self._parameters(), events=False)
        if isinstance(options.half_life, float):
            raise InputError(
                'half_life is for events. Leave it out, or pass method="implicit" to take the '
                "ratings as counts.",
                "half_life",
                "method",
            )
        progress = Progress(self.verbose, solver.settings.n_epochs, device)
        with progress, self._runner() as runner:

            def report(epoch: EpochReport) -> bool:
                progress.show(epoch)
                answer = callback(epoch) if callback is not None else None
                return isinstance(answer, bool | np.bool_) and bool(answer)

            job = Job(
                ratings,
                solver,
                validation=held_out,
                seed=options.seed,
                n_stripes=check_stripes(self.n_blocks),
                list_options=options,
                device=device,
                checkpoint_dir=checkpoint_dir,
                keep_ratings=self.keep_ratings,
                on_epoch=report,
            )
            return train(job, runner)
