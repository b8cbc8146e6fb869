"""The option `max_per`: caps on how many items of a list share a value of a feature."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.errors import InputError
from bsvd_dask.features.cells import column_name, values_in
from bsvd_dask.features.part import side_features
from bsvd_dask.kernels.cpu.caps import Limits
from bsvd_dask.kernels.cpu.topk import Barred
from bsvd_dask.model.model import Model


class Caps(NamedTuple):
    """The checked option. The values of all its columns are numbered in one sequence."""

    values: CSR  # a row for each item, with a 1 for each of its values. A gap is no value
    most: np.ndarray  # for each value, how many items with it a list may hold
    longest: int = MAX_IDS  # no list within the caps is longer

    @classmethod
    def of(cls, model: Model, max_per: object, allowed: np.ndarray | None) -> "Caps | None":
        """Check `max_per`, for lists of the items that the mask `allowed` marks."""
        if max_per is not None and not isinstance(max_per, Mapping):
            raise InputError(
                f"max_per must give a number for each column, as in max_per={{'brand': 2}}, not "
                f"{max_per!r}.",
                "max_per",
            )
        if not max_per:
            return None
        if (features := side_features(model, 1)) is None:
            raise InputError(
                "max_per goes by a column of item_features, and this model was fitted without "
                "them. Fit it with them.",
                "max_per",
                "item_features",
            )
        parts, most, longest = [], np.empty(0, np.int64), MAX_IDS
        for given, cap in max_per.items():
            name, cap = column_name(features.space, given), checks.whole("max_per", cap, 1, MAX_IDS)
            own = model.items.cache.get(("values", name), partial(values_in, features, name))
            parts.append(CSR(own.indptr, own.indices + np.uint32(len(most)), own.data))
            listed = own if allowed is None else own.take(np.flatnonzero(allowed))
            sizes = np.bincount(listed.indices, minlength=int(own.indices.max(initial=0)) + 1)
            longest = min(longest, int(sizes.clip(max=cap).sum() + (listed.counts == 0).sum()))
            most = np.append(most, np.full(len(sizes), cap))
        return cls(CSR.join(model.shape[1], parts, [slice(None)] * len(parts)), most, longest)

    def limits(self, items: np.ndarray | None = None) -> Limits:
        """Return the caps as kernels take them, for all items or for those at some rows."""
        values = self.values if items is None else self.values.take(items)
        return Limits(values.indptr, values.indices, self.most)

    def barred(self, lists: np.ndarray) -> Barred:
        """Return which items each row of `lists` has no room for. Its padding is -1."""
        held = self.values.take(lists.ravel())
        entries = held.rows // np.uint32(lists.shape[1]), held.indices, held.data
        counts = CSR.from_coo((len(lists), len(self.most)), entries).sum_duplicates()
        full = counts.where(counts.data >= self.most[counts.indices])
        return Barred(self.values.indptr, self.values.indices, full.indptr, full.indices)
