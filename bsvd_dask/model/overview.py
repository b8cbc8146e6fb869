"""A fitted model in a few words."""

from bsvd_dask.model.model import Model


def overview(model: Model, n_epochs: int) -> dict[str, str]:
    """Named facts, for a report or a notebook."""
    return {
        "Method": model.method,
        "Users": f"{model.shape[0]:,}",
        "Items": f"{model.shape[1]:,}",
        "Ratings": f"{max(int(side.counts.sum()) for side in model.sides):,}",
        "Rating range": "{:.4g} to {:.4g}".format(*model.bounds),
        "Mean rating": f"{model.mean:.4g}",
        "Factors": str(model.users.factors.shape[1]),
        "Epochs": str(n_epochs),
        "Lists rank by": "rating" if model.eigenvalues is None else "blend",
        "Ratings kept": "no" if model.users.rated is None else "yes",
    }
