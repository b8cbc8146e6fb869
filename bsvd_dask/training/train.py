"""A fit of ratings from start to end: on the device that suits it, and again after a failure."""

from dataclasses import replace
from functools import partial

from bsvd_dask.engine.runner import Runner
from bsvd_dask.training.checkpoint_files import snapshot_path
from bsvd_dask.training.device_choice import Workload
from bsvd_dask.training.job import Job
from bsvd_dask.training.loop import Fit, FitResult
from bsvd_dask.training.self_test import check_gpu
from bsvd_dask.training.snapshot import had_no_validation


def train(job: Job, runner: Runner) -> FitResult:
    """Fit a model."""
    solver, settings = job.solver, job.solver.settings
    if not solver.runs_on_gpu:
        job.device.keep_to_cpu(f"The method {solver.name!r}")
    workload = Workload(settings.ranking, settings.n_epochs, settings.n_factors)
    check = partial(check_gpu, type(solver), settings.n_factors, settings.ranking)
    with snapshot_path(job.checkpoint_dir, needed=runner.remote) as snapshot:
        if snapshot is not None and had_no_validation(snapshot):
            job = replace(job, may_hold_out=False)
        return job.device.run(Fit(job, snapshot).attempt, runner, workload, check)
