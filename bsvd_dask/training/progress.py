"""The progress of a fit, as a bar and in the log."""

import logging
import sys
from typing import Any, Self

from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.training.device_choice import DeviceChoice

logger = logging.getLogger("bsvd_dask")


def is_watched(verbose: Any) -> bool:
    """Whether to show progress. With "auto", only where someone can see it."""
    if verbose != "auto":
        return bool(verbose)
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """A bar on standard error that counts epochs."""

    def __init__(self, verbose: Any, n_epochs: int, device: DeviceChoice) -> None:
        self._bar, self._device, self._n_epochs = None, device, n_epochs
        if is_watched(verbose):
            from tqdm import tqdm

            self._bar = tqdm(total=n_epochs, desc="Setting up", unit="epoch", dynamic_ncols=True)

    def show(self, report: EpochReport) -> None:
        """Count a finished epoch."""
        errors = f"train RMSE {report.train_rmse:.4g}"
        if report.validation_rmse is not None:
            errors += f", validation {report.validation_rmse:.4g}"
        logger.info("Epoch %d of %d: %s.", report.epoch, self._n_epochs, errors)
        if self._bar is not None:
            self._bar.set_description(f"Training on {self._device.kind}", refresh=False)
            self._bar.set_postfix_str(errors, refresh=False)
            self._bar.update(report.epoch - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
