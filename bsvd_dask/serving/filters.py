"""The filters `items`, `exclude_items` and `min_ratings`, which apply to all lists alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pandas.api.types import is_list_like

from bsvd_dask import checks
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.io.ids import Ids
from bsvd_dask.model.model import Side
from bsvd_dask.serving.id_tables import NO_IDS, ids_in, paths_in
from bsvd_dask.serving.lookup import Located, locate

_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".json", ".jsonl", ".gz")


def _named(known: Ids, given: object, name: str, role: str) -> Located:
    """Look up the ids of a filter, and warn of unknown ones."""
    excludes = name.startswith("exclude")
    # A visitor's {item: rating} may serve as the ids to exclude.
    if isinstance(given, Mapping) and (not excludes or any(map(is_list_like, given.values()))):
        raise InputError(
            f"{name} must be one list of ids for everybody, not a mapping. To rank each user's own "
            "candidates, pass them to rerank as pairs of user and item.",
            name,
        )
    ids, rows = located = locate(known, ids_in(given, known, name, role), name)
    missing = ids.filter(rows < 0).unique()
    example = missing[0].as_py() if len(missing) else None
    if str(example).lower().endswith(_FILE_ENDINGS) and len(rows) == 1:
        raise InputError(
            f"{name} has {example!r}, which is no id of the model. To read ids from a file, pass a "
            "pathlib.Path, or in the command use --items or --exclude-items.",
        )
    if not excludes and (rows < 0).all():
        found = f"Its ids are like {ids[:3].to_pylist()}" if len(ids) else "It is empty"
        raise InputError(
            f"{name} matches no {role} of the model, so every list would be empty. {found}, and "
            f"the model's ids are like {known.values[:3].to_pylist()}.",
            name,
        )
    if len(missing):
        message = (
            f"The model has not seen {len(missing):,} of the ids in {name}, such as "
            f"{example!r}. Each value counts as one id, and unknown ones are skipped."
        )
        warn(InputWarning(message, name))
    return located


class Filter(NamedTuple):
    """Which users or items may be listed."""

    allowed: np.ndarray | None = None  # a mask of the model's rows, or None for all
    # Whether an id that the model lacks passes, and the ids for which the opposite holds.
    admits_unknown: bool = True
    exceptions: pa.Array = NO_IDS
    paths: tuple[str, ...] = ()  # the files that were read

    @classmethod
    def of(
        cls, side: Side, role: str, only: object, excluded: object, min_ratings: object
    ) -> "Filter":
        """Check the ids to which lists are limited, those to leave out, and `min_ratings`."""
        if only is None and excluded is None and min_ratings is None:
            return cls()
        min_count = 0 if min_ratings is None else checks.whole("min_ratings", min_ratings, 0)
        allowed = np.full(len(side.ids) + 1, only is None)  # the extra element takes row -1
        names, unknown = (f"{role}s", f"exclude_{role}s"), [NO_IDS, NO_IDS]
        for n, given in enumerate((only, excluded)):
            if given is not None:
                ids, rows = _named(side.ids, given, names[n], role)
                allowed[rows], unknown[n] = n == 0, ids.filter(rows < 0)
        if not (allowed := allowed[:-1] & (side.counts >= min_count)).any():
            values = zip((*names, "min_ratings"), (only, excluded, min_ratings), strict=True)
            used = [name for name, value in values if value is not None]
            raise InputError(
                f"No {role} passes {' and '.join(used)}, so every list would be empty. Let more "
                f"{role}s through.",
                *used,
            )
        exceptions = NO_IDS if min_count else unknown[only is None]
        if only is not None and len(exceptions) and len(unknown[1]):
            dropped = Ids.from_source(unknown[1].unique(), maybe_numbers=True)
            exceptions = exceptions.filter(dropped.locate(exceptions) < 0)
        paths = *paths_in(only), *paths_in(excluded)
        return cls(allowed, only is None and not min_count, exceptions, paths)

    def passes(self, ids: pa.Array, rows: np.ndarray) -> np.ndarray:
        """Mark the `ids` that may be listed. They have these `rows` in the model, or -1."""
        known = True if self.allowed is None else self.allowed[rows]
        marks = np.where(rows >= 0, known, self.admits_unknown)
        if len(self.exceptions) and len(unknown := np.flatnonzero(rows < 0)):
            exceptions = Ids.from_source(self.exceptions.unique(), maybe_numbers=True)
            marks[unknown] ^= exceptions.locate(ids.take(unknown)) >= 0
        return marks
