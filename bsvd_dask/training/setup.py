"""All the work before the first epoch: block the ratings, tile them, and put them on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.decoding import decode
from bsvd_dask.blocks.grid import Grid, GridLayout, consume_into_grid, measure_layout
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.blocks.probe import set_probe_apart
from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.blocks.validation import UnknownIds, tile_validation
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings, consume_repartitioning
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import NoUserToSplitError, Split, time_unit
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.allocator import trim_after
from bsvd_dask.engine.gpu import DeviceRunner
from bsvd_dask.engine.graph import Graph, Handle, unchanged
from bsvd_dask.engine.runner import FitSize, Runner
from bsvd_dask.factors.methods.baseline import Baseline, fit_baseline
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.factors.row_values import RatingScale
from bsvd_dask.factors.time_bias import TimeBias
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.fit import fit_lists
from bsvd_dask.item_item.histories import partitions_for
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.training.checkpoint import Fingerprint, fingerprint
from bsvd_dask.training.job import Job, keeps_ratings


class Preliminaries(NamedTuple):
    """The parts of the model that are known before the epochs."""

    layout: GridLayout  # its distribution is in the solver's training units
    rows: Stripes  # see `Sweeper`
    rating_deviation: float  # the ratings' standard deviation, whatever those units
    baseline: Baseline
    unknown_items_are_rare: bool  # see `Solver.unknown_items_are_rare`
    kept_ratings: CSR | None
    time_bias: TimeBias | None


class Setup(NamedTuple):
    """What the epochs work with."""

    training: Sweeper
    validation: Sweeper | None
    preliminaries: Preliminaries
    fingerprint: Fingerprint  # empty unless the fit has a `checkpoint_dir`
    finish_lists: Callable[[], ListModel] | None  # gives the list model, if the job wants one


def _hold_out(job: Job, runner: Runner) -> tuple[Ratings | Blocks, Ratings | None]:
    """Return what to train on and what to validate on. Some methods hold ratings out themselves."""
    solver = job.solver
    holds_out = job.may_hold_out and solver.early_stopping.needs_validation(solver.settings)
    if job.validation is not None or not holds_out:
        return job.source, job.validation
    try:
        return job.ratings.split_on(runner, Split(0.2, "random", per_user=1, seed=job.seed))
    except NoUserToSplitError:
        return job.source, None


class _FromUserRows(NamedTuple):
    """The parts of the model that need the ratings grouped by user."""

    kept: CSR | None = None
    time_bias: TimeBias | None = None
    finish_lists: Callable[[], ListModel] | None = None


def _keeps_ratings(job: Job, n_ratings: int, runner: Runner) -> bool:
    return keeps_ratings(job.keep_ratings, job.ratings, n_ratings, runner.host)


class _UserRows(NamedTuple):
    """The ratings, grouped by user."""

    matrix: UserMatrix  # It has times, in seconds, only if the method needs them.
    unit: float  # the seconds in 1 of the source's times


def _groups_by_user(job: Job, n_ratings: int, runner: Runner) -> bool:
    solver = job.solver
    return solver.settings.ranking or solver.needs_times or _keeps_ratings(job, n_ratings, runner)


def _user_rows(job: Job, ratings: EncodedRatings, runner: Runner) -> _UserRows:
    unit = time_unit(ratings, runner) if ratings.timed and job.solver.needs_times else None
    partitions = partitions_for(ratings.shape, len(ratings), runner)
    matrix = ratings_by_batch(ratings, None, partitions, runner, unit=unit)
    trim_after(len(ratings))
    return _UserRows(matrix, unit or 1)


def _from_user_rows(
    job: Job, solver: Solver, layout: GridLayout, rows: _UserRows, runner: Runner
) -> _FromUserRows:
    """Make the kept ratings, the time bias and the list model. Each is None unless it is wanted.

    `runner` has the device for the list model.
    """
    (by_user, unit), n_ratings, found = rows, layout.n_ratings, layout.distribution
    rating_scale = RatingScale.of(found.mean, found.scale, found.clip_bounds)
    time_bias = solver.fit_time_bias(by_user, unit, rating_scale)
    kept = by_user.gather() if _keeps_ratings(job, n_ratings, runner) else None
    if not solver.settings.ranking:
        return _FromUserRows(kept, time_bias)
    if kept is None or runner.uses_gpu or runner.remote:
        histories = by_user.on(runner)
    else:  # Views of the kept ratings spare a copy.
        partitions = partitions_for(layout.shape, n_ratings, runner)
        histories = UserMatrix.of(kept, by_user.n_items, runner.host, partitions)
    confidence = Confidence(events=False, mean=found.mean, scale=found.scale)
    fit = partial(fit_lists, histories, confidence, job.list_options)
    if not runner.remote:  # later: after the epochs have freed the blocks, or beside them on a GPU
        return _FromUserRows(kept, time_bias, fit)
    lists = fit()  # now, so that the workers need not hold the histories during the epochs
    return _FromUserRows(kept, time_bias, lambda: lists)


def _as_csr(held_out: Ratings, layout: GridLayout, runner: Runner) -> CSR:
    """Return held-out ratings in the training grid's rows. Those of unknown items are dropped."""
    ids, columns = held_out.collect(runner)
    users, items = (
        side.ids.locate(ids[axis].values)[columns.codes(axis)]
        for axis, side in enumerate(layout.sides)
    )
    known = items >= 0
    entries = users[known].astype(np.uint32), items[known].astype(np.uint32), columns.ratings[known]
    return CSR.from_coo(layout.shape, entries)


def _time_terms(
    block: np.ndarray, users: np.ndarray, items: np.ndarray, time_bias: TimeBias, times: np.ndarray
) -> np.ndarray:
    """Return each rating's time bias. `users` and `items` map the block's rows to the model's."""
    rows, columns, _ = block
    return time_bias(users[rows].astype(np.int64), items[columns].astype(np.int64), times)


def _consume_times_into_terms(grid: Grid, runner: Runner, time_bias: Handle) -> list[Handle]:
    """Return the time bias of every rating, block by block, and free the grid's times."""
    graph, layout = Graph(), grid.layout
    codes = [runner.send(side.cut(side.codes)) for side in layout.sides]
    tasks = layout.each_block(
        graph, _time_terms, grid.blocks, codes, time_bias, per_block=grid.times
    )
    grid.times = None
    return runner.persist(graph, tasks)


def _size(solver: Solver, layout: GridLayout) -> FitSize:
    longest_row = max(int(side.counts.max()) for side in layout.sides)
    users, items = (n * solver.row_layout.row_bytes(axis) for axis, n in enumerate(layout.shape))
    return FitSize(layout.n_ratings, longest_row, (users, items))


class _Blocked(NamedTuple):
    """The ratings in the set-up's grid."""

    grid: Grid
    runner: Runner  # whose tasks can take the grid's blocks where they are
    n_sweep_stripes: int
    user_rows: _UserRows | None  # if any part of the model needs them


def _block(job: Job, source: Ratings | Blocks, runner: DeviceRunner) -> _Blocked:
    """Shuffle the ratings into a grid, or take the caller's. This settles the runner's device."""
    solver, times = job.solver, job.solver.needs_times
    if isinstance(source, Blocks):
        if grid := source.reusable_grid(runner.host, job.n_stripes, job.seed, times=times):
            runner.plan(size := _size(solver, grid.layout))
            rows = None
            if _groups_by_user(job, size.n_ratings, runner):
                rows = _user_rows(job, decode(grid, runner.host), runner.host)
            return _Blocked(grid, runner.host, runner.sweep_stripes(size, job.n_stripes), rows)
        source = source.ratings

    # Time biases are fitted on the CPU, whose cores need the ratings in many blocks.
    blocking = runner.host if times else runner
    ratings = source.encoded(blocking)
    layout, began_on_gpu = measure_layout(ratings, blocking, job.seed), blocking.uses_gpu
    runner.plan(size := _size(solver, layout))
    if began_on_gpu and not runner.uses_gpu:
        ratings = replace(ratings, parts=runner.download(ratings.parts))
        ratings = consume_repartitioning(ratings, runner)
    n_sweep_stripes = runner.sweep_stripes(size, job.n_stripes)
    rows = (
        _user_rows(job, ratings, blocking) if _groups_by_user(job, len(ratings), runner) else None
    )
    n_stripes = job.n_stripes or blocking.stripes(len(ratings))
    layout = layout.with_stripes(max(n_stripes, n_sweep_stripes))
    grid = consume_into_grid(ratings, layout, blocking, times=times)
    return _Blocked(grid, blocking, n_sweep_stripes, rows)


def _validation_blocks(
    held_out: Ratings, training: Sweeper, unknown_ids: UnknownIds, time_bias: Handle | None
) -> Sweeper:
    """Return the validation ratings beside the training blocks, and on their device."""
    runner, layout, graph = training.runner, training.layout, training.graph()
    blocks, count = tile_validation(held_out, layout, runner.host, unknown_ids, time_bias)
    tasks = [graph.add(unchanged, b, placement=layout.placement(n)) for n, b in enumerate(blocks)]
    return replace(training, blocks=runner.persist(graph, tasks), n_ratings=count)


def set_up(job: Job, runner: DeviceRunner) -> Setup:
    """Prepare a fit. Each form of the ratings is freed as the next one is made."""
    solver = job.solver
    source, held_out = _hold_out(job, runner)
    grid, blocking, n_stripes, user_rows = _block(job, source, runner)
    distribution = grid.layout.distribution
    layout = grid.layout.with_stripes(min(n_stripes, grid.layout.n_stripes))
    layout = replace(layout, distribution=solver.training_units(distribution))

    def consume(grid: Grid, subtract: list[Handle] | None = None) -> Sweeper:
        """Tile the grid's blocks, less any time terms. This empties `grid.blocks`."""
        blocks = Sweeper.consume_grid(grid, layout, runner, subtract)
        return replace(blocks, runner=runner.for_training())

    baseline = None
    if solver.needs_times:
        # The baseline sees the ratings as they are, and the epochs see them less the time bias.
        baseline = fit_baseline(consume(replace(grid, blocks=list(grid.blocks))))
        solver = solver.with_learnt(baseline.learnt)
    kept, time_bias, finish_lists = (
        _from_user_rows(job, solver, grid.layout, user_rows, runner)
        if user_rows
        else _FromUserRows()
    )
    del user_rows
    if kept is not None and held_out is not None and job.validation is None:
        kept = kept.merged(_as_csr(held_out, layout, runner.host))  # their users have seen them too

    sent_time_bias = time_terms = None
    if time_bias is not None:
        (sent_time_bias,) = runner.send([time_bias])
        time_terms = _consume_times_into_terms(grid, blocking, sent_time_bias)
    training = consume(grid, time_terms)
    del time_terms
    baseline = baseline or fit_baseline(training)
    rare = solver.unknown_items_are_rare(layout.sides[1].counts)

    validation = None
    if held_out is not None:
        unknown_ids = UnknownIds(baseline.biases, rare, solver.centred)
        validation = _validation_blocks(held_out, training, unknown_ids, sent_time_bias)
    identity = {} if job.checkpoint_dir is None else fingerprint(job, training, validation)
    if solver.probe_epochs:
        training = set_probe_apart(training)
    if finish_lists and runner.uses_gpu and layout.n_stripes == 1 and not runner.remote:
        # A GPU with a single block has room for the list model beside the epochs.
        finish_lists = runner.local.in_background(finish_lists).result
    known = layout, training.rows, distribution.scale, baseline, rare, kept, time_bias
    return Setup(training, validation, Preliminaries(*known), identity, finish_lists)
