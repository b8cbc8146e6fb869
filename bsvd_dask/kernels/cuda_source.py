"""The CUDA source, and the options that compile it for one form of rows."""

from importlib.resources import files

from bsvd_dask.kernels import rows, sums
from bsvd_dask.kernels.rows import Form, Plane

_SHARED = "LANES", "BIAS", "BIAS_STEP", "BIAS_DECAY", "STEP", "DECAY", "COUNT", "BIAS_ANCHOR"


def source() -> str:
    """The text of descent.cu."""
    return files(__package__).joinpath("descent.cu").read_text(encoding="utf-8")


def options(form: Form) -> tuple[str, ...]:
    """NVRTC's options. Only the multiply-adds that the source spells out may be fused."""
    values = {name: getattr(rows, name) for name in _SHARED} | {"WIDTH": form.width}
    values |= {"FIXED_UNIT": f"{sums.UNIT}.0f", "FIXED_CAP": f"{sums.CAP}.0f"}
    for axis, side in enumerate(("USER", "ITEM")):
        values[f"{side}_FLOATS"] = form.floats(axis)
        values[f"{side}_SUM"] = form.offset(axis, Plane.SUM)
        values[f"{side}_ANCHOR"] = form.offset(axis, Plane.ANCHOR)
    return "--fmad=false", *(f"-D{name}={value}" for name, value in values.items())
