"""A large CSR matrix with a few entries added, which is not copied until it is needed whole."""

import numpy as np

from bsvd_dask.data.csr import CSR


class LazilyMergedCSR(CSR):
    """Equal to `base.merged(newer)`. `take` merges only the rows that it is asked for.

    The first use of one of its arrays merges everything, once.
    """

    _parts: tuple[CSR, CSR]

    def __init__(self, base: CSR, newer: CSR) -> None:
        if isinstance(base, LazilyMergedCSR):
            base, pending = base._parts
            newer = pending.merged(newer)
        vars(self)["_parts"] = base, newer

    def _whole(self) -> CSR:
        base, newer = self._parts
        if len(newer.indices):
            base = base.merged(newer)
            vars(self)["_parts"] = base, CSR.empty(len(base))  # in one step, for other threads
        return base

    @property
    def indptr(self) -> np.ndarray:
        return self._whole().indptr

    @property
    def indices(self) -> np.ndarray:
        return self._whole().indices

    @property
    def data(self) -> np.ndarray:
        return self._whole().data

    @property
    def times(self) -> np.ndarray | None:
        return self._whole().times

    @property
    def types(self) -> np.ndarray | None:
        return self._whole().types

    def __len__(self) -> int:
        return len(self._parts[0])

    def __sizeof__(self) -> int:
        return sum(part.__sizeof__() for part in self._parts)

    def take(self, rows: np.ndarray) -> CSR:
        """See `CSR.take`. The result is lazy too if it is as large as this matrix."""
        base, newer = (part.take(rows) for part in self._parts)
        return LazilyMergedCSR(base, newer) if len(rows) > len(self) else base.merged(newer)
