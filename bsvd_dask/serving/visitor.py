"""A visitor: a user who is folded in for one call, and whom the model does not keep."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.part import with_stored_prior
from bsvd_dask.features.part import side_features, with_side_features
from bsvd_dask.io.ids import Ids
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import renumber

_VISITOR = Ids(pa.array([0]), True)


def with_visitor(model: Model, ratings: CSR, features: CSR | None = None) -> Model:
    """Return a model with the same items, whose only user is a folded-in visitor.

    `ratings` and `features` are the visitor's, as matrices of one row.
    """
    alone = renumber(with_stored_prior(model), 0, _VISITOR, np.array([-1]))
    if features is not None and (fitted := side_features(alone, 0)) is not None:
        alone = with_side_features(alone, 0, replace(fitted, matrix=features), np.array([0]), model)
    for part in alone.parts:
        alone = part.fold_in_visitor(alone, ratings)
    return alone
