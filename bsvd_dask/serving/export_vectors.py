"""What top-N lists need, as arrays for NumPy or a vector index.

All the terms of a score but the sparse ones are joined into one inner product.
"""

from functools import partial

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.serving.batches import UserBatch, map_users, need_ratings
from bsvd_dask.serving.lookup import select_ids
from bsvd_dask.serving.queries import ListOptions, make_query

PRIVACY_NOTICE = (
    "This export holds each user's seen items and vector, so it reveals who rated what. Protect "
    "it as you do the ratings."
)


def _item_arrays(model: Model, by: str) -> dict[str, np.ndarray]:
    no_users, no_histories = np.empty(0, np.int64), CSR.empty(0)
    return {
        "item_vectors": model.score(ScoreSpec(by), no_users, no_histories).item_vectors(),
        "unknown_user_scores": model.score(ScoreSpec(known=False), no_users, no_histories).offsets,
    }


def _batch_arrays(batch: UserBatch, model: Model, by: str) -> tuple[np.ndarray, CSR]:
    """Return some users' vectors and the items that their lists leave out."""
    score = model.score(ScoreSpec(by), batch.rows, batch.history)
    return score.user_vectors(), batch.excluded(model, exclude_seen=True)


def _user_arrays(
    model: Model, by: str, history: Ratings | None, runner: Runner
) -> dict[str, np.ndarray]:
    need_ratings(model, history)
    runner, everyone = runner.for_job(history), select_ids(model.users, None, "users")
    n_pairs = int(model.users.counts.sum())
    batches = Batches.of(len(everyone), n_pairs, n_pairs, runner)
    task = partial(_batch_arrays, by=by)
    results = map_users(task, model, everyone, batches, history, runner)
    vectors, seen_parts = zip(*results, strict=True)
    seen = CSR.stack(*seen_parts)
    return {
        "user_vectors": np.concatenate(vectors),
        "seen_indptr": seen.indptr,
        "seen_indices": seen.indices,
        "notice": np.array(PRIVACY_NOTICE),
    }


def list_arrays(
    model: Model, sides: list[str], history: Ratings | None, runner: Runner
) -> dict[str, np.ndarray]:
    """Return the arrays, by name, for the default lists. `sides` holds "user", "item" or both."""
    by = make_query(model, ListOptions()).by
    if by == "rating" and model[Factors].max_product is not None:
        raise InputError(
            "This model clips its products, so its scores are no inner products. To export lists, "
            "fit it with ranking=True.",
            "ranking",
        )
    if "user" not in sides:
        model = model.without_histories()  # as in a file that is saved without ratings
    arrays = _item_arrays(model, by) if "item" in sides else {}
    return arrays | (_user_arrays(model, by, history, runner) if "user" in sides else {})
