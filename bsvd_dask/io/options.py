"""How a source is to be read."""

from dataclasses import dataclass
from typing import Any

from bsvd_dask import checks


@dataclass(frozen=True)
class Options:
    """The options of `read_ratings`, and whether only pairs of ids are wanted."""

    user: str | int | None = None
    item: str | int | None = None
    rating: str | int | None = None
    timestamp: str | int | None = None  # False leaves a time column unread
    layout: str = "auto"
    missing: float | None = None
    encoding: str | None = None
    storage_options: dict[str, Any] | None = None
    pairs: bool = False
    beside_y: bool = False  # the pairs get their ratings from elsewhere, so their times count
    timed: bool = False  # the pairs are for a model that varies with time

    def __post_init__(self) -> None:
        checks.choice("layout", self.layout, ("auto", "long", "wide"))
        if self.missing is not None:
            try:
                object.__setattr__(self, "missing", float(self.missing))
            except (TypeError, ValueError):
                raise ValueError(f"missing must be a number, not {self.missing!r}.") from None
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError):
                raise ValueError(
                    f"encoding={self.encoding!r} is not known. Try 'utf-8', 'utf-16' or 'cp1252'."
                ) from None
