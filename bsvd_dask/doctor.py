"""What `bsvd doctor` finds out about one process."""

import hashlib
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import llvmlite.binding
import numpy as np
from dask.system import CPU_COUNT

from bsvd_dask import __version__
from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.engine.runner import Threads
from bsvd_dask.kernels.devices import describe_gpus, gpu_problem
from bsvd_dask.kernels.hashing import random_bits
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.training.job import Job
from bsvd_dask.training.loop import train

_LIBRARIES = "dask", "distributed", "numba", "numpy", "pandas", "pyarrow", "sparse"
_GPU_LIBRARIES = "cupy-cuda13x", "cupy-cuda12x", "cupy", "dask-cuda"
_VECTOR_BITS = {"avx512f": 512, "avx": 256}
# The start of the SHA-256 of the self-test's item factors, which every device must arrive at.
_KNOWN_ANSWER = "88e2118cd2ca7acd"


def _versions() -> dict[str, str]:
    found = {"bsvd-dask": __version__, "python": platform.python_version()}
    for name in _LIBRARIES + _GPU_LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def _self_test(name: str, size: int, seconds: float) -> tuple[bool, str]:
    """Train a small model to a known answer, then a larger one for about `seconds`."""

    def fit(n: int, n_epochs: int, limit: float) -> Any:
        draws = (random_bits(np.arange(3 * n), 0, 0) >> np.uint64(40)).astype(np.int64)
        ratings = as_ratings(draws.reshape(n, 3) % [n // 50, n // 100, 5])
        spent: list[float] = []

        def report(epoch: EpochReport) -> bool:
            spent.append(epoch.seconds)
            return sum(spent) > limit

        solver = make_solver({"method": "biased", "n_epochs": n_epochs})
        job = Job(ratings, solver, device=name, on_epoch=report)
        with Threads() as runner:
            runner.keep_to_gpus(lambda: name == "cuda")
            model = train(job, runner).model
        return model, model.users.counts.sum() / min(spent)

    answer = hashlib.sha256(fit(2000, 2, np.inf)[0].items.factors).hexdigest()[:16]
    if answer != _KNOWN_ANSWER:
        return False, f"FAILED: the factors hash to {answer}, not {_KNOWN_ANSWER}"
    return (
        True,
        f"the known bits; {fit(size, 10_000, seconds)[1] / 1e6:.0f} million updates a second",
    )


def examine(size: int = 10**6, seconds: float = 1) -> dict[str, Any]:
    """Versions, hardware, and a self-test on each device."""
    features, problem = llvmlite.binding.get_host_cpu_features(), gpu_problem()
    report: dict[str, Any] = {
        "versions": _versions(),
        "system": platform.platform(),
        "cores": CPU_COUNT,
        "vector_bits": next(
            (bits for name, bits in _VECTOR_BITS.items() if features.get(name)), 128
        ),
        "gpus": f"none: {problem}" if problem else "; ".join(describe_gpus()),
    }
    tests = {
        name: _self_test(name, size, seconds) for name in ["cpu", "cuda"][: 1 if problem else 2]
    }
    report |= {f"{name}_test": text for name, (_, text) in tests.items()}
    return report | {"passed": all(passed for passed, _ in tests.values())}
