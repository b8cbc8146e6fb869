"""The CPU's kernels, compiled by numba (jit.py).

Hot loops cast indices to `np.uint64`, because numba checks every signed index for a negative value.
"""
