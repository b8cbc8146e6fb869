"""The choice between the CPU and GPUs. A fit makes it once it has counted its ratings."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.kernels.cpu.target import NO_FMA, has_fma
from bsvd_dask.kernels.devices import (
    CPU_SCALING,
    GPU_START_SECONDS,
    current_gpu,
    gpu_problem,
    has_gpu,
    release_gpu_memory,
)

logger = logging.getLogger("bsvd_dask")

# A model of a fit's time, in seconds. The CPU's figures are rounded from measurements on one core.
_CPU_LISTS = 2e-7  # to fit the top-N model, for each rating
_CPU_UPDATE = 1.2e-8  # for one SGD update, at 64 factors
# The GPU's are estimates (docs/gpu.md).
_GPU_UPDATE = 5e-10  # at 64 factors, when all of the GPU is busy
_GPU_CHAINED_UPDATE = 2e-7  # of one row, whose updates must follow one another
_GPU_OTHER_SWEEPS = 5  # the baseline's passes, in epochs


class Workload(NamedTuple):
    """The part of a fit that a GPU can take over."""

    n_ratings: int
    longest_row: int  # the most ratings of one user or item
    has_lists: bool
    n_epochs: int = 0
    n_factors: int = 0

    def suits_gpu(self, cpu_threads: int) -> bool:
        """Return whether one GPU should be faster than so many threads."""
        width = max(self.n_factors, 16) / 64
        per_rating = self.has_lists * _CPU_LISTS + self.n_epochs * width * _CPU_UPDATE
        cpu_seconds = self.n_ratings * per_rating / cpu_threads**CPU_SCALING
        sweep = max(
            self.n_ratings * width * _GPU_UPDATE,
            self.longest_row * max(width, 1) * _GPU_CHAINED_UPDATE,
        )
        return bool(GPU_START_SECONDS + (self.n_epochs + _GPU_OTHER_SWEEPS) * sweep < cpu_seconds)


class DeviceChoice:
    """The parameter `device` of one fit, and what it turns out to mean."""

    def __init__(self, wanted: str = "cpu") -> None:
        self.wanted = wanted  # "auto", "cpu" or "cuda"
        self._name: str | None = None  # see kernels/devices.py

    @property
    def kind(self) -> str:
        """What has been chosen: "cuda", or else "cpu"."""
        return (self._name or "cpu").partition(":")[0]

    def choose(self, runner: Runner, workload: Workload) -> str:
        """Return the device's name. If it is a GPU's, `runner` then uses only workers with one.

        A small workload never starts CUDA. A fit that starts again keeps its first choice.
        """
        if self._name is not None:
            return self._name
        tries_gpu = self.wanted == "cuda" or (
            self.wanted == "auto" and workload.suits_gpu(runner.threads())
        )
        if tries_gpu and runner.restrict_to_gpus(has_gpu):
            self._name = "cuda" if runner.remote else current_gpu()
        else:
            self._refuse_missing_gpu(runner)
            self._name = "cpu"
            if not all(runner.everywhere(has_fma)):
                whose = "A worker's CPU" if runner.remote else "This CPU"
                warnings.warn(f"{whose} {NO_FMA}", RuntimeWarning, stacklevel=2)
        logger.info("Training on %s.", self.kind)
        return self._name

    def _refuse_missing_gpu(self, runner: Runner) -> None:
        if self.wanted == "cuda" and not any(runner.everywhere(has_gpu)):
            where = "on any worker" if runner.remote else "here"
            problems = "; ".join(dict.fromkeys(map(str, runner.everywhere(gpu_problem))))
            message = f'device="cuda" finds no GPU {where}: {problems}. Or pass device="cpu".'
            raise InputError(message, "device")

    @contextmanager
    def during_fit(self, runner: Runner) -> Iterator[None]:
        """Refuse a missing GPU before any work, and give back the GPUs' memory at the end."""
        self._refuse_missing_gpu(runner)
        try:
            yield
        finally:
            if self.kind == "cuda" and not runner.remote:
                release_gpu_memory()
        if self.kind == "cuda" and runner.remote:  # after a failure, workers may not answer
            runner.everywhere(release_gpu_memory)
