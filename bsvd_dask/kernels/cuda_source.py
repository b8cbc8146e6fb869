"""The text of sgd.cu, and the options with which NVRTC compiles it. This needs no GPU or CuPy."""

from importlib.resources import files

from bsvd_dask.kernels import fixed_point, memory
from bsvd_dask.kernels.memory import RowField, RowLayout

# The constants of memory.py that sgd.cu uses under the same names.
_SHARED = "LANES", "BIAS", "BIAS_STEP", "BIAS_DECAY", "STEP", "DECAY", "COUNT", "BIAS_PRIOR_MEAN"


def source() -> str:
    """Return the text of sgd.cu."""
    return files(__package__).joinpath("sgd.cu").read_text(encoding="utf-8")


def options(row_layout: RowLayout) -> tuple[str, ...]:
    """Return the compiler's options, which pass the row layout as preprocessor macros."""
    macros = {name: getattr(memory, name) for name in _SHARED}
    macros["WIDTH"] = row_layout.width
    macros["FIXED_POINT_ONE"] = f"{fixed_point.FIXED_POINT_ONE}.0f"
    macros["FIXED_POINT_MAX"] = f"{fixed_point.FIXED_POINT_MAX}.0f"
    for axis, side in enumerate(("USER", "ITEM")):
        macros[f"{side}_FLOATS"] = row_layout.floats(axis)
        macros[f"{side}_GRADIENT"] = row_layout.offset(axis, RowField.GRADIENT)
        macros[f"{side}_PRIOR_MEAN"] = row_layout.offset(axis, RowField.PRIOR_MEAN)
    # To round as the CPU does, the compiler may fuse no multiply-add beyond those in the source.
    return "--fmad=false", *(f"-D{name}={value}" for name, value in macros.items())
