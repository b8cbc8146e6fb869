"""What top-N lists need, as arrays for NumPy or a vector index.

All the dense terms of a score (score_terms.py) are joined into one inner product::

    user vector = [dense,           factors,  popularity_weight,  1,       constant]
    item vector = [vector * scale,  factors,  popularity,         offset,  1       ]

The sparse item-neighbourhood term is not part of these vectors.
"""

from functools import partial

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.inference.batches import UserBatch, map_users, need_ratings
from bsvd_dask.inference.queries import make_query, select_ids
from bsvd_dask.inference.score_terms import item_terms, user_terms
from bsvd_dask.model.model import Model

PRIVACY_NOTICE = (
    "This export holds each user's seen items and vector, so it reveals who rated what. Protect "
    "it as you do the ratings."
)


def _item_arrays(model: Model, by: str) -> dict[str, np.ndarray]:
    items = item_terms(model, by)
    scaled, ones = items.vectors * items.scales[:, None], np.ones_like(items.offsets)
    columns = [scaled, items.factors, items.popularity, items.offsets, ones]
    return {
        "item_vectors": np.column_stack(columns),
        "unknown_user_scores": item_terms(model, "popular").offsets,
    }


def _batch_arrays(batch: UserBatch, model: Model, by: str) -> tuple[np.ndarray, CSR]:
    """Return some users' vectors and their seen items.

    The vectors are float64, so that NumPy sums a product as precisely as `recommend` does.
    """
    users = user_terms(model, by, batch.rows, batch.history)
    ones = np.ones_like(users.constants)
    columns = [users.dense, users.factors, users.popularity_weight, ones, users.constants]
    return np.column_stack(columns), batch.seen()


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
    by = make_query(model, 1, None).by
    if by == "rating" and model.max_product is not None:
        raise InputError(
            "This model clips its products, so its scores are no inner products. To export lists, "
            "fit it with ranking=True.",
            "ranking",
        )
    arrays = _item_arrays(model, by) if "item" in sides else {}
    return arrays | (_user_arrays(model, by, history, runner) if "user" in sides else {})
