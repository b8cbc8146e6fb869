"""The factors' share of a model file.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
"""

from typing import TYPE_CHECKING, Any

from bsvd_dask.factors.prior import FactorPrior
from bsvd_dask.factors.row_values import RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.factors.time_bias import TimeBinning
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.storage import VERSION_2_ARRAYS
from bsvd_dask.model import file_names as names
from bsvd_dask.model.epochs import best_epoch
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Stored
from bsvd_dask.model.records import from_json, has_shape, name_arrays, read_arrays, to_json
from bsvd_dask.model.storage import read_epochs

if TYPE_CHECKING:
    from bsvd_dask.factors.part import Factors

# Keys of header.json, for fields of `Factors`. Older files lack the optional ones.
_REQUIRED = {
    "offset": "offset",
    "mean": "mean",
    "scale": "scale",
    "bounds": "bounds",
    "centred": "centred",
    "max_product": "most_product",
}
_OPTIONAL = {
    "clip_bounds": "fences",
    "baseline_penalties": "baseline_penalties",
    "baseline_for_unknown": "baseline_for_unknown",
    "unknown_items_are_rare": "unknown_items_are_rare",
}
_TIME_BINNING_KEY = "clock"
_TIME_BINNING = {
    "unit": "unit",
    "start": "start",
    "end": "end",
    "period": "period",
    "user_penalties": "ridges",
}
_PENALTY_KEY = "ridge"  # after "user_" or "item_"
_PENALTY = {
    "per_row": "per_row",
    "per_rating": "per_rating",
    "bias_per_row": "bias_per_row",
    "bias_per_rating": "bias_per_rating",
    "count_exponent": "power",
    "has_bias": "has_bias",
    "converged": "settled",
    "prior_mean": "centre",
}

# Arrays for the fields of `Factors.stored_prior`.
_PRIOR = {
    "basis": "prior_basis",
    "penalties": "prior_penalties",
    "mean_squares": "prior_mean_squares",
    "noise": "prior_noise",
}
# Arrays, whose names start with "user_" or "item_", for fields of `FactorSide`. An array with such
# a start that nothing else claims is one of its `solver_arrays`, under the name its solver chose.
_SIDE = {
    "factors": "factors",
    "bias": "bias",
    "baseline_bias": "baseline_bias",
    "period_bias": "periods",
    "time_bins": "moments",
}


def write_factors(factors: "Factors") -> Stored:
    """Return what the file holds of `factors`. Their counts are the model's."""
    header, binning = to_json(factors, _REQUIRED | _OPTIONAL), factors.time_binning
    header[_TIME_BINNING_KEY] = binning and to_json(binning, _TIME_BINNING)
    arrays = {} if factors.stored_prior is None else to_json(factors.stored_prior, _PRIOR)
    for prefix, side, penalty in zip(names.SIDES, factors.sides, factors.penalties, strict=True):
        header[f"{prefix}_{_PENALTY_KEY}"] = to_json(penalty, _PENALTY)
        arrays |= name_arrays(side.arrays, _SIDE, f"{prefix}_")
        arrays |= {f"{prefix}_{name}": array for name, array in side.solver_arrays.items()}
    return Stored(header, arrays)


def _read_side(archive: Archive, model: Model, axis: int) -> FactorSide:
    prefix, claimed = f"{names.SIDES[axis]}_", {*(names.IDS | names.SIDE | _SIDE).values()}
    claimed |= {f"{name}_{array}" for name in claimed for array in names.CSR_ARRAYS.values()}
    solver_arrays = {
        own: archive.array(name)
        for name in archive.names()
        if (own := name.removeprefix(prefix)) != name
        and own not in claimed
        and name not in VERSION_2_ARRAYS
    }
    arrays = read_arrays(archive, _SIDE, prefix)
    return FactorSide(**arrays, counts=model.sides[axis].counts, solver_arrays=solver_arrays)


def _read_penalty(archive: Archive, axis: int, side: FactorSide) -> RidgePenalty:
    stored = archive.header.get(f"{names.SIDES[axis]}_{_PENALTY_KEY}")
    if stored is None:  # version 1, whose models take in new ratings with the default penalty
        return RidgePenalty(has_bias=bool(side.bias.any()))
    return RidgePenalty(**from_json(stored, _PENALTY))


def _read_prior(archive: Archive, n_factors: int) -> FactorPrior | None:
    if not (arrays := read_arrays(archive, _PRIOR)):
        return None
    prior = FactorPrior(**arrays)
    if [each.shape for each in prior] != [(n_factors,) * 2, (2, n_factors), (2, n_factors), (1,)]:
        raise ValueError("its prior has the wrong shape")
    return prior


def _validate(sides: list[FactorSide], shape: tuple[int, int], has_binning: bool) -> None:
    for prefix, side, n_rows in zip(names.SIDES, sides, shape, strict=True):
        entry_shapes = {
            "factors": (sides[0].factors.shape[1],),
            "time_bins": (4,),
            "period_bias": getattr(side.period_bias, "shape", ())[1:],
        }
        entry_shapes |= {name: array.shape[1:] for name, array in side.solver_arrays.items()}
        for name, array in {**side.arrays, **side.solver_arrays}.items():
            if not has_shape(array, n_rows, entry_shapes.get(name, ())):
                raise ValueError(f"the {prefix}s' {name} have the wrong shape")
    if not has_binning == (sides[0].time_bins is not None) == (sides[1].period_bias is not None):
        raise ValueError("it has only some of its time biases")


def read_factors(archive: Archive, model: Model) -> dict[str, Any]:
    """Return the fields of `Factors`, from a file of any version."""
    header, epochs = archive.header, read_epochs(archive)
    users, items = sides = [_read_side(archive, model, axis) for axis in range(2)]
    binning = header.get(_TIME_BINNING_KEY)
    _validate(sides, model.shape, bool(binning))
    optional = {field: key for field, key in _OPTIONAL.items() if header.get(key)}
    return from_json(header, _REQUIRED | optional) | {
        "users": users,
        "items": items,
        "penalties": (_read_penalty(archive, 0, users), _read_penalty(archive, 1, items)),
        "time_binning": binning and TimeBinning(**from_json(binning, _TIME_BINNING)),
        "train_rmse": best_epoch(epochs).train_rmse if epochs else 0.0,
        "stored_prior": _read_prior(archive, users.factors.shape[1]),
    }
