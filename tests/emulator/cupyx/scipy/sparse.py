"""The part of `cupyx.scipy.sparse` that bsvd_dask uses, computed by SciPy."""

import numpy as np
import scipy.sparse
from cupy import gpu, ndarray, values_of


class csr_matrix:
    def __init__(self, arrays, shape):
        self.data, self.indices, self.indptr = arrays
        self.shape = shape
        assert [values_of(array).dtype for array in arrays] == [np.float32, np.int32, np.int32]

    def _on_host(self):
        """A SciPy matrix that shares this one's arrays."""
        arrays = tuple(map(values_of, (self.data, self.indices, self.indptr)))
        return scipy.sparse.csr_matrix(arrays, shape=self.shape)

    def __matmul__(self, dense):
        """As in CuPy, the result is in Fortran order."""
        gpu.launches["cusparse"] += 1
        matrix = self._on_host()
        assert matrix.has_canonical_format
        return ndarray(np.asfortranarray(matrix @ values_of(dense)))

    @property
    def T(self):
        return _Transposed(self._on_host())

    def sort_indices(self):
        self._on_host().sort_indices()


class _Transposed:
    def __init__(self, matrix):
        self._matrix = matrix

    def tocsr(self):
        """cuSPARSE promises no order within a row, so here each row is backwards."""
        result = self._matrix.T.tocsr()
        rows = np.repeat(np.arange(result.shape[0]), np.diff(result.indptr))
        order = np.lexsort((-result.indices, rows))
        arrays = result.data[order], result.indices[order], result.indptr
        return csr_matrix(tuple(map(ndarray, arrays)), result.shape)
