"""LIBMF, through `mf_train` in its shared library. `make bench` builds it with AVX and OpenMP.

As a script it is the peer of `bsvd train`, and imports only what that needs. It reads a CSV with
Arrow and trains, and saves nothing:

    python libmf_binding.py RATINGS.csv FACTORS EPOCHS THREADS PENALTY
"""

import ctypes
import sys
import sysconfig
import time
from ctypes import POINTER, c_bool, c_float, c_int, c_longlong, c_void_p
from pathlib import Path

import numpy as np


class Problem(ctypes.Structure):
    _fields_ = (("m", c_int), ("n", c_int), ("nnz", c_longlong), ("R", c_void_p))


class Parameter(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("fun", "k", "nr_threads", "nr_bins", "nr_iters")),
        *((name, c_float) for name in ("lambda_p1", "lambda_p2", "lambda_q1", "lambda_q2", "eta")),
        *((name, c_bool) for name in ("do_nmf", "quiet", "copy_data")),
    )


class Model(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("fun", "m", "n", "k")),
        ("b", c_float),
        *((name, POINTER(c_float)) for name in "PQ"),
    )


def _library():
    found = list(Path(sysconfig.get_path("platlib")).glob("libmf*.so"))
    if not found:
        raise SystemExit("LIBMF is not installed here. Run this benchmark with `make bench`.")
    return ctypes.CDLL(str(found[0]))


def train(columns, k, epochs, threads, penalty):
    """Return the seconds that training takes, without packing the ratings, and the `Model`."""
    run = _library().mf_train
    run.argtypes, run.restype = (POINTER(Problem), Parameter), POINTER(Model)
    nodes = np.empty(len(columns["user"]), [("user", "i4"), ("item", "i4"), ("rating", "f4")])
    for name in nodes.dtype.names:
        nodes[name] = columns[name]
    shape = nodes["user"].max() + 1, nodes["item"].max() + 1
    problem = Problem(*shape, len(nodes), nodes.ctypes.data)
    settings = Parameter(
        k=k,
        nr_threads=threads,
        nr_bins=max(20, 2 * threads + 1),
        nr_iters=epochs,
        lambda_p2=penalty,
        lambda_q2=penalty,
        eta=0.1,
        quiet=True,
    )
    began = time.perf_counter()
    fitted = run(problem, settings)
    return time.perf_counter() - began, fitted.contents


if __name__ == "__main__":
    import pyarrow.csv

    path, *sizes, penalty = sys.argv[1:]
    table = pyarrow.csv.read_csv(path)
    # Arrow's `to_numpy` would import pandas.
    arrays = {
        name: np.concatenate([np.from_dlpack(chunk) for chunk in table[name].chunks])
        for name in table.column_names
    }
    train(arrays, *map(int, sizes), float(penalty))
