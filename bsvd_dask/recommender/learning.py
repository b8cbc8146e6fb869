"""The methods that change the model: `fit`, `fold_in` and `update`."""

import warnings
from collections.abc import Callable
from typing import Self

import numpy as np

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import InputError
from bsvd_dask.methods import fold_in
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.recommender.arguments import RatingsLike, optional_ratings, ratings_of
from bsvd_dask.recommender.state import RecommenderState
from bsvd_dask.training.job import Job, choose_device
from bsvd_dask.training.loop import train
from bsvd_dask.training.progress import Progress
from bsvd_dask.training.update import update


def _validation_ratings(validation: RatingsLike | None) -> Ratings | None:
    """Return `fit`'s `validation`, which may also be scikit-learn's `(X, y)`, as `Ratings`."""
    if (
        isinstance(validation, tuple | list)
        and len(validation) == 2
        and np.ndim(validation[0]) == 2
    ):
        return ratings_of(*validation)
    return optional_ratings(validation)


class LearningMethods(RecommenderState):
    """The part of `Recommender` that learns from ratings."""

    def fit(
        self,
        X: RatingsLike,
        y: object = None,
        *,
        validation: RatingsLike | None = None,
        callback: Callable[[EpochReport], object] | None = None,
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
        """
        solver = make_solver(self._parameters())
        seed = checks.seed(self.random_state)
        n_stripes = check_stripes(self.n_blocks)
        checks.choice("keep_ratings", self.keep_ratings, ("auto", True, False))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        checks.choice("verbose", self.verbose, ("auto", True, False))
        if callback is not None and not callable(callback):
            raise InputError(
                f"callback must be a function of one argument, not {callback!r}.", "callback"
            )
        ratings = X if isinstance(X, Blocks) and y is None else ratings_of(X, y)
        held_out = _validation_ratings(validation)

        with self._runner() as runner:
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
                    checkpoint_dir=self.checkpoint_dir,
                    keep_ratings=self.keep_ratings,
                    on_epoch=report,
                )
                model, epochs = train(job, runner)
        self.device_ = device
        with self._write_lock():
            vars(self).pop("unused_ratings_", None)
            return self._set_model(model, epochs)

    def fold_in(self, X: RatingsLike) -> Self:
        """Add the new users and items of `X` by ridge regression, and change no existing row.

        A warning and `unused_ratings_` say how many ratings were of no use: those of a known user
        and a known item, which are for `update`, and those that no rating links to a known id.
        """
        with self._write_lock(), self._runner() as runner:
            model = self._fitted()
            ids, columns = ratings_of(X).collect(runner)
            model, unused = fold_in.fold_in(model, ids, columns)
            if unused:
                warnings.warn(
                    f"fold_in could not use {unused:,} of {columns.size:,} ratings: their user "
                    "and item are both known, or have no link to a known id. Pass them to update.",
                    stacklevel=2,
                )
            self.unused_ratings_ = unused
            return self._set_model(model)

    def update(self, X: RatingsLike, *, history: RatingsLike | None = None) -> Self:
        """Learn new or changed ratings, of old and new ids, far faster than a new fit.

        A model that does not keep its ratings needs all earlier ones as `history`.
        """
        with self._write_lock(), self._runner() as runner:
            model = update(self._fitted(), ratings_of(X), optional_ratings(history), runner)
            return self._set_model(model)
