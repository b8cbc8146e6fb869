"""The CUDA source, and the options that compile it for one form of rows."""

from importlib.resources import files

from bsvd_dask.kernels import fixed_point, memory
from bsvd_dask.kernels.memory import RowField, RowLayout

_SHARED = "LANES", "BIAS", "BIAS_STEP", "BIAS_DECAY", "STEP", "DECAY", "COUNT", "BIAS_PRIOR_MEAN"


def source() -> str:
    """The text of sgd.cu."""
    return files(__package__).joinpath("sgd.cu").read_text(encoding="utf-8")


def options(row_layout: RowLayout) -> tuple[str, ...]:
    """NVRTC's options. Only the multiply-adds that the source spells out may be fused."""
    values = {name: getattr(memory, name) for name in _SHARED} | {"WIDTH": row_layout.width}
    values |= {
        "FIXED_UNIT": f"{fixed_point.FIXED_POINT_ONE}.0f",
        "FIXED_CAP": f"{fixed_point.FIXED_POINT_MAX}.0f",
    }
    for axis, side in enumerate(("USER", "ITEM")):
        values[f"{side}_FLOATS"] = row_layout.floats(axis)
        values[f"{side}_SUM"] = row_layout.offset(axis, RowField.GRADIENT)
        values[f"{side}_ANCHOR"] = row_layout.offset(axis, RowField.PRIOR_MEAN)
    return "--fmad=false", *(f"-D{name}={value}" for name, value in values.items())
