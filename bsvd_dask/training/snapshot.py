"""A snapshot is a fit's `State` in a file. The fit can resume from it on any grid.

Stripes pass through this process one at a time, so a snapshot costs disk and hardly any memory.
A checkpoint is a snapshot in the user's `checkpoint_dir`, so the names that this module writes, and
the row layout of kernels/memory.py, are a released format.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count

import numpy as np

from bsvd_dask.blocks.grid import GridLayout
from bsvd_dask.blocks.sweep import Stripes
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.factors.methods.hyperparameters import LearntRegularization
from bsvd_dask.io.archive import Archive, Json, open_archive, write_archive
from bsvd_dask.io.location import Location
from bsvd_dask.kernels import memory
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.file_names import EPOCH_REPORT
from bsvd_dask.model.storage import from_json, to_json
from bsvd_dask.training.checkpoint import VALIDATION, Fingerprint, differences
from bsvd_dask.training.checkpoint_files import finished_beside
from bsvd_dask.training.state import LearntValues, State

_KIND, _VERSION = "checkpoint", 3
_REGULARIZATION = {
    "bias_penalties": "bias_penalties",
    "baseline_error": "baseline_error",
    "factor_multiplier": "factor_multiplier",
}
_SIDES = ("users", "items")
_PIECE_BYTES = 2**26  # what reading a snapshot holds beside the stripes


def _named_stripes(name: str, stripes: Stripes, runner: Runner) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each side's rows in consecutive pieces, under names such as "last_users_0"."""
    for side, handles in zip(_SIDES, stripes, strict=True):
        numbers = count()
        for handle in handles:
            rows = runner.gather([handle])[0][:-1]  # without the row of zeros
            for piece in np.array_split(rows, rows.nbytes // _PIECE_BYTES + 1):
                yield f"{name}_{side}_{next(numbers)}", piece


def had_no_validation(path: Location) -> bool:
    """Return whether there is a checkpoint of a fit that had no validation ratings."""
    if not path.exists():
        return False
    with open_archive(path, _KIND, _VERSION) as archive:
        return archive.header["fit"].get(VALIDATION) is None


def write_snapshot(path: Location, state: State, runner: Runner, fingerprint: Fingerprint) -> None:
    """Replace the file at `path`, atomically. With a `fingerprint`, it survives a power cut."""
    best = state.best
    best_is_separate = best is not None and best.stripes is not state.stripes
    header = {
        "fit": fingerprint,
        "history": [to_json(report, EPOCH_REPORT) for report in state.reports],
        "last_error": state.last_error,
        "regularization": to_json(state.regularization, _REGULARIZATION),
        "best": best
        and {
            "shift": best.shift,
            "stripes": "best" if best_is_separate else "last",
            "regularization": to_json(best.regularization, _REGULARIZATION),
        },
    }

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        yield from _named_stripes("last", state.stripes, runner)
        if best is not None and best_is_separate:
            yield from _named_stripes("best", best.stripes, runner)

    write_archive(path, _KIND, _VERSION, header, arrays(), durable=bool(fingerprint))


def _rechunk(archive: Archive, prefix: str, sizes: list[int]) -> Iterator[np.ndarray]:
    """Yield stripes of `sizes` rows, made from saved stripes of any sizes."""
    saved, n_read = archive.array(f"{prefix}_0"), 1
    for size in sizes:
        stripe, filled = memory.new_stripe(size, saved.shape[1] - memory.LANES), 0
        while filled < size:
            if not len(saved):
                saved, n_read = archive.array(f"{prefix}_{n_read}"), n_read + 1
            taken, saved = saved[: size - filled], saved[size - filled :]
            stripe[filled : filled + len(taken)] = taken
            filled += len(taken)
        yield stripe


def _read_regularization(saved: Mapping[str, Json]) -> LearntRegularization:
    if "regularization" not in saved:  # version 1
        return LearntRegularization()
    return LearntRegularization(**from_json(saved["regularization"], _REGULARIZATION))


def find_snapshot(path: Location, fingerprint: Fingerprint) -> Location | None:
    """Return the file to resume from: `path`, or what the same fit left if it was never saved."""
    if path.exists():
        return path
    # Another fit's finished checkpoint is no obstacle, even if it is damaged.
    with suppress(ValueError), open_archive(finished_beside(path), _KIND, _VERSION) as archive:
        if archive.header["version"] > 1 and archive.header["fit"] == fingerprint:
            return finished_beside(path)
    return None


def read_snapshot(
    path: Location, layout: GridLayout, runner: Runner, fingerprint: Fingerprint
) -> State:
    """Send a saved state to `runner`. The state of a fit with another `fingerprint` is refused."""
    with open_archive(path, _KIND, _VERSION) as archive:
        header = archive.header
        if different := differences(header["fit"], header["version"], fingerprint):
            raise InputError(
                f"{path} is the checkpoint of an unfinished fit with other "
                f"{' and '.join(different)}. Start that fit again to finish it, delete the file, "
                "or choose another checkpoint_dir.",
                "checkpoint_dir",
            )

        def send(name: str) -> Stripes:
            users, items = (
                runner.send(_rechunk(archive, f"{name}_{label}", side.sizes))
                for label, side in zip(_SIDES, layout.sides, strict=True)
            )
            return users, items

        stripes, best = send("last"), None
        if saved := header["best"]:
            # Local threads change stripes in place, so there the best values need their own copy.
            shared = saved["stripes"] == "last" and runner.remote
            best_stripes = stripes if shared else send(saved["stripes"])
            best = LearntValues(best_stripes, saved["shift"], _read_regularization(saved))
    reports = tuple(EpochReport(**from_json(each, EPOCH_REPORT)) for each in header["history"])
    return State(stripes, _read_regularization(header), reports, header["last_error"], best)


class SnapshotSchedule:
    """Decides after which epochs a snapshot is worth the time that it takes."""

    def __init__(self, is_checkpoint: bool, n_stripes: int) -> None:
        self._is_checkpoint = is_checkpoint
        # The scheduler remembers every task since the last snapshot, so their number is bounded.
        self._max_epochs = min(max(1024 // n_stripes**2, 1), 5 if is_checkpoint else 25)
        self._epochs_since = 0
        self._last_taken = time.perf_counter()
        self._last_cost = 0.0  # seconds

    def is_due(self) -> bool:
        """Count an epoch, and say whether to take a snapshot after it."""
        self._epochs_since += 1
        seconds_at_risk = time.perf_counter() - self._last_taken
        if self._is_checkpoint:
            worth_it = self._last_cost < 0.05 or seconds_at_risk > 10 * self._last_cost
        else:
            worth_it = seconds_at_risk > max(20 * self._last_cost, 30)
        return worth_it or self._epochs_since >= self._max_epochs

    def taken(self, began: float) -> None:
        """Record a finished snapshot that began at this `time.perf_counter()`."""
        self._epochs_since, self._last_taken = 0, time.perf_counter()
        self._last_cost = self._last_taken - began
