"""Test RMSE with default settings: a random fifth of each file's ratings is held out."""

import argparse
from pathlib import Path

import numpy as np
from common import header, row, timed

from bsvd_dask import BlockSVD, read_ratings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    header("Set", "Ratings", "Biases only", "BlockSVD", "Fit, seconds")
    for path in parser.parse_args().files:
        ratings = read_ratings(path).to_pandas()
        # NumPy's permutation, not `Ratings.split`, so that other libraries can get the same split.
        test, train = np.split(
            np.random.default_rng(0).permutation(len(ratings)), [len(ratings) // 5]
        )
        model = BlockSVD(verbose=False).fit(ratings[:1000])  # load the kernels
        seconds, _ = timed(model.fit, ratings.iloc[train])
        errors = model.evaluate(ratings.iloc[test])
        figures = f"{errors['baseline_rmse']:.4f}", f"{errors['rmse']:.4f}", f"{seconds:.2f}"
        row(path.name.partition(".")[0], f"{len(ratings):,}", *figures)
