"""The choice between the CPU and GPUs, and the return to the CPU if a GPU fails.

A fit chooses when it has counted its ratings. It chooses again when it has counted each user's and
item's, which can only rule GPUs out.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bsvd_dask.engine.gpu import DeviceRunner, Gpus
from bsvd_dask.engine.runner import FitSize, Result, Runner
from bsvd_dask.errors import GpuError, InputError, warn
from bsvd_dask.kernels.cpu.target import NO_FMA, has_fma
from bsvd_dask.kernels.devices import (
    CPU_SCALING,
    GPU_START_SECONDS,
    current_gpu,
    free_gpu_memory,
    gpu_problem,
    has_gpu,
    release_gpu_memory,
)

logger = logging.getLogger("bsvd_dask")

# A model of a fit's time, in seconds. The CPU's figures are rounded from measurements on one core.
_CPU_SET_UP = 5e-8  # for each rating
_CPU_LISTS = 2e-7  # to fit the list model, for each rating
_CPU_UPDATE = 1.2e-8  # for one SGD update, at 64 factors
# The GPU's were measured on an H100 (docs/results.md).
_GPU_SET_UP = 3e-9  # for each rating
_GPU_UPDATE = 4.8e-10  # at up to 64 factors, when all of the GPU is busy
_GPU_CHAINED_UPDATE = 2.7e-7  # of one row, whose updates must follow one another
_GPU_DOUBLING_FACTORS = 128  # so many more factors take as long again
_BUS_BYTES_PER_SECOND = 1e10  # an estimate for PCIe, from memory that is not pinned
_BLOCK_BYTES = 12  # for each rating


class Workload(NamedTuple):
    """What a fit does with its ratings."""

    has_lists: bool
    n_epochs: int = 0
    n_factors: int = 0

    def _gpu_epoch(self, size: FitSize, gpus: Gpus | None) -> float:
        """Return the seconds of an epoch. Without `gpus`, take one on which everything fits."""
        count, n_stripes = (1, 1) if gpus is None else (gpus.n_workers, gpus.sweep_stripes(size))
        width = 1 + max(self.n_factors - 64, 0) / _GPU_DOUBLING_FACTORS
        # Each of a GPU's blocks waits for its own part of a busy row.
        chains = size.longest_row * _GPU_CHAINED_UPDATE * n_stripes
        seconds = width * max(size.n_ratings * _GPU_UPDATE, chains) / count
        if gpus is not None and n_stripes > 1:
            room, model_bytes = count * gpus.memory / 2, sum(size.side_bytes)
            moved = max(_BLOCK_BYTES * size.n_ratings + model_bytes - room, 0)
            moved += 2 * n_stripes * max(model_bytes - room, 0)  # up and down in every wave
            seconds += moved / count / _BUS_BYTES_PER_SECOND
        return seconds

    def suits_gpu(self, size: FitSize, cpu_threads: int, gpus: Gpus | None = None) -> bool:
        """Return whether GPUs should be faster than so many threads."""
        per_rating = self.has_lists * _CPU_LISTS
        if self.n_epochs:
            per_rating += _CPU_SET_UP + self.n_epochs * max(self.n_factors, 16) / 64 * _CPU_UPDATE
        cpu_seconds = size.n_ratings * per_rating / cpu_threads**CPU_SCALING
        set_up = GPU_START_SECONDS + size.n_ratings * _GPU_SET_UP
        return set_up + self.n_epochs * self._gpu_epoch(size, gpus) < cpu_seconds


class DeviceChoice:
    """The parameter `device` of one fit, and what it turns out to mean."""

    def __init__(self, wanted: str = "cpu") -> None:
        self.wanted = wanted  # "auto", "cpu" or "cuda"
        self.kind = "cpu"  # what has been chosen: "cuda", or else "cpu"
        self._gpus: Gpus | None = None  # once they have been started
        self._cpu_threads = 1
        self._has_chosen = False

    def _set_kind(self, kind: str) -> None:
        if kind != self.kind or not self._has_chosen:
            logger.info("Training on %s.", kind)
        self.kind, self._has_chosen = kind, True

    def keep_to_cpu(self, what: str) -> None:
        """Rule out GPUs because `what` cannot use them. If they were demanded, raise."""
        if self.wanted == "cuda":
            raise InputError(f'{what} does not run on a GPU. Pass device="cpu".', "device")
        self.wanted = "cpu"

    def _choose(
        self, host: Runner, workload: Workload, check: Callable[[str], None], size: FitSize
    ) -> Gpus | None:
        """Return the GPUs for a fit of this size, or None. A small one never starts CUDA."""

        def is_wanted(gpus: Gpus | None) -> bool:
            if self.wanted == "auto":
                return workload.suits_gpu(size, self._cpu_threads, gpus)
            return self.wanted == "cuda"

        if self.wanted == "auto" and self._gpus is None:  # later, only GPU workers would count
            self._cpu_threads = host.threads()
        if self._gpus is None and is_wanted(None) and host.restrict_to_gpus(has_gpu):
            name, free = "cuda" if host.remote else current_gpu(), host.everywhere(free_gpu_memory)
            self._gpus = Gpus(name, max(len(free), 1), min(free, default=0), check)
        if self._gpus is not None and is_wanted(self._gpus):
            self._set_kind("cuda")
            return self._gpus
        self._refuse_missing_gpu(host)
        if self._gpus is not None:
            self.wanted = "cpu"  # a fit that starts again need not try the GPUs again
        self._set_kind("cpu")
        host.restrict_to_gpus(None)
        return None

    def _refuse_missing_gpu(self, runner: Runner) -> None:
        if self.wanted == "cuda" and not any(runner.everywhere(has_gpu)):
            where = "on any worker" if runner.remote else "here"
            problems = "; ".join(dict.fromkeys(map(str, runner.everywhere(gpu_problem))))
            message = f'device="cuda" finds no GPU {where}: {problems}. Or pass device="cpu".'
            raise InputError(message, "device")

    def run(
        self,
        attempt: Callable[[DeviceRunner], Result],
        host: Runner,
        workload: Workload,
        check: Callable[[str], None],
    ) -> Result:
        """Run a fit, whose runner takes GPUs or the CPU when it is told the fit's size.

        `check` is `Gpus.check`. If a GPU fails and the device is "auto", this warns and calls
        `attempt` again for the CPU. At the end, the GPUs' memory is given back.
        """

        def run_attempts() -> Result:
            choose = partial(self._choose, host, workload, check)
            return host.retrying(lambda: attempt(DeviceRunner(host, choose)))

        def run_on_any_device() -> Result:
            try:
                return run_attempts()
            except GpuError as error:
                if self.wanted == "cuda":
                    raise
                warn(RuntimeWarning(f"{error} This fit goes on on the CPU."))
            self.wanted = "cpu"
            host.local.stop_background()
            host.restrict_to_gpus(None)
            return run_attempts()

        self._refuse_missing_gpu(host)
        if self.wanted != "cuda" and not all(host.everywhere(has_fma)):
            whose = "A worker's CPU" if host.remote else "This CPU"
            warn(RuntimeWarning(f"{whose} {NO_FMA}"))
        try:
            result = run_on_any_device()
        finally:
            if self._gpus is not None and not host.remote:
                release_gpu_memory()
        if self._gpus is not None and host.remote:  # after a failure, workers may not answer
            host.everywhere(release_gpu_memory)
        return result
