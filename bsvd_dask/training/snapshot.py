"""A fit's state in a file, from which it goes on after a loss, on any grid.

Stripes pass through this process one at a time, so a snapshot costs disk and hardly any memory.
"""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from bsvd_dask.blocks.grid import Layout
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels import rows
from bsvd_dask.model.archive import Archive, open_archive, write_archive
from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.state import Best, State
from bsvd_dask.training.sweep import Stripes

_KIND, _VERSION = "checkpoint", 1
_SIDES = ("users", "items")


def _gather(name: str, stripes: Stripes, runner: Runner) -> Iterator[tuple[str, np.ndarray]]:
    for side, handles in zip(_SIDES, stripes, strict=True):
        for n, handle in enumerate(handles):
            yield f"{name}_{side}_{n}", np.asarray(runner.gather([handle])[0])[:-1]


def write_snapshot(path: str, state: State, runner: Runner, fit: dict[str, Any]) -> None:
    """Replace the file at `path`, atomically. `fit` identifies a fit that may outlive us."""
    best = state.best
    apart = best is not None and best.stripes is not state.stripes
    header = {
        "fit": fit,
        "history": [asdict(report) for report in state.history],
        "last_error": state.last_error,
        "best": best and {"shift": best.shift, "stripes": "best" if apart else "last"},
    }

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        yield from _gather("last", state.stripes, runner)
        if best is not None and apart:
            yield from _gather("best", best.stripes, runner)

    write_archive(path, _KIND, _VERSION, header, arrays(), durable=bool(fit))


def _recut(archive: Archive, prefix: str, sizes: list[int]) -> Iterator[np.ndarray]:
    """Stripes of `sizes` rows, from saved ones of any sizes."""
    saved, count = archive.array(f"{prefix}_0"), 1
    for size in sizes:
        stripe, filled = rows.new_stripe(size, saved.shape[1] - rows.LANES), 0
        while filled < size:
            if not len(saved):
                saved, count = archive.array(f"{prefix}_{count}"), count + 1
            taken, saved = saved[: size - filled], saved[size - filled :]
            stripe[filled : filled + len(taken)] = taken
            filled += len(taken)
        yield stripe


def read_snapshot(path: str, layout: Layout, runner: Runner, fit: dict[str, Any]) -> State:
    """Send a saved state to `runner`. That of another `fit` is refused."""
    with open_archive(path, _KIND, _VERSION) as archive:
        header = archive.header
        if other := [what for what, value in fit.items() if header["fit"].get(what) != value]:
            raise ValueError(
                f"{path} is the checkpoint of an unfinished fit with other {' and '.join(other)}. "
                "Start that fit again to finish it, delete the file, or choose another "
                "checkpoint_dir."
            )

        def send(name: str) -> Stripes:
            users, items = (
                runner.send(_recut(archive, f"{name}_{label}", side.sizes))
                for label, side in zip(_SIDES, layout.sides, strict=True)
            )
            return users, items

        stripes, best = send("last"), header["best"]
        if best is not None:
            # Local threads change stripes in place, so there the best needs its own.
            shared = best["stripes"] == "last" and runner.remote
            best = Best(stripes if shared else send(best["stripes"]), best["shift"])
    history = tuple(EpochReport(**report) for report in header["history"])
    return State(stripes, history, header["last_error"], best)


class Rhythm:
    """When a snapshot is worth its cost."""

    def __init__(self, is_checkpoint: bool, n_stripes: int) -> None:
        self._is_checkpoint = is_checkpoint
        # The scheduler remembers every task since the last snapshot.
        self._most_epochs = min(max(1024 // n_stripes**2, 1), 5 if is_checkpoint else 25)
        self._epochs, self._cost, self._since = 0, 0.0, time.perf_counter()

    def is_due(self) -> bool:
        """Count an epoch, and say whether to take a snapshot after it."""
        self._epochs += 1
        at_risk = time.perf_counter() - self._since
        if self._is_checkpoint:
            worth_it = self._cost < 0.05 or at_risk > 10 * self._cost
        else:
            worth_it = at_risk > max(20 * self._cost, 30)
        return worth_it or self._epochs >= self._most_epochs

    def taken(self, began: float) -> None:
        """Note a snapshot that began at this `perf_counter`."""
        self._epochs, self._since = 0, time.perf_counter()
        self._cost = self._since - began
