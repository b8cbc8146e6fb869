"""Whether a top-N search runs on the CPU or on a GPU. Their scores agree to rounding."""

from bsvd_dask.engine.graph import Graph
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

    try:
        use_gpu(device_name)
        return lists_problem(device_name)
    except GpuError as error:
        return str(error)
    finally:
        release_gpu_memory()


def raise_or_warn(error: GpuError, *, needs_gpu: bool) -> None:
    """Raise a GPU's `error` if the caller demanded the GPU, and otherwise say what happens next."""
    if needs_gpu:
        raise error
    warn(RuntimeWarning(f"{error} These lists come from the CPU."))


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
    graph = Graph()
    tests = [graph.add(_problem, name, placement=n) for n in range(runner.placements())]
    for problem in filter(None, runner.compute(graph, tests)):
        raise_or_warn(failed_self_test(problem), needs_gpu=wanted == "cuda")
        return "cpu"
    return name
