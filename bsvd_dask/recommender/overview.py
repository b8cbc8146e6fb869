"""A fitted model in a few words."""

import numpy as np

from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.factors.part import Factors
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model


def overview(model: Model, n_epochs: int) -> dict[str, str]:
    """Named facts, for a report or a notebook."""
    n_pairs = f"{max(int(side.counts.sum()) for side in model.sides):,}"
    kept = "no" if model.users.rated is None else "yes"
    facts = {"Method": model.method, "Users": f"{model.shape[0]:,}", "Items": f"{model.shape[1]:,}"}
    if (factors := model.get(Factors)) is None:
        lists = model[ListModel]
        half_life, unfixed = lists.confidence.half_life, "learnt" if lists.knows_order else "none"
        if model.reading and (weights := model.reading.event_weights):
            facts["Event weights"] = ", ".join(f"{name} {weight:g}" for name, weight in weights)
        return facts | {
            "Pairs": n_pairs,
            "Rank": str(np.count_nonzero(lists.eigenvalues)),
            "Half-life": unfixed if half_life is None else f"{half_life / SECONDS_A_DAY:.3g} days",
            "Events kept": kept,
        }
    return facts | {
        "Ratings": n_pairs,
        "Rating range": "{:.4g} to {:.4g}".format(*factors.bounds),
        "Mean rating": f"{factors.mean:.4g}",
        "Factors": str(factors.n_factors),
        "Epochs": str(n_epochs),
        "Lists rank by": "blend" if model.can_blend else "rating",
        "Ratings kept": kept,
    }
