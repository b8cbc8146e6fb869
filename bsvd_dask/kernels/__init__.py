"""Numerical kernels: arrays in, arrays out. Nothing here knows of Dask or of ids.

The CPU's kernels are compiled by numba (jit.py), and the GPU's by CuPy (cuda*.py and *.cu).
Start with memory.py, which defines the arrays that the training kernels work on.

Hot loops cast indices to `np.uint64`, because numba checks every signed index for a negative value.
"""
