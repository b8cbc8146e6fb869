"""The rating matrix as a grid of sparse blocks, and DSGD's passes over them.

slots.py orders the users and items, and defines *slot*, *stripe* and *wave*. grid.py shuffles the
ratings into blocks, tiles.py sorts each block for the kernels, and sweep.py runs a kernel over all.
"""
