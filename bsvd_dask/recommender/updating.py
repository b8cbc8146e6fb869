"""The methods that change a fitted model: `fold_in`, `update` and `forget`."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from bsvd_dask.data.ratings import CollectedRatings, Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, NoRatingsError
from bsvd_dask.inference.queries import locate
from bsvd_dask.methods.fold_in import fold_in
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.withheld import carry_withheld, withhold
from bsvd_dask.recommender.arguments import IdsLike, RatingsLike, optional_ratings, ratings_of
from bsvd_dask.recommender.features import FeaturesLike, GivenFeatures, add_features
from bsvd_dask.recommender.learning import LearningMethods
from bsvd_dask.recommender.state import warn_if_ids_became_text
from bsvd_dask.training.feature_fit import Catalogue, learn_features
from bsvd_dask.training.feature_update import refresh_features
from bsvd_dask.training.forget import forget
from bsvd_dask.training.list_update import fold_into_lists
from bsvd_dask.training.refit import Refit
from bsvd_dask.training.update import Outcome, UpdateReport, update

logger = logging.getLogger("bsvd_dask")


def _rows_to_forget(side: Side, ids: IdsLike | None, name: str) -> np.ndarray:
    """Return the rows of those `ids` that the model has, and warn of the others."""
    if ids is None:
        return np.empty(0, np.int64)
    rows = locate(side, ids, name)[1]
    if n_unknown := np.count_nonzero(rows < 0):
        warnings.warn(
            f"{n_unknown:,} of the {name} to forget are not in the model. Check their spelling, "
            "unless they were forgotten before.",
            stacklevel=3,
        )
    return rows[rows >= 0]


def _given_features(
    X: object, users: FeaturesLike | None, items: FeaturesLike | None
) -> GivenFeatures:
    if X is None and users is None and items is None:
        raise InputError(
            "Say what is new: pass ratings, item_features= or user_features=.",
            "item_features",
            "user_features",
        )
    return GivenFeatures(users, items)


class UpdatingMethods(LearningMethods):
    """The part of `Recommender` that changes the ratings of a fitted model."""

    def fold_in(
        self,
        X: RatingsLike | None = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
    ) -> Self:
        """Add the new users and items of `X` by ridge regression, and change no existing row.

        A warning and `unused_ratings_` say how many ratings were of no use: those of a known user
        and a known item, which are for `update`, and those that no rating links to a known id.

        New ids may come with features, with ratings or with both. An id that so far has only
        features counts as new, so its ratings in `X` are used. The tables of features must have
        the columns that `fit` got, or some of them.
        """
        features = _given_features(X, user_features, item_features)
        with self._write_lock(), self._runner() as runner:
            model, unused = add_features(self._fitted(), features, replacing=False), 0
            if (ratings := self._collect_if_any(X, runner)) is not None:
                model, added, unused = fold_in(model, ratings.ids, ratings.columns)
                model = fold_into_lists(model, added, runner)
            if ratings is not None and unused:
                warnings.warn(
                    f"fold_in could not use {unused:,} of {ratings.columns.size:,} ratings: their "
                    "user and item are both known, or have no link to a known id. Pass them to "
                    "update.",
                    stacklevel=2,
                )
            self.unused_ratings_ = unused
            return self._set_model(model)

    def update(
        self,
        X: RatingsLike | None = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
        history: RatingsLike | None = None,
    ) -> Self:
        """Learn new or changed ratings, of old and new ids. The result is as good as a new fit.

        Usually only the users and items of `X` are solved again, which is quick. When that would
        fall behind a new fit, the model is fitted from scratch on all ratings, with the parameters
        of its last fit. `last_update_` says which happened, and why.

        Events add to their pairs' counts. The same batch, passed again, changes nothing.

        Parameters
        ----------
        X
            Anything that `fit` takes. If it has no ratings, the model stays as it is.
        item_features, user_features
            Features of new ids, and of known ones, whose earlier features they replace.
        history
            All earlier ratings, for a model that does not keep them. It may hold `X` too. Its rows
            are left out where the model has not learnt, or has forgotten, the user or the item.
        """
        features = _given_features(X, user_features, item_features)
        with self._write_lock():
            model = add_features(self._fitted(), features, replacing=True)
            earlier = None
            with self._runner() as runner:
                outcome = Outcome(model, UpdateReport())
                if (ratings := self._collect_if_any(X, runner)) is not None:
                    earlier = optional_ratings(history, model)
                    outcome = update(model, ratings, earlier, runner)
                elif model.users.rated is None and (
                    item_features is not None or user_features is not None
                ):
                    earlier = optional_ratings(history, model)
            return self._apply(outcome, model, history=earlier)

    def forget(self, users: IdsLike | None = None, items: IdsLike | None = None) -> Self:
        """Remove users and items, with their ratings and features, from the model and later files.

        Each argument is an id or several. They are then answered as unknown ids, and `update` does
        not take them back from its `history`. An id that the model lacks gives a warning.
        """
        if users is None and items is None:
            raise InputError("Say what to forget: pass users=, items= or both.", "users", "items")
        with self._write_lock():
            model = self._fitted()
            user_rows = _rows_to_forget(model.users, users, "users")
            item_rows = _rows_to_forget(model.items, items, "items")
            with self._runner() as runner:
                outcome = forget(model, user_rows, item_rows, runner)
            return self._apply(outcome, model, forgotten=(user_rows, item_rows))

    def mark_seen(self, X: RatingsLike) -> Self:
        """Leave the pairs of `X` out of the lists of `recommend`, without learning from them.

        This is for a held-out test set: `evaluate` still counts its pairs as hits. A model that
        keeps no ratings stays as it is, since `history=` says what its users have seen.
        """
        with self._write_lock(), self._runner() as runner:
            model = self._fitted()
            if model.users.rated is None:
                return self
            ids, pairs = ratings_of(X, model=model).collect(runner)
            return self._set_model(withhold(model, ids, pairs.users, pairs.items))

    def _collect_if_any(self, X: RatingsLike | None, runner: Runner) -> CollectedRatings | None:
        """Return the ratings of `X`, or None if it has none. A day without ratings is no error."""
        if X is None:
            return None
        try:
            with self._reporting(ratings := ratings_of(X, model=self._fitted()), batch=True):
                return ratings.collect(runner)
        except NoRatingsError:
            logger.info("There are no new ratings, so the model stays as it is.")
            return None

    def _apply(
        self,
        outcome: Outcome,
        before: Model,
        *,
        history: Ratings | None = None,
        forgotten: Sequence[np.ndarray | None] = (None, None),
    ) -> Self:
        """Swap in the outcome's model, after fitting it if it needs that.

        A new fit gets the features of `before`, apart from each side's `forgotten` rows.
        """
        if isinstance(outcome.result, Refit):
            logger.info("Fitting from scratch, because %s.", outcome.result.reason)
            refitted = self._for_refit().fit(outcome.result.ratings)
            users, items = map(Catalogue.of, before.sides, forgotten)
            with self._runner() as runner:
                after = learn_features(
                    refitted._fitted(), (users, items), outcome.result.ratings, runner
                )
            after = carry_withheld(before, after)
            warn_if_ids_became_text(self._fitted(), after)
            self._set_model(replace(after, reading=before.reading), refitted._epochs)
        else:
            with self._runner() as runner:
                self._set_model(refresh_features(outcome.result, before, history, runner))
        self.last_update_ = outcome.report
        logger.info("Updated the model: %d pairs changed.", outcome.report.changed_ratings)
        return self

    def _for_refit(self) -> LearningMethods:
        """Return an unfitted estimator that learns as the last fit did, and runs as this one."""
        model = self._fitted()
        changes = {
            "method": model.method,
            "keep_ratings": model.users.rated is not None,
            "checkpoint_dir": None,  # a checkpoint there would be of other ratings
        }
        fresh = LearningMethods()
        vars(fresh).update(self._parameters() | self._fit_parameters | changes)
        return fresh
