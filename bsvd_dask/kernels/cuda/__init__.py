"""The GPU's kernels: CUDA files, and the modules that launch them through CuPy.

A function here gives the same bits as its namesake in the module of the same name in `cpu/`,
unless its docstring says otherwise. Only source.py can be imported without CuPy.
"""
