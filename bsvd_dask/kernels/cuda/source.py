"""The CUDA programs of this folder, as text and options for NVRTC. This needs no GPU or CuPy."""

import re
from importlib.resources import files
from typing import NamedTuple

from bsvd_dask.kernels import memory
from bsvd_dask.kernels.cpu import baseline, fixed_point
from bsvd_dask.kernels.memory import LANES, RowField, RowLayout

# The constants of memory.py that sgd.cu uses under the same names.
_SCALARS = "BIAS", "BIAS_STEP", "BIAS_DECAY", "STEP", "DECAY", "COUNT", "BIAS_PRIOR_MEAN"
# Those of baseline.py, for baseline.cu.
_COLUMNS = "BIAS", "INFLATION", "TARGET_SUM", "LOO_SUM", "LOO_SQUARES", "ERROR_SQUARES", "N_COLUMNS"

MAX_CACHE_BYTES = 12 * 1024  # of shared memory for one group of sweep.cuh: 32 rows of 64 factors


class Program(NamedTuple):
    """A .cu file, with the settings that it is compiled for."""

    file: str
    macros: tuple[str, ...]  # "NAME=value" each
    threads: int = LANES  # in a thread block of each of its kernels
    cooperative: bool = True  # whether its thread blocks wait for each other

    def options(self, cache_bytes: int) -> tuple[str, ...]:
        """Return the compiler's options. `cache_bytes` is the size of sweep.cuh's `RowCache`."""
        macros = f"LANES={LANES}", f"THREADS={self.threads}", f"CACHE_BYTES={cache_bytes}"
        # To round as the CPU does, the compiler may fuse no multiply-add beyond those in the text.
        return "--fmad=false", *(f"-D{macro}" for macro in macros + self.macros)


def source(file: str) -> str:
    """Return a file's text with its headers pasted in, so that CuPy's cache sees them change."""
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: source(match[1]), text, flags=re.MULTILINE)


def sgd_program(row_layout: RowLayout) -> Program:
    """Return sgd.cu for one row layout."""
    macros = {name: getattr(memory, name) for name in _SCALARS}
    macros["WIDTH"] = row_layout.width
    macros["FIXED_POINT_ONE"] = f"{fixed_point.FIXED_POINT_ONE}.0f"
    macros["FIXED_POINT_MAX"] = f"{fixed_point.FIXED_POINT_MAX}.0f"
    for axis, side in enumerate(("USER", "ITEM")):
        macros[f"{side}_FLOATS"] = row_layout.floats(axis)
        macros[f"{side}_GRADIENT"] = row_layout.offset(axis, RowField.GRADIENT)
        macros[f"{side}_PRIOR_MEAN"] = row_layout.offset(axis, RowField.PRIOR_MEAN)
    return Program("sgd.cu", tuple(f"{name}={value}" for name, value in macros.items()))


def spmm_program(width: int) -> Program:
    """Return spmm.cu for rows of `width` floats."""
    return Program("spmm.cu", (f"WIDTH={width}",))


BASELINE_PROGRAM = Program(
    "baseline.cu", tuple(f"{name}={getattr(baseline, name)}" for name in _COLUMNS)
)
PROBE_PROGRAM = Program("probe.cu", (), threads=128, cooperative=False)
ROWS_PROGRAM = Program("rows.cu", (), threads=128, cooperative=False)
