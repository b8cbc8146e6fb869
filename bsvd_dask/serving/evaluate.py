"""A model's errors on held-out ratings."""

import math
from typing import Any

import numpy as np

from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Piece
from bsvd_dask.model.model import Model
from bsvd_dask.ratings.collection import Ratings


def _error_sums(part: Piece, model: Model, rows: list[np.ndarray]) -> list[float]:
    users, items = rows[0][part[0]], rows[1][part[1]]
    errors, baseline = model.predict(users, items) - part[2], model.baseline(users, items) - part[2]
    return [np.square(errors).sum(), np.abs(errors).sum(), np.square(baseline).sum()]


def evaluate(ratings: Ratings, model: Model, runner: Runner) -> dict[str, Any]:
    """The result of `BlockSVD.evaluate`."""
    runner = runner if ratings.suits(runner) else runner.local

    def attempt() -> dict[str, Any]:
        table = ratings.table(runner)
        rows = [
            model.users.ids.locate(table.ids[0].values),
            model.items.ids.locate(table.ids[1].values),
        ]
        sent = *runner.send([model], once=True), *runner.send([rows])
        sums = runner.gather(runner.map(_error_sums, table.parts, *sent))
        squares, sizes, baseline = (
            math.fsum(column) / len(table) for column in zip(*sums, strict=True)
        )
        return {
            "rmse": squares**0.5,
            "mae": sizes,
            "baseline_rmse": baseline**0.5,
            "n_ratings": len(table),
            "unknown_users": int(np.count_nonzero(rows[0] < 0)),
            "unknown_items": int(np.count_nonzero(rows[1] < 0)),
        }

    return runner.retrying(attempt)
