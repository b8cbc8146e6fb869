"""`python -m bsvd_dask` is the `bsvd` command."""

import sys

from bsvd_dask.cli import as_process

if __name__ == "__main__":
    sys.exit(as_process())
