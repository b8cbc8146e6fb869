"""An epoch of each method, as a multiple of one of `biased` with as many factors."""

import argparse
from statistics import median

from common import header, row, synthetic

from bsvd_dask import BlockSVD, datasets, to_blocks

METHODS = "pmf", "bsvd", "svdnr", "svd", "svduser", "svdbatch", "csvd"


def epoch(method, k):
    # The rate is low enough for every method on any set; it does not change the time.
    model = BlockSVD(k, method=method, n_epochs=6, learning_rate=1e-6, tol=0, verbose=False)
    return model.fit(blocks, validation=ratings[:1000]).history_.seconds[1:].median()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=datasets.SHAPES, default="S10M")
    parser.add_argument("--factors", nargs="+", type=int, default=[10, 64])
    args = parser.parse_args()
    ratings = synthetic(args.set)
    blocks = to_blocks(ratings)
    header("k", *METHODS)
    for k in args.factors:
        ratios = [median(epoch(m, k) / epoch("biased", k) for _ in range(3)) for m in METHODS]
        row(k, *(f"{ratio:.2f}" for ratio in ratios))
