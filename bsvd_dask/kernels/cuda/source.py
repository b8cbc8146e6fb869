"""The CUDA programs of this folder, as text and options for NVRTC. This needs no GPU or CuPy."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from bsvd_dask.kernels import fixed_point, hashing, memory
from bsvd_dask.kernels.memory import BaselineColumn, RowField, RowLayout

THREADS = 128  # in a thread block, unless a kernel needs another number
WARP = 32
RUN = 32  # rows whose terms one thread adds up, in implicit_prior.cu
# The scores that one thread block of topk.cu holds, within 48 kB of shared memory, and its threads.
TILE, TILE_THREADS = 10_240, 256

_GOLDEN_GAMMA = f"{hashing.GOLDEN_GAMMA}ull"
_COMMON = {
    "LANES": memory.LANES,
    "THREADS": THREADS,
    "WARP": WARP,
    "FIXED_POINT_ONE": f"{fixed_point.FIXED_POINT_ONE}.0f",
    "FIXED_POINT_MAX": f"{fixed_point.FIXED_POINT_MAX}.0f",
}
_SCALARS = {
    name: getattr(memory, name)
    for name in ("BIAS", "BIAS_STEP", "BIAS_DECAY", "STEP", "DECAY", "COUNT", "BIAS_PRIOR_MEAN")
}


class Program(NamedTuple):
    """A .cu file, with the options that it is compiled with."""

    file: str
    options: tuple[str, ...]


def _program(file: str, **macros: object) -> Program:
    definitions = (f"-D{name}={value}" for name, value in (_COMMON | macros).items())
    # To round as the CPU does, the compiler may fuse no multiply-add beyond those in the text.
    return Program(file, ("--fmad=false", *definitions))


def source(file: str) -> str:
    """Return a file's text with its headers pasted in, so that CuPy's cache sees them change."""
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: source(match[1]), text, flags=re.MULTILINE)


@cache
def for_layout(file: str, row_layout: RowLayout) -> Program:
    """Return sgd.cu or score.cu for one row layout."""
    macros = {"WIDTH": row_layout.width}
    for axis, side in enumerate(("USER", "ITEM")):
        macros[f"{side}_FLOATS"] = row_layout.floats(axis)
        macros[f"{side}_GRADIENT"] = row_layout.offset(axis, RowField.GRADIENT)
        macros[f"{side}_HAS_PRIOR"] = int(RowField.PRIOR_MEAN in row_layout.extra_fields(axis))
        macros[f"{side}_PRIOR_MEAN"] = row_layout.offset(axis, RowField.PRIOR_MEAN)
    return _program(file, **_SCALARS, **macros)


BASELINE = _program(
    "baseline.cu",
    N_COLUMNS=len(BaselineColumn),
    **{column.name: column.value for column in BaselineColumn},
)
CSR = _program("csr.cu")
GRAM = _program("gram.cu", GOLDEN_GAMMA=_GOLDEN_GAMMA)
IMPLICIT_PRIOR = _program("implicit_prior.cu", RUN=RUN)
PROBE = _program("probe.cu", **_SCALARS)
ROWS = _program(
    "rows.cu", KEYS_PER_ROW=hashing.KEYS_PER_ROW, GOLDEN_GAMMA=_GOLDEN_GAMMA, **_SCALARS
)
SDDMM = _program("sddmm.cu")
SEQUENCES = _program("sequences.cu")
SORTING = _program("sorting.cu")
SPMM = _program("spmm.cu")
TOPK = _program("topk.cu", TILE=TILE, THREADS=TILE_THREADS)
