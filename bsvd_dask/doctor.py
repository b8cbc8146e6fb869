"""The checks of `bsvd doctor`: library versions, hardware, and a known-answer test of training."""

import hashlib
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, NamedTuple

import llvmlite.binding
import numpy as np
from dask.system import CPU_COUNT

from bsvd_dask import __version__
from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.engine.runner import Threads
from bsvd_dask.errors import GpuError
from bsvd_dask.factors.methods.registry import make_solver
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels.cpu.target import NO_FMA, has_fma
from bsvd_dask.kernels.devices import describe_gpus, gpu_problem
from bsvd_dask.kernels.hashing import random_rows
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.model import Model
from bsvd_dask.training.device_choice import DeviceChoice
from bsvd_dask.training.job import Job
from bsvd_dask.training.train import train

if TYPE_CHECKING:
    from distributed import Client

_LIBRARIES = "dask", "distributed", "numba", "numpy", "pandas", "pyarrow", "sparse"
_GPU_LIBRARIES = "cupy-cuda13x", "cupy-cuda12x", "cupy", "dask-cuda"
_VECTOR_BITS = {"avx512f": 512, "avx": 256}
# The start of the SHA-256 of the self-test's item factors, which every device must arrive at.
_KNOWN_ANSWER = "77bb1c147f3d9a32"


def _versions() -> dict[str, str]:
    found = {"bsvd-dask": __version__, "python": platform.python_version()}
    for name in _LIBRARIES + _GPU_LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


class _SelfTest(NamedTuple):
    passed: bool
    text: str


class _TrialFit(NamedTuple):
    model: Model
    updates_per_second: float  # in the fastest epoch


def _trial_fit(device: str, n_ratings: int, n_epochs: int, time_limit: float) -> _TrialFit:
    """Fit the default method to fixed pseudo-random ratings, on threads in this process."""
    ratings = as_ratings(random_rows(n_ratings, [n_ratings // 50, n_ratings // 100, 5]))
    epoch_seconds: list[float] = []

    def out_of_time(epoch: EpochReport) -> bool:
        epoch_seconds.append(epoch.seconds)
        return sum(epoch_seconds) > time_limit

    solver = make_solver({"method": "biased", "n_epochs": n_epochs})
    job = Job(ratings, solver, device=DeviceChoice(device), on_epoch=out_of_time)
    with Threads() as runner:
        model = train(job, runner).model
    return _TrialFit(model, model.users.counts.sum() / min(epoch_seconds))


def _self_test(device: str, size: int, seconds: float) -> _SelfTest:
    """Check a small fit against the known answer, then time a fit on `size` ratings."""
    try:
        factors = _trial_fit(device, 2000, 2, np.inf).model[Factors].items.factors
    except GpuError as error:
        return _SelfTest(False, f"FAILED: {error}")
    answer = hashlib.sha256(factors.tobytes()).hexdigest()[:16]
    if answer != _KNOWN_ANSWER:
        return _SelfTest(False, f"FAILED: the factors hash to {answer}, not {_KNOWN_ANSWER}")
    speed = _trial_fit(device, size, 10_000, seconds).updates_per_second
    return _SelfTest(True, f"the known bits; {speed / 1e6:.0f} million updates a second")


def _vector_bits() -> int:
    """Return the width of this CPU's SIMD registers."""
    features = llvmlite.binding.get_host_cpu_features()
    return next((bits for name, bits in _VECTOR_BITS.items() if features.get(name)), 128)


def examine(size: int = 10**6, seconds: float = 1) -> dict[str, object]:
    """Report this process's versions and hardware, and run the self-test on each device."""
    problem = gpu_problem()
    report: dict[str, object] = {
        "versions": _versions(),
        "system": platform.platform(),
        "cores": CPU_COUNT,
        "vector_bits": _vector_bits(),
        "fused_multiply_add": "yes" if has_fma() else f"no. This CPU {NO_FMA}",
        "gpus": f"none: {problem}" if problem else "; ".join(describe_gpus()),
    }
    devices = ["cpu"] if problem else ["cpu", "cuda"]
    tests = {device: _self_test(device, size, seconds) for device in devices}
    report |= {f"{device}_test": test.text for device, test in tests.items()}
    return report | {"passed": all(test.passed for test in tests.values())}


def examine_workers(client: "Client") -> dict[str, dict[str, object]]:
    """Run `examine` on each worker. No workers, or one with another version, is an error."""
    from bsvd_dask.engine.workers import Workers

    Workers(client).refresh()
    return client.run(examine)
