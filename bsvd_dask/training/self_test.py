"""The test that a GPU must pass before a process first trains on it.

A small fit runs on the GPU and on the CPU, with the method and the number of factors of the real
one, and so with the same compiled kernels. The two must give the same bits.
"""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.engine.gpu import DeviceRunner, Gpus
from bsvd_dask.engine.runner import Threads
from bsvd_dask.errors import GpuError
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels.cpu import gram
from bsvd_dask.kernels.devices import free_gpu_memory
from bsvd_dask.kernels.hashing import random_bits
from bsvd_dask.training.job import Job
from bsvd_dask.training.loop import Fit

# Few rows with many ratings each make the SGD kernel forward rows and pass stripes all the time.
_N_USERS, _N_ITEMS, _N_RATINGS = 96, 40, 1500
_N_NEIGHBORS = 4


def random_rows(n_rows: int, limits: list[int]) -> np.ndarray:
    """Return fixed pseudo-random integers (n_rows, len(limits)), below each column's limit."""
    draws = random_bits(np.arange(n_rows * len(limits)), 0, 0) >> np.uint64(40)
    return draws.astype(np.int64).reshape(n_rows, -1) % limits


def _fitted_bits(method: type[Solver], n_factors: int, gpus: Gpus | None) -> Iterator[bytes]:
    rows = random_rows(_N_RATINGS, [_N_USERS, _N_ITEMS, 5, 1000])  # some pairs repeat
    columns = dict(zip(("user", "item", "rating", "timestamp"), rows.T, strict=True))
    solver = method.configure({"n_factors": n_factors, "n_epochs": 2, "ranking": False})
    job = Job(as_ratings(pa.table(columns)), solver, keep_ratings=True)
    with Threads(1) as host:
        model, reports = Fit(job).attempt(DeviceRunner(host, lambda _: gpus))
    assert model.users.rated is not None
    yield repr([(report.train_rmse, report.validation_rmse) for report in reports]).encode()
    yield from (array.tobytes() for array in model.users.rated.triple)
    for side in model[Factors].sides:
        arrays = side.factors, side.bias, side.baseline_bias, *side.solver_arrays.values()
        yield from (array.tobytes() for array in arrays)


def _trains_rightly(method: type[Solver], n_factors: int, device_name: str) -> bool:
    gpus = Gpus(device_name, 1, free_gpu_memory(), check=lambda _: None)
    on_gpu, on_cpu = (list(_fitted_bits(method, n_factors, each)) for each in (gpus, None))
    return on_gpu == on_cpu


def _finds_neighbours_rightly() -> bool:
    """Compare the largest co-occurrences, on which the list model rests."""
    users, items, values = random_rows(_N_RATINGS // 4, [_N_USERS, _N_ITEMS, 997]).T
    entries = users.astype(np.uint32), items.astype(np.uint32), np.sqrt(values + 1, dtype="f4")
    matrix = CSR.from_coo((_N_USERS, _N_ITEMS), entries).distinct()
    expected = np.full((_N_ITEMS, _N_NEIGHBORS), gram.NO_ENTRY)
    by_item = matrix.transposed(_N_ITEMS).triple
    gram.keep_largest_cooccurrences(by_item, np.arange(_N_ITEMS), matrix.triple, _N_ITEMS, expected)
    cuda_gram = import_module("bsvd_dask.kernels.cuda.gram")
    factors = cuda_gram.upload([matrix.triple], _N_ITEMS, 1)
    if factors is None:  # then the CPU computes the fit's own list model too
        return True
    found = cuda_gram.largest_cooccurrences(factors, _N_NEIGHBORS)
    return np.array_equal(np.sort(found), np.sort(expected))


def _problem(test: Callable[[], bool]) -> str | None:
    try:
        return None if test() else "a small fit did not give the CPU's bits"
    except GpuError:
        raise
    except (
        Exception
    ) as error:  # CuPy has no one class for a missing library or a failed compilation
        return f"a small fit raised {error!r}"


@cache
def _training_problem(method: type[Solver], n_factors: int, device_name: str) -> str | None:
    return _problem(lambda: _trains_rightly(method, n_factors, device_name))


@cache
def _lists_problem(device_name: str) -> str | None:
    return _problem(_finds_neighbours_rightly)


def check_gpu(method: type[Solver] | None, n_factors: int, lists: bool, device_name: str) -> None:
    """Raise `GpuError` unless this thread's GPU is right for a method, and for `lists`.

    Each test runs once in a process.
    """
    problem = _training_problem(method, n_factors, device_name) if method else None
    if problem := problem or (_lists_problem(device_name) if lists else None):
        raise GpuError(
            f"The GPU failed its self-test: {problem}. Update its driver and CuPy, or pass "
            'device="cpu".',
            "device",
        )
