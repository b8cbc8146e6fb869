"""`BlockSVD`: the recommender as a scikit-learn estimator."""

import copy
from typing import Self

import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, estimator_html_repr

from bsvd_dask.errors import InputError
from bsvd_dask.io.location import PathLike, StorageOptions
from bsvd_dask.model.epochs import best_epoch
from bsvd_dask.recommender import Recommender
from bsvd_dask.recommender.arguments import RatingsLike
from bsvd_dask.recommender.overview import overview


class BlockSVD(Recommender, RegressorMixin, BaseEstimator):
    """A recommender that predicts `mean + b_user + b_item + p_user . q_item`.

    The same ratings and seed give the same bits, whatever the row order, the number of blocks
    or threads, or the cluster. A parameter that is None takes the method's own setting.

    Parameters
    ----------
    n_factors
        The length of p and q, up to 1,024. 0 fits biases alone. For events, the rank of the lists.
    method
        "auto" is "biased" for ratings, and "implicit" for events. "implicit" fits only lists, and
        takes any ratings as counts.
        "biased": SGD with settings that need no tuning. "compound" is more accurate, and slower;
        "temporal" adds biases that vary with time. Or a method of the papers, with their
        settings: "pmf", "bsvd", "avgb", "svdnr", "svd", "svduser", "svdbatch" or "csvd".
    n_epochs
        The most passes over the ratings.
    learning_rate, regularization
        A number, or a mapping over "user_factors", "item_factors", "user_bias" and "item_bias".
        The rate is the first epoch's. Only in the papers' methods do they depend on the scale.
        The other methods learn from the ratings any regularization that is not given.
    momentum
        For "svdbatch": from 0 to below 1.
    tol
        Stop once an epoch improves the RMSE (of `validation` if given, else of training) by less.
    ranking
        Also fit the list model, for blended recommendations. On, except for the papers' methods.
    n_neighbors
        Entries per item in the sparse part of list scores. None is 128, or up to 384 for small
        sets of events. With 0, a score is one inner product.
    half_life
        For events with times: the days, or the `timedelta`, in which an event loses half its
        weight. "auto" learns how histories fade, from the latest events. None ignores the times.
    n_blocks
        Stripes per side, rounded up to a power of two, or "auto".
    n_jobs
        Threads when there is no client. None or -1 is every core that the process may use.
    device
        "cpu", "cuda", or "auto" for the GPUs of the workers, or of this process, where they should
        be faster.
    client
        This `distributed.Client`, else the active one, else local threads. It is never closed,
        copied or saved.
    checkpoint_dir
        A folder in which to save as training goes. The same fit, started again, resumes there.
        The checkpoint is deleted when the model is saved.
    keep_ratings
        Keep the training ratings in the model, for `recommend` and `update`. "auto" keeps up to 50
        million, unless only the workers held them.
    random_state
        Seeds the starting values and the order of updates.
    verbose
        Show a progress bar. "auto" does so on a terminal or in a notebook.

    Attributes
    ----------
    method_
        The method that ran.
    keeps_ratings_
        Whether the model holds its ratings, or needs them as `history=`.
    user_ids_, item_ids_
        The ids, sorted: as integers if all are plain integers, else by their UTF-8 bytes.
    user_factors_, item_factors_, user_bias_, item_bias_, global_mean_
        The model, in rating units, with a row for each id.
    history_
        A DataFrame of epoch, train_rmse, validation_rmse and seconds.
    best_epoch_
        The epoch that the model is from.
    device_
        What `fit` ran on: "cpu" or "cuda". A loaded model has none.
    input_report_
        What the last `fit`, `update` or `fold_in` read: its columns, counts and warnings.
    n_features_in_, feature_names_in_
        The number and the names of the columns that `fit` was given, as in scikit-learn.
    feature_report_
        How each column of `item_features` and `user_features` was taken, and what it explains.
    last_update_
        What the last `update` or `forget` did: its `n_ratings`, `changed_ratings` and
        `skipped_ratings`, whether it `refitted` the model from scratch, and the `refit_reason`.
    unused_ratings_
        How many ratings the last `fold_in` could not use.
    """

    def __sklearn_clone__(self) -> Self:
        """Clone as scikit-learn does, except that the client is shared and not copied."""
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))  # a copy has no client
        clone.client = self.client
        return clone

    def score(self, X: RatingsLike, y: object = None, sample_weight: object = None) -> float:
        """Return the negative RMSE, with scikit-learn's `sample_weight` for each rating in `y`."""
        if sample_weight is None:
            return super().score(X, y)
        if y is None:
            raise InputError("sample_weight needs the pairs as X and their ratings as y.")
        from sklearn.metrics import root_mean_squared_error  # slow to import

        return -float(root_mean_squared_error(y, self.predict(X), sample_weight=sample_weight))

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__() | {"client": None}
        state.pop("_lock", None)
        state.pop("_checkpoint", None)  # it may hold credentials
        return state

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        """In a notebook, show a summary of the fitted model above scikit-learn's diagram."""
        bundle = super()._repr_mimebundle_(**options)
        return bundle | {"text/html": self._repr_html_()} if hasattr(self, "_model") else bundle

    def _repr_html_(self) -> str:
        if not hasattr(self, "_model"):
            return estimator_html_repr(self)
        facts = overview(self._model, len(self._epochs))
        if self._epochs:
            kept = best_epoch(self._epochs)
            facts["Training RMSE"] = f"{kept.train_rmse:.4g}"
            if kept.validation_rmse is not None:
                facts["Validation RMSE"] = f"{kept.validation_rmse:.4g}"
        return pd.Series(facts).to_frame().to_html(header=False) + estimator_html_repr(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def load(
    path: PathLike, *, mmap: bool = False, storage_options: StorageOptions | None = None
) -> BlockSVD:
    """Open a model that `BlockSVD.save` wrote. `BlockSVD.load` describes the arguments."""
    return BlockSVD.load(path, mmap=mmap, storage_options=storage_options)
