"""The test that a GPU must pass before a process first trains on it.

A small fit runs on the GPU and on the CPU, with the method and the number of factors of the real
one, and so with the same compiled kernels. The two must give the same bits.
"""

from collections.abc import Iterator
from functools import cache

import pyarrow as pa

from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.engine.gpu import DeviceRunner, Gpus
from bsvd_dask.engine.runner import Threads
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.factors.part import Factors
from bsvd_dask.item_item.self_test import lists_problem
from bsvd_dask.kernels.devices import failed_self_test, problem_of
from bsvd_dask.kernels.hashing import random_rows
from bsvd_dask.training.job import Job
from bsvd_dask.training.loop import Fit

# Few rows with many ratings each make the SGD kernel forward rows and pass stripes all the time.
_N_USERS, _N_ITEMS, _N_RATINGS = 96, 40, 1500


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
    gpus = Gpus.single(device_name)
    on_gpu, on_cpu = (list(_fitted_bits(method, n_factors, each)) for each in (gpus, None))
    return on_gpu == on_cpu


@cache
def _training_problem(method: type[Solver], n_factors: int, device_name: str) -> str | None:
    return problem_of(lambda: _trains_rightly(method, n_factors, device_name))


def check_gpu(method: type[Solver] | None, n_factors: int, lists: bool, device_name: str) -> None:
    """Raise `GpuError` unless this thread's GPU is right for a method, and for `lists`.

    Each test runs once in a process.
    """
    problem = _training_problem(method, n_factors, device_name) if method else None
    if problem := problem or (lists_problem(device_name) if lists else None):
        raise failed_self_test(problem)
