"""Bhavana, Kumar and Padmanabhan (2019): time per epoch and test RMSE, on random 80/20 splits."""

import matplotlib.pyplot as plt
import numpy as np
from folder import PREFIXES, arguments, find_sets

from bsvd_dask import BlockSVD, to_blocks
from bsvd_dask.kernels.devices import has_gpu

PAPERS_TOL = 1e-4  # stop as the paper does, once an epoch lowers the training RMSE by less
ALGORITHMS = {
    "PMF": {"method": "pmf", "n_blocks": 1, "n_jobs": 1, "device": "cpu"},
    "SVD": {"method": "bsvd", "n_blocks": 1, "n_jobs": 1, "device": "cpu"},
    "BCSVD": {"method": "bsvd", "n_blocks": 8, "device": "cpu"},
    **({"BGSVD": {"method": "bsvd", "device": "cuda"}} if has_gpu() else {}),
}
PUBLISHED = {("MovieLens 100K", "PMF"): "0.955, 4.80 s"}  # our copy of the table lacks the rest
GRIDS = 1, 2, 4, 8, 16


def table(name, ratings, repeats, curves):
    splits = [ratings.split(0.2, random_state=seed) for seed in range(repeats)]
    for algorithm, settings in ALGORITHMS.items():
        errors, validated, histories = [], [], []
        for seed, (train, test) in enumerate(splits):
            model = BlockSVD(**settings, tol=PAPERS_TOL, random_state=seed, verbose=False).fit(
                train
            )
            errors.append(-model.score(test))
            histories.append(model.history_)
            part, validation = train.split(0.05)
            model.set_params(tol=None).fit(part, validation=validation)
            validated.append(-model.score(test))
        seconds = np.mean([history.seconds.median() for history in histories])
        epochs = np.mean([len(history) for history in histories])
        print(
            f"| {name} | {algorithm} | {np.mean(errors):.4f} ± {np.std(errors):.4f} | {epochs:.0f} "
            f"| {seconds:.4f} | {np.mean(validated):.4f} "
            f"| {PUBLISHED.get((name, algorithm), '')} |"
        )
        style = "-" if algorithm in ("PMF", "SVD") else ":"
        curves.plot(
            histories[0].epoch, histories[0].train_rmse, style, label=algorithm, linewidth=2
        )
    curves.set(title=name, xlabel="epoch", ylabel="training RMSE")
    curves.legend()


def growth(ratings, times, sizes):
    seconds, largest = [], []
    for n in GRIDS:
        blocks = to_blocks(ratings, n)
        model = BlockSVD(method="bsvd", n_epochs=5, tol=0, device="cpu", verbose=False).fit(blocks)
        seconds.append(model.history_.seconds.median())
        largest.append(
            max(block.compute().nbytes for block in blocks.array.to_delayed().ravel()) / 1e6
        )
    times.plot(GRIDS, seconds, "o-")
    sizes.plot(GRIDS, largest, "o-")
    times.set(ylabel="seconds per epoch", ylim=0)
    sizes.set(ylabel="MB in the largest block", yscale="log")
    for axes in (times, sizes):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("stripes per side")


if __name__ == "__main__":
    args = arguments(__doc__)
    print(
        "| Set | Algorithm | Test RMSE | Epochs | Seconds per epoch | With validation | Published |"
    )
    print("| --- " * 7 + "|")
    for name, ratings in find_sets(args.data, PREFIXES):
        figure, (curves, times, sizes) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
        table(name, ratings, args.repeats, curves)
        growth(ratings, times, sizes)
        figure.savefig(args.out / f"bhavana-{PREFIXES[name]}.png")
