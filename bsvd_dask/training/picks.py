"""The ranking vectors of model/picks.py, by sweeps over the training blocks."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.slots import Side
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.kernels.hashing import Stream, add_noise
from bsvd_dask.kernels.products import Liking
from bsvd_dask.model import picks
from bsvd_dask.training.sweep import Sweeper

_PASSES = 5
_TRIED = picks.RANK + 15  # more directions than are kept converge sooner, and fill the last vector


class Picks(NamedTuple):
    """In the order of ids."""

    users: np.ndarray
    items: np.ndarray
    strengths: tuple[float, ...]


def fit_picks(host: Sweeper, scale: float, seed: int) -> Picks:
    """Only the items' table comes to this process between passes, so no grid changes a sum."""
    runner, (users, items), units = host.runner, host.layout.sides, host.layout.spread
    liking = Liking((units.mean - units.centre) / units.scale, scale / units.scale)
    user_counts = runner.send(users.cut(users.counts))

    def to_users(graph: Graph, table: np.ndarray) -> list[Handle]:
        return host.product(graph, 0, runner.send(items.cut(table)), liking)

    def there_and_back(table: np.ndarray) -> np.ndarray:
        graph = Graph()
        tables = graph.each(picks.user_table, [to_users(graph, table), user_counts])
        sums = runner.persist(graph, host.product(graph, 1, tables, liking), crew=host.crew)
        return np.concatenate(runner.gather(sums))

    vectors = np.zeros((len(items.slots), _TRIED), np.float32)
    add_noise(vectors, items.slots, 1, seed, Stream.PICKS)
    for _ in range(_PASSES):
        vectors, found = picks.iterate(vectors, items.counts, there_and_back)
    vectors, strengths = vectors[:, : picks.RANK], tuple(found[: picks.RANK].tolist())

    graph = Graph()
    table = picks.item_table(vectors, items.counts)
    sums = _in_id_order(host, users, runner.persist(graph, to_users(graph, table), crew=host.crew))
    picks.finish_users(sums, picks.spread_of(vectors, strengths))
    return Picks(sums, items.in_id_order(np.ascontiguousarray(vectors)), strengths)


def _in_id_order(host: Sweeper, users: Side, stripes: list[Handle]) -> np.ndarray:
    sums = np.empty((len(users.codes), picks.RANK + 2), np.float32)
    for codes in users.cut(users.codes):
        sums[codes] = host.runner.gather([stripes.pop(0)])[0][:, : sums.shape[1]]
    return sums
