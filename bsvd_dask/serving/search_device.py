"""Whether a top-N search runs on the CPU or on a GPU. Their scores agree to rounding."""

from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.devices import CPU_SCALING, GPU_START_SECONDS, current_gpu, has_gpu

_MIN_GPU_SCORES = 2**24  # fewer would not repay uploading the items
_CPU_SCORE = 1e-9  # seconds on one core, where the search can skip many items
_GPU_SCORE = 2.5e-10  # an estimate, which includes the transfers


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
    return "cuda" if runner.remote else current_gpu()
