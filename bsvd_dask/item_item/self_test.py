"""The test that a GPU must pass before a process first fits or searches lists on it.

A small log with times, types and repeats is fitted and searched on the GPU and on the CPU. The
results must agree to rounding.
"""

from functools import cache

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.engine.gpu import DeviceRunner, Gpus
from bsvd_dask.engine.runner import Threads
from bsvd_dask.io.options import Options
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.fit import fit_lists
from bsvd_dask.item_item.histories import partitions_for
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.score import WeightedScore
from bsvd_dask.item_item.scorer import Scorer
from bsvd_dask.item_item.settings import ListFitOptions
from bsvd_dask.item_item.weights import Task
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.kernels.devices import call_on, problem_of
from bsvd_dask.kernels.hashing import random_rows
from bsvd_dask.scores.score import Score

_N_USERS, _N_ITEMS, _N_EVENTS = 160, 48, 2400
_OPTIONS = ListFitOptions(rank=4, n_neighbors=_N_ITEMS)  # With all, rounding cannot choose others.
_N_LISTED = 5


def _fit(gpus: Gpus | None) -> tuple[ListModel, CSR]:
    """Return the model of the log, and its users' histories."""
    limits = [_N_USERS, _N_ITEMS // 3, 3, 2, 10**7]
    users, steps, counts, kinds, times = random_rows(_N_EVENTS, limits).T
    items = (users % 4 * (_N_ITEMS // 4) + steps) % _N_ITEMS  # Users have one of four tastes.
    log = {"user": users, "item": items, "rating": counts + 1, "timestamp": times + 10**9}
    table = pa.table(log | {"event": np.where(kinds, "view", "buy")})
    events = as_ratings(table, options=Options(event="event", event_weights={"view": 1, "buy": 3}))
    types = events.event_types._replace(unit=1.0)
    with Threads(1) as host:
        runner = DeviceRunner(host, lambda _: gpus)
        encoded = events.encoded(runner)
        partitions = partitions_for(encoded.shape, len(encoded), runner)
        histories = ratings_by_batch(encoded, None, partitions, runner, unit=1, events=types)
        lists = fit_lists(histories, Confidence(events=True, types=types), _OPTIONS)
        return lists, histories.gather()


def _search(histories: CSR, score: WeightedScore) -> TopK:
    terms = score.terms(score.profiles(histories))
    return Score(terms, (len(histories), _N_ITEMS)).search(_N_LISTED, histories)


def _agrees(device_name: str) -> bool:
    (on_gpu, _), (on_cpu, histories) = _fit(Gpus.single(device_name)), _fit(None)
    expected = WeightedScore(Scorer(on_cpu), on_cpu.weights[Task()])
    found = WeightedScore(Scorer(on_gpu), on_cpu.weights[Task()])
    scores = call_on(device_name, _search, histories, found).scores
    ours, theirs = (lists.weights[Task()].to_vector() for lists in (on_gpu, on_cpu))
    # The optimizer stops within a tolerance, so the weights differ by more than their inputs.
    return np.allclose(ours, theirs, rtol=0.1, atol=0.1) and np.allclose(
        scores, _search(histories, expected).scores, atol=1e-2
    )


@cache
def lists_problem(device_name: str) -> str | None:
    """Return what is wrong with lists on a GPU of this process, or None if nothing is."""
    return problem_of(lambda: _agrees(device_name))
