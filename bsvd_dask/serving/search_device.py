"""Whether a top-N search runs on the CPU or on a GPU. Their scores agree to rounding."""

from functools import partial

from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import GpuError, warn
from bsvd_dask.kernels.devices import (
    CPU_SCALING,
    GPU_START_SECONDS,
    current_gpu,
    failed_self_test,
    has_gpu,
    release_gpu_memory,
    use_gpu,
)

_MIN_GPU_SCORES = 2**24  # fewer would not repay uploading the items
_CPU_SCORE = 1e-9  # seconds on one core, where the search can skip many items
_GPU_SCORE = 7e-11  # twice what a prototype took on an H100, for the transfers


def _problem(device_name: str) -> str | None:
    """Return what is wrong with this process's GPU. One that has none searches on its CPU."""
    if not has_gpu():
        return None
    from bsvd_dask.item_item.self_test import lists_problem

    use_gpu(device_name)
    try:
        return lists_problem(device_name)
    except GpuError as error:  # which `everywhere` would leave out
        return str(error)
    finally:
        release_gpu_memory()


def search_device(wanted: str, runner: Runner, n_scores: int) -> str:
    """Return the name of the device for so many scores. `wanted` is the parameter `device`.

    A model must give lists wherever it is used, so a missing GPU is no error here.
    """
    if wanted == "cpu" or n_scores < _MIN_GPU_SCORES:
        return "cpu"
    if wanted == "auto":
        cpu_seconds = n_scores * _CPU_SCORE / runner.threads() ** CPU_SCALING
        if cpu_seconds < GPU_START_SECONDS + n_scores * _GPU_SCORE:
            return "cpu"
    if not any(runner.everywhere(has_gpu)):
        return "cpu"
    name = "cuda" if runner.remote else current_gpu()
    for problem in filter(None, runner.everywhere(partial(_problem, name))):
        if wanted == "cuda":
            raise failed_self_test(problem)
        warn(RuntimeWarning(f"{failed_self_test(problem)} These lists come from the CPU."))
        return "cpu"
    return name
