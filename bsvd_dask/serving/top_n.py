"""The best items of some users, and the scores of given pairs. Either may have unknown users."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import GpuError
from bsvd_dask.io.archive import is_mapped
from bsvd_dask.kernels.cpu.topk import Barred, TopK
from bsvd_dask.kernels.devices import call_on
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import Horizon, ScoreSpec
from bsvd_dask.scores.score import Score
from bsvd_dask.serving.caps import Caps
from bsvd_dask.serving.filters import Filter
from bsvd_dask.serving.search_device import raise_or_warn

_FEW_USERS = 16  # For up to this many, a memory-mapped model is searched without an index.


class TopNQuery(NamedTuple):
    """The checked options of a top-N search. Made by `make_query`."""

    n: int  # the length of each list
    by: str = "blend"  # or "rating"
    popular_if_unknown: bool = True  # whether unknown users get the blend, whatever `by` is
    filter: Filter = Filter()
    caps: Caps | None = None
    seconds: float | None = None  # the time for which to score, if biases vary with time
    exclude_seen: bool = True
    popularity: float = 0.0  # see `ScoreSpec`
    horizon: Horizon = "ahead"  # likewise
    repeats: bool = False  # likewise
    diversity: float = 0.0  # see diversity.py
    reasons: bool = False  # whether to name the main reason for each listed item
    device_name: str = "cpu"  # see search_device.py
    needs_gpu: bool = False  # whether a failure of that device is an error

    def spec(self, *, known: bool) -> ScoreSpec:
        """Return which score the known users get, or the unknown ones."""
        by = self.by if known else "blend" if self.popular_if_unknown else "rating"
        return ScoreSpec(by, known, self.seconds, self.popularity, self.horizon, self.repeats)


def _scores(
    model: Model, rows: np.ndarray, history: CSR, query: TopNQuery
) -> Iterator[tuple[np.ndarray, Score]]:
    """Yield the positions in `rows` of the known users with their score, and then the unknown."""
    for known in (True, False):
        if len(at := np.flatnonzero((rows >= 0) == known)):
            own = history if len(at) == len(rows) else history.take(at)
            yield at, model.score(query.spec(known=known), rows[at], own)


def best_items(
    model: Model,
    rows: np.ndarray,
    history: CSR,
    excluded: CSR,
    query: TopNQuery,
    barred: Barred | None = None,
) -> TopK:
    """Return the best items for the users at `rows`, where -1 is an unknown user.

    For the user `rows[n]`, row n of `history` has their ratings or events, and row n of `excluded`
    has the items to leave out. Of the query's rules, only its filter applies; see choice.py.
    """
    search = partial(_best_items, model, rows, query, barred)
    try:
        return call_on(query.device_name, search, history, excluded)
    except GpuError as error:
        raise_or_warn(error, needs_gpu=query.needs_gpu)
    return search(history, excluded)


def _best_items(
    model: Model,
    rows: np.ndarray,
    query: TopNQuery,
    barred: Barred | None,
    history: CSR,
    excluded: CSR,
) -> TopK:
    """`best_items` on the device that holds `history` and `excluded`."""
    n = min(query.n, model.shape[1])
    # Processes share the arrays of a memory-mapped model. An index would be a private copy of them.
    scans = len(rows) <= _FEW_USERS and is_mapped(model.items.counts) and query.device_name == "cpu"

    def best(score: Score, excluded: CSR, barred: Barred | None) -> TopK:
        return (score.scan if scans else score.search)(n, excluded, query.filter.allowed, barred)

    top = TopK(np.empty((len(rows), n)), np.empty((len(rows), n), np.int64))
    for at, score in _scores(model, rows, history, query):
        if len(at) == len(rows):
            return best(score, excluded, barred)
        top.scores[at], top.rows[at] = best(
            score, excluded.take(at), barred and barred.of_queries(at)
        )
    return top


def score_pairs(
    model: Model, rows: np.ndarray, history: CSR, pairs: CSR, query: TopNQuery
) -> np.ndarray:
    """Return the score of each entry of `pairs`, as `best_items` would give it.

    `history` and `pairs` have a row for each of `rows`, where -1 is an unknown user. A column
    beyond the model's items is an unknown item.
    """
    scores = np.empty(len(pairs.indices))
    for at, score in _scores(model, rows, history, query):
        if len(at) == len(rows):
            return score.at(pairs)
        scores[np.repeat(np.isin(np.arange(len(rows)), at), pairs.counts)] = score.at(
            pairs.take(at)
        )
    return scores
