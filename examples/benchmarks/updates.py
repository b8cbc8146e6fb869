"""How near `update` and `fold_in` come to a refit, and how long they take beside one.

Every gap is the changed model's figure less that of a fit from scratch on the same ratings.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import pandas as pd
from common import best_of, header, real_sets, row, seconds, timed
from shapes import shape

from bsvd_dask import BlockSVD, read_ratings

DAYS = 30
CHECKED_DAYS = range(6, DAYS + 1, 6)
PAIR = ["user", "item"]


def fit(ratings, **parameters):
    return BlockSVD(verbose=False, **parameters).fit(ratings)


def numbered(train, test):
    """Both parts with integer ids and no times, so that any id can be moved by adding to it."""
    both = pd.concat([train, test], ignore_index=True)[[*PAIR, "rating"]]
    both = both.assign(**{side: pd.factorize(both[side], sort=True)[0] for side in PAIR})
    return both[: len(train)], both[len(train) :]


def in_days(ratings):
    return [ratings.iloc[rows] for rows in np.array_split(np.arange(len(ratings)), DAYS)]


# Each scenario returns the first ratings, a list of daily ones, and the test ratings.


def growth(train, test, share=0.25):
    """The last `share` of the ratings arrives day by day. Half of it is from new users."""
    rng = np.random.default_rng(0)
    joins = rng.random(train.user.max() + 1)[train.user] * 2
    lots = np.where(joins < share, joins / share, rng.random(len(train)) * (2 - share) / share)
    late = train.assign(lot=lots)[lots < 1].sort_values("lot").drop(columns="lot")
    return train[lots >= 1], in_days(late), test


def doubling(train, test):
    return growth(train, test, 0.5)


def sent_again(train, test):
    """Each day, a tenth of the ratings comes again, changed by 0.01."""
    middle, days = train.rating.mean(), []
    for day in range(DAYS):
        some = train.sample(frac=0.1, random_state=day)
        step = np.where(some.rating < middle, 0.01, -0.01) * (1 + day % 2)
        days.append(some.assign(rating=(some.rating + step).astype("f4")))
    return train, days, test


def corrected(train, test):
    """A fifth of the ratings start as random ones, and are put right day by day."""
    wrong = train[: len(train) // 5]
    shuffled = np.random.default_rng(0).permutation(wrong.rating)
    return pd.concat([wrong.assign(rating=shuffled), train[len(wrong) :]]), in_days(wrong), test


def new_catalogue(train, test):
    """A tenth of the users turn out to have items of their own, and arrive day by day."""

    def moved(ratings):
        return ratings.assign(item=ratings.item + (ratings.user % 10 == 0) * 10**7)

    train = moved(train)
    return train[train.user % 10 > 0], in_days(train[train.user % 10 == 0]), moved(test)


def wider_scale(train, test):
    """A tenth of the users rate on twice the scale, and arrive day by day."""

    def widened(ratings):
        return ratings.assign(rating=ratings.rating * (1 + (ratings.user % 10 == 0)))

    train = widened(train)
    return train[train.user % 10 > 0], in_days(train[train.user % 10 == 0]), widened(test)


SCENARIOS = {
    "1% a day": growth,
    "doubling": doubling,
    "sent again": sent_again,
    "corrected": corrected,
    "new catalogue": new_catalogue,
    "wider scale": wider_scale,
}


def gaps(model, refit, test):
    """The gap in RMSE, and that in NDCG@10 as a share of the refit's."""
    if test.empty:
        return np.nan, np.nan
    liked = test.rating.mean()
    ours, theirs = (each.evaluate(test, n=10, liked=liked) for each in (model, refit))
    return ours["rmse"] - theirs["rmse"], ours["ndcg"] / theirs["ndcg"] - 1


def replay(first, days, test):
    """Return the number of refits, and the gaps of old and new users on each checked day."""
    model, so_far, n_refits, found = fit(first), first, 0, []
    for day, ratings in enumerate(days, 1):
        so_far = pd.concat([so_far, ratings]).drop_duplicates(PAIR, keep="last")
        model.update(ratings)
        n_refits += model.last_update_.refitted
        if day in CHECKED_DAYS:
            refit, known = fit(so_far), test[test.user.isin(so_far.user)]
            is_old = known.user.isin(first.user)
            found.append([*gaps(model, refit, known[is_old]), *gaps(model, refit, known[~is_old])])
    return n_refits, np.array(found)


def show_replay(name, scenario, n_refits, found):
    cells = []
    for column, form in enumerate(["{:+.4f}", "{:+.1%}"] * 2):
        mean, last = found[:, column].mean(), found[-1, column]
        cells.append("" if np.isnan(last) else f"{form} ({form})".format(mean, last))
    row(name, scenario, n_refits, *cells)


def in_time_order(path):
    """The second half of the ratings in the order of their times. A random fifth is the test."""
    ratings = read_ratings(path).to_pandas().sort_values("timestamp", kind="stable")
    is_test = np.random.default_rng(0).random(len(ratings)) < 0.2
    train, test = ratings[~is_test], ratings[is_test]
    return train[: len(train) // 2], in_days(train[len(train) // 2 :]), test


def updates(sets, folder, scenarios):
    print("\nThe mean gap over every sixth day, and in brackets the gap after the last.")
    header("Set", "Days", "Refits", "RMSE, old users", "NDCG", "RMSE, new users", "NDCG")
    for name, (train, test) in sets.items():
        for scenario in scenarios:
            if scenario in SCENARIOS:
                show_replay(name, scenario, *replay(*SCENARIOS[scenario](train, test)))
            elif name == "ml-latest-small":
                path = next(folder.glob(f"{name}.*"))
                show_replay(name, scenario, *replay(*in_time_order(path)))


def fold_in_gap(train, test, refit):
    """Each tenth of the users in turn is left out of the fit, and folded in."""
    errors = []
    for tenth in range(10):
        late, asked = train.user % 10 == tenth, test[test.user % 10 == tenth]
        errors.append(
            fit(train[~late], ranking=False).fold_in(train[late]).predict(asked[PAIR])
            - asked.rating
        )
    return np.sqrt(np.mean(np.square(np.concatenate(errors)))) + refit.score(test)


def fold_ins(sets):
    header("Set", "RMSE of a refit", "Folded in", "Folded in, 1 to 10", "Another seed")
    for name, (train, test) in sets.items():
        low, high = train.rating.min(), train.rating.max()
        to_ten = [
            part.assign(rating=1 + 9 * (part.rating - low) / (high - low)) for part in (train, test)
        ]
        refit = fit(train, ranking=False)
        found = (
            fold_in_gap(train, test, refit),
            fold_in_gap(*to_ten, fit(to_ten[0], ranking=False)),
            refit.score(test) - fit(train, ranking=False, random_state=1).score(test),
        )
        row(name, f"{-refit.score(test):.4f}", *(f"{gap:+.4f}" for gap in found))


def speed(names):
    header("Shape", "Refit", "1% update", "Share of a refit", "One rating", "Fold in one user")
    for name in names:
        ratings, _ = shape(name)
        new, old = ratings[: len(ratings) // 100], ratings[len(ratings) // 100 :]
        visitor = old[:20].drop_duplicates("item").assign(user=-1)
        fit(old[:200_000]).update(new[:100]).fold_in(visitor)  # loads the kernels
        refit, model = timed(fit, old)

        def call(method, source, model=model):
            return best_of(lambda: getattr(copy.copy(model), method)(source))

        update = call("update", new)
        small = call("update", new[:1]), call("fold_in", visitor)
        row(name, seconds(refit), seconds(update), f"{update / refit:.2f}", *map(seconds, small))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["updates", "fold-in", "speed"])
    parser.add_argument("data", type=Path, nargs="?", help="a folder with the real sets")
    parser.add_argument("--sets", nargs="+", help="only these real sets, or shapes for speed")
    names = [*SCENARIOS, "in time order"]
    parser.add_argument("--scenarios", nargs="+", default=names, choices=names)
    args = parser.parse_args()
    if args.table == "speed":
        speed(args.sets or ["S10M", "5M users"])
    else:
        chosen = {
            name: numbered(train, test)
            for name, train, test in real_sets(args.data)
            if not args.sets or name in args.sets
        }
        if args.table == "updates":
            updates(chosen, args.data, args.scenarios)
        else:
            fold_ins(chosen)
