"""Numerical kernels: arrays in, arrays out. Nothing here knows of Dask or of ids.

`cpu/` (numba) and `cuda/` (CuPy) mirror each other, and dispatch.py calls whichever suits an array.
The other modules hold what both share. Start with memory.py, which defines the arrays that the
training kernels work on.
"""
