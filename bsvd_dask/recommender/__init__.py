"""`Recommender`: all of `BlockSVD` except its scikit-learn base classes.

Importing scikit-learn takes longer than most commands do, so the command uses this class. Its
methods are grouped by job, a module each. They check their arguments and call the layers below.
"""

from bsvd_dask.recommender.arguments import ratings_of
from bsvd_dask.recommender.candidates import CandidateMethods
from bsvd_dask.recommender.files import FileMethods
from bsvd_dask.recommender.prediction import PredictionMethods
from bsvd_dask.recommender.state import load_for_reuse
from bsvd_dask.recommender.top_n import TopNMethods
from bsvd_dask.recommender.updating import UpdatingMethods

__all__ = ["Recommender", "load_for_reuse", "ratings_of"]


class Recommender(UpdatingMethods, PredictionMethods, TopNMethods, CandidateMethods, FileMethods):
    """A matrix-factorization recommender. `BlockSVD` describes its parameters and attributes."""
