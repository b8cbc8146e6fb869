"""Updates a second on one GPU and on the CPU, and whether both give the same bits."""

import argparse

import numpy as np
from common import header, row, synthetic, timed

from bsvd_dask import BlockSVD, datasets, read_ratings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=list(datasets.SHAPES))
    parser.add_argument("--factors", nargs="+", type=int, default=[64])
    args = parser.parse_args()
    header("Set", "k", "GPU, M updates/s", "CPU", "GPU fit, s", "CPU fit, s", "Same bits")
    for name in args.sets:
        ratings = read_ratings(synthetic(name))
        for k in args.factors:
            seconds, (gpu, cpu) = zip(
                *(
                    timed(BlockSVD(k, device=d, verbose=False).fit, ratings)
                    for d in ("cuda", "cpu")
                ),
                strict=True,
            )
            rates = (f"{len(ratings) / m.history_.seconds.median() / 1e6:.0f}" for m in (gpu, cpu))
            same = np.array_equal(gpu.user_factors_, cpu.user_factors_)
            row(name, k, *rates, *(f"{s:.1f}" for s in seconds), same)
