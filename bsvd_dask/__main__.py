"""`python -m bsvd_dask` is the `bsvd` command."""

import sys

from bsvd_dask.cli import main

if __name__ == "__main__":
    sys.exit(main())
