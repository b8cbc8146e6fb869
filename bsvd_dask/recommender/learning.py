"""Training from scratch: `fit`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import InputError
from bsvd_dask.io.location import StorageOptions, locate
from bsvd_dask.io.options import Reading
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.recommender.arguments import RatingsLike, ratings_of
from bsvd_dask.recommender.reading import ReadingMethods, feature_attributes, refuse_fit_parameters
from bsvd_dask.training.job import Job, choose_device
from bsvd_dask.training.loop import train
from bsvd_dask.training.progress import Progress


def _validation_ratings(validation: RatingsLike | None, reading: Reading) -> Ratings | None:
    """Return `fit`'s `validation`, which may also be scikit-learn's `(X, y)`, as `Ratings`."""
    if (
        isinstance(validation, tuple | list)
        and len(validation) == 2
        and np.ndim(validation[0]) == 2
    ):
        return ratings_of(*validation, remembered=reading)
    return None if validation is None else ratings_of(validation, remembered=reading)


class LearningMethods(ReadingMethods):
    """The part of `Recommender` that learns from ratings."""

    def fit(
        self,
        X: RatingsLike,
        y: object = None,
        *,
        validation: RatingsLike | None = None,
        callback: Callable[[EpochReport], object] | None = None,
        storage_options: StorageOptions | None = None,
        **unsupported: object,
    ) -> Self:
        """Learn from ratings. A fit that fails leaves the estimator as it was.

        Parameters
        ----------
        X
            Anything that `read_ratings` takes, its result, or that of `to_blocks`. With `y`, two
            columns of ids.
        validation
            Ratings to score after each epoch, or a tuple of pairs and ratings. The best epoch is
            kept. Without `tol`, "biased" stops early when a quarter of `n_epochs`, and at least
            five, have passed without a better one.
        callback
            Called with an `EpochReport` after each epoch. Returning True stops the fit.
        storage_options
            fsspec's options for a `checkpoint_dir` that is a URL.
        """
        refuse_fit_parameters(unsupported)
        solver = make_solver(self._parameters())
        parameters = self._learning_parameters()
        seed = checks.seed(self.random_state)
        n_stripes = check_stripes(self.n_blocks)
        checks.choice("keep_ratings", self.keep_ratings, ("auto", True, False))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        checks.choice("verbose", self.verbose, ("auto", True, False))
        if callback is not None and not callable(callback):
            raise InputError(
                f"callback must be a function of one argument, not {callback!r}.", "callback"
            )
        checkpoint_dir = None
        if self.checkpoint_dir is not None:
            folder = checks.path("checkpoint_dir", self.checkpoint_dir)
            checkpoint_dir = locate(folder, storage_options)
        ratings = X if isinstance(X, Blocks) and y is None else ratings_of(X, y)
        source = ratings_of(ratings)
        held_out = _validation_ratings(validation, source.origin.reading)

        with self._reporting(source), self._runner() as runner:
            device = choose_device(self.device, runner)
            with Progress(self.verbose, solver.settings.n_epochs, device) as progress:

                def report(epoch: EpochReport) -> bool:
                    progress.show(epoch)
                    answer = callback(epoch) if callback is not None else None
                    return isinstance(answer, bool | np.bool_) and bool(answer)

                job = Job(
                    ratings,
                    solver,
                    validation=held_out,
                    seed=seed,
                    n_stripes=n_stripes,
                    device=device,
                    checkpoint_dir=checkpoint_dir,
                    keep_ratings=self.keep_ratings,
                    on_epoch=report,
                )
                model, epochs = train(job, runner)
        self.device_ = device
        with self._write_lock():
            for name in ("unused_ratings_", "last_update_", "feature_names_in_"):
                vars(self).pop(name, None)
            self._fit_parameters = parameters
            vars(self).update(feature_attributes(X, source))
            self._set_model(replace(model, reading=source.origin.reading), epochs)
            self._is_fresh_fit, self._checkpoint = True, checkpoint_dir
        return self
