"""The methods of Bhavana, Kumar and Padmanabhan 2019, with that paper's settings.

"Block based Singular Value Decomposition approach to matrix factorization for recommender systems",
arXiv 1907.07410. Both are plain SGD on raw ratings.

The paper stops when an epoch gains too little on the training ratings. By then `bsvd` has overfit
badly, so it stops on held-out ratings, unless the user's `tol` asks for the paper's rule.
"""

from bsvd_dask.factors.methods.hyperparameters import Hyperparameters, PerGroup
from bsvd_dask.factors.methods.sgd import RawSGD

_EARLY_STOPPING = RawSGD.early_stopping._replace(training_tol=1e-4)


class PMF(RawSGD):
    """Probabilistic matrix factorization: prediction = p_u . q_i"""

    name = "pmf"
    defaults = Hyperparameters(
        n_factors=30, learning_rate=PerGroup.all(0.0002), regularization=PerGroup.all(0.01)
    )
    early_stopping = _EARLY_STOPPING
    bias_rate_share = 0
    min_factors = 1


class BiasedSVD(RawSGD):
    """prediction = b_u + b_i + p_u . q_i, with no global mean."""

    name = "bsvd"
    defaults = Hyperparameters(
        n_factors=12,
        learning_rate=PerGroup(0.019, 0.004, 0.004, 0.013),
        regularization=PerGroup(0.019, 0.019, 0.019, 0.007),
    )
    early_stopping = _EARLY_STOPPING._replace(holds_out=True)
