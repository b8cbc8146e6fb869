"""Ma (2008): test RMSE with three ratings of each user held out, and how learning goes."""

import matplotlib.pyplot as plt
import numpy as np
from folder import PREFIXES, arguments, find_sets

from bsvd_dask import BlockSVD

METHODS = "avgb", "svdnr", "svd", "csvd", "svduser", "svdbatch"
PUBLISHED = {
    "MovieLens 1M": {"avgb": 0.9313, "svdnr": 0.8796, "svd": 0.8713, "csvd": 0.8706},
    "Netflix": {"avgb": 0.9879, "svdnr": 0.9280, "svd": 0.9229, "csvd": 0.9178},  # on its probe set
}


def fit(name, train, method, **settings):
    """With the paper's rate for this set. Summed gradients need one that suits the busiest row."""
    if name != "MovieLens 1M" and "learning_rate" not in settings and method != "avgb":
        summed = {"svduser": 2 / busiest(train, "user"), "svdbatch": 0.7 / busiest(train, "item")}
        settings["learning_rate"] = min(summed.get(method, 1), 0.001)
    return BlockSVD(method=method, verbose=False, **settings).fit(train)


def busiest(ratings, side):
    return ratings.describe()[f"ratings_per_{side}"]["max"]


def table(name, splits):
    for method in METHODS:
        models = [fit(name, train, method, random_state=n) for n, (train, _) in enumerate(splits)]
        errors = [-model.score(test) for model, (_, test) in zip(models, splits, strict=True)]
        published = PUBLISHED.get(name, {}).get(method)
        print(
            f"| {name} | {method} | {np.mean(errors):.4f} ± {np.std(errors):.4f} "
            f"| {np.mean([model.best_epoch_ for model in models]):.0f} "
            f"| {f'{published:.4f}' if published else ''} |"
        )


def draw(axes, title, name, train, runs):
    """The validation error over time, for each label's method and settings."""
    for label, (method, settings) in runs.items():
        try:
            history = fit(name, train, method, **settings).history_
        except FloatingPointError:
            axes.plot([], label=f"{label} (diverges)")
        else:
            seconds = history.epoch * history.seconds.median()  # leaves out compiling
            axes.plot(seconds, history.validation_rmse, label=label)
    axes.set(title=title, xlabel="seconds", ylabel="validation RMSE")
    axes.legend()


def plots(name, train, path):
    figure, (batch, user, size) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
    kinds = {
        "incremental": ("svdnr", {}),
        "batch": ("svdbatch", {"momentum": 0}),
        "batch with momentum": ("svdbatch", {}),
    }
    draw(batch, "Batch and incremental learning", name, train, kinds)
    rates = {
        f"svduser, {r}": ("svduser", {"learning_rate": r}) for r in (0.002, 0.0015, 0.001, 0.0005)
    }
    draw(user, "Learning user by user", name, train, {"svd": ("svd", {})} | rates)
    sizes = {f"f = {f}": ("svd", {"n_factors": f}) for f in (10, 20, 30, 50, 100)}
    draw(size, "The dimension", name, train, sizes)
    figure.savefig(path)


if __name__ == "__main__":
    args = arguments(__doc__)
    print("| Set | Method | Test RMSE | Best epoch | Published |")
    print("| --- " * 5 + "|")
    for name, ratings in find_sets(
        args.data, ["MovieLens 1M", "MovieLens 10M", "MovieLens 20M", "Netflix"]
    ):
        splits = [ratings.split(per_user=3, random_state=seed) for seed in range(args.repeats)]
        table(name, splits)
        plots(name, splits[0][0], args.out / f"ma-{PREFIXES[name]}.png")
