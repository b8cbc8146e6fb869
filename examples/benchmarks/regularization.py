"""Test RMSE on weak ratings, beside the mean and biases with two tuned penalties."""

import itertools
import warnings

import numpy as np
import pandas as pd
from common import data_folder, header, real_sets, row

from bsvd_dask import BlockSVD

PENALTIES = 0.5, 1, 2, 3, 5, 8, 15, 30, 100, 1000
RATINGS_PER_USER = 2, 5, 20
NOISE_SHAPES = (200, 200, 30_000), (2000, 1000, 100_000), (20_000, 5000, 100_000)


def biases_scorer(train, test):
    """Return a function of a pair of penalties: the test RMSE of mean + b_u + b_i."""
    user_ids, item_ids = pd.Index(train.user.unique()), pd.Index(train.item.unique())
    users, test_users = user_ids.get_indexer(train.user), user_ids.get_indexer(test.user)
    items, test_items = item_ids.get_indexer(train.item), item_ids.get_indexer(test.item)
    ratings, truth = train.rating.to_numpy(float), test.rating.to_numpy(float)
    centred = ratings - ratings.mean()
    user_counts, item_counts = np.bincount(users), np.bincount(items)

    def rmse(penalties):
        user_bias = np.zeros(len(user_ids))
        for _ in range(10):
            item_bias = np.bincount(items, centred - user_bias[users]) / (
                item_counts + penalties[1]
            )
            user_bias = np.bincount(users, centred - item_bias[items]) / (
                user_counts + penalties[0]
            )
        # An unknown id has the position -1, and so takes the appended 0.
        biases = np.append(user_bias, 0)[test_users] + np.append(item_bias, 0)[test_items]
        predictions = (ratings.mean() + biases).clip(ratings.min(), ratings.max())
        return np.sqrt(np.mean((predictions - truth) ** 2))

    return rmse


def tuned_biases_rmse(train, test):
    """Choose the penalties on a fifth of the shuffled `train`, and refit on all of it."""
    cut = len(train) // 5
    on_validation = biases_scorer(train[cut:], train[:cut])
    best = 5, 5
    for axis in 0, 1, 0:  # coordinate search
        choices = [PENALTIES if side == axis else [best[side]] for side in range(2)]
        best = min(itertools.product(*choices), key=on_validation)
    return biases_scorer(train, test)(best)


def weak_sets(folder):
    """Yield the name, the shuffled training part and the test part of each set."""
    yield from real_sets(folder, ["tripadvisor"])
    rng = np.random.default_rng(0)
    for n_users, n_items, n in NOISE_SHAPES:
        users, items = np.divmod(rng.choice(n_users * n_items, n, replace=False), n_items)
        noise = pd.DataFrame({"user": users, "item": items, "rating": rng.integers(1, 6, n)})
        yield f"noise, {n_users:,} x {n_items:,}", noise[n // 5 :], noise[: n // 5]
    for name, train, test in real_sets(folder):
        for count in RATINGS_PER_USER:
            kept = train.groupby("user").head(count)
            yield f"{name}, {count} per user", kept.sample(frac=1, random_state=0), test


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = data_folder(__doc__)
    header("Set", "The mean", "Tuned biases", "`biased`", "`compound`")
    for name, train, test in weak_sets(folder):
        trivial = np.sqrt(np.mean((test.rating - train.rating.mean()) ** 2))
        tuned = tuned_biases_rmse(train, test)
        ours = [
            -BlockSVD(method=method, ranking=False, verbose=False).fit(train).score(test)
            for method in ("biased", "compound")
        ]
        cells = (f"{rmse:.4f} ({rmse / min(trivial, tuned) - 1:+.2%})" for rmse in ours)
        row(name, f"{trivial:.4f}", f"{tuned:.4f}", *cells)
