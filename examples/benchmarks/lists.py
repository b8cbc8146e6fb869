"""The quality and the speed of top-N lists, beside popularity and the models of `implicit`."""

import argparse
import copy
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, in_child, real_sets, resident, row, seconds, synthetic, timed
from implicit.als import AlternatingLeastSquares
from list_peers import GRIDS, ndcg, to_matrix, tuned_ndcg
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.errors import InputWarning

PAIR = ["user", "item"]
RETAIL = {
    "user": "CustomerID",
    "item": "StockCode",
    "rating": "Quantity",
    "timestamp": "InvoiceDate",
}


def figures(*values):
    return [f"{value:#.3g}" for value in values]


def retail(folder):
    """Online Retail's rows that have a customer, returns included."""
    rows = pd.read_csv(folder / "online-retail.csv.gz", parse_dates=["InvoiceDate"])
    rows = rows[list(RETAIL.values())].set_axis(list(RETAIL), axis=1)
    return rows.dropna().astype({"user": int})


def pairs_in(path):
    return read_ratings(path, user=0, item=1, rating=False).to_pandas()[PAIR]


def event_sets(folder):
    """The name, the training pairs and the test pairs of each set of events."""
    for name in ("lastfm", "steam", "online-retail", "citeulike-a"):
        if name == "online-retail":
            pairs = retail(folder).query("rating > 0")[PAIR]
        else:
            pairs = pairs_in(next(folder.glob(f"{name}.*")))
        pairs = pairs.drop_duplicates(keep="last")
        order = np.random.default_rng(0).permutation(len(pairs))
        yield name, pairs.iloc[order[len(order) // 5 :]], pairs.iloc[order[: len(order) // 5]]
    yield "gowalla", *(pairs_in(folder / f"gowalla-{part}.csv.gz") for part in ("train", "test"))


def events(folder, grids):
    header("Set", "bsvd-dask", "Most popular", *grids)
    for name, train, test in event_sets(folder):
        scores = BlockSVD().fit(train).evaluate(test, n=20)
        peers = [tuned_ndcg(grid, train, train, test, 20) for grid in grids.values()]
        row(name, *figures(scores["ndcg"], scores["baseline_ndcg"], *peers))


def ratings(folder, grids):
    header("Set", "Blend", "Items listed", "Most liked", *grids)
    for name, train, test in real_sets(folder):
        model, mean = BlockSVD(verbose=False).fit(train), train.rating.mean()
        scores, listed = model.evaluate(test, n=10), model.recommend().item.nunique()
        liked, relevant = train[train.rating >= mean], test[test.rating >= mean]
        peers = [tuned_ndcg(grid, liked, train, relevant, 10) for grid in grids.values()]
        ours, popular = figures(scores["ndcg"], scores["baseline_ndcg"])
        row(name, ours, f"{listed:,}", popular, *figures(*peers))


def thinned(folder, _):
    header("Set", "2 ratings per user", "5", "20")
    for name, train, test in real_sets(folder):
        by_user, ratios = train.sample(frac=1, random_state=0).groupby("user"), []
        for n_kept in (2, 5, 20):
            scores = BlockSVD(verbose=False).fit(by_user.head(n_kept)).evaluate(test, n=10)
            ratios.append(f"{scores['ndcg'] / scores['baseline_ndcg']:.2f}")
        row(name, *ratios)


def dates(folder, grids):
    header("Cut", "bsvd-dask", "With `half_life=None`", "Recent best-sellers", *grids)
    rows, month = retail(folder), pd.Timedelta(days=28)
    for cut in pd.to_datetime(["2011-06-01", "2011-09-01", "2011-11-01"]):
        train, bought = rows[rows.timestamp < cut], rows[rows.rating > 0]
        seen = bought[bought.timestamp < cut].drop_duplicates(PAIR, keep="last")
        later = bought[bought.timestamp.between(cut, cut + month, "left")].drop_duplicates(PAIR)
        new = later.merge(seen[PAIR], "left", indicator=True).query("_merge == 'left_only'")
        new = new[new.user.isin(seen.user)]
        models = [BlockSVD(method="implicit", half_life=h).fit(train) for h in ("auto", None)]

        best = seen[seen.timestamp >= cut - month].item.value_counts()[:1000].reset_index()
        popular = pd.DataFrame({"user": new.user.unique()}).merge(best[["item"]], "cross")
        popular = popular.merge(seen[PAIR], "left", indicator=True).query("_merge == 'left_only'")
        popular = popular.assign(rank=popular.groupby("user").cumcount() + 1).query("rank <= 10")
        ours = [ndcg(lists, new, 10) for lists in (*(m.recommend() for m in models), popular)]
        peers = [tuned_ndcg(grid, seen, seen, new, 10) for grid in grids.values()]
        row(cut.date(), *figures(*ours, *peers))


def updates(folder, _):
    header("Set", "After 30 updates of 1%", "A new fit", "Slowest day", "Median day", "Refits")
    for name, train, test in event_sets(folder):
        # The last pairs to arrive include all those of a twentieth of the items.
        is_late = train.item.isin(train.item.drop_duplicates().sample(frac=0.05, random_state=0))
        lots = np.random.default_rng(0).random(len(train))
        train = train.iloc[np.argsort(np.where(is_late, 0.7 + 0.3 * lots, lots))]
        first, *days = np.split(np.arange(len(train)), np.arange(70, 100) * len(train) // 100)
        model, took, n_refits = BlockSVD().fit(train.iloc[first]), [], 0
        for day in days:
            took.append(timed(model.update, train.iloc[day])[0])
            n_refits += model.last_update_.refitted
        whole, refit = timed(BlockSVD().fit, train)
        scores = [each.evaluate(test, n=20)["ndcg"] for each in (model, refit)]
        shares = [f"{share:.2f} of a fit" for share in (max(took) / whole, np.median(took) / whole)]
        row(name, *figures(*scores), *shares, n_refits)


def fastest(function, *args):
    return min(timed(function, *args)[0] for _ in range(3))


def default_als(pairs):
    """The seconds that `implicit` takes to fit, and to recommend to everyone."""
    matrix = to_matrix(pairs, pd.Index(pairs.user.unique()), pd.Index(pairs.item.unique()))
    with threadpool_limits(1, "blas"):  # as it asks to be run
        peer = AlternatingLeastSquares(random_state=0)
        fit = timed(peer.fit, matrix, show_progress=False)[0]
        return fit, timed(peer.recommend, np.arange(matrix.shape[0]), matrix, 10)[0]


def speed(folder, _):
    header("Set", "Fit", "Default ALS", "All lists", "`implicit`'s", "One list", "Update of 1%")
    sets = {"gowalla": pairs_in(folder / "gowalla-train.csv.gz"), "S10M": synthetic("S10M")[PAIR]}
    for name, pairs in sets.items():
        pairs, model = pairs.sample(frac=1, random_state=0), BlockSVD()
        fit, everyone = fastest(model.fit, pairs), fastest(model.recommend)
        one = np.median([timed(model.recommend, user)[0] for user in model.user_ids_[:300]])
        day = len(pairs) // 100
        model.fit(pairs[day:])
        update = fastest(lambda: copy.copy(model).update(pairs[:day]))  # noqa: B023
        peer_fit, peer_everyone = default_als(pairs)
        ratios = f"{peer_fit / fit:.1f}", f"{peer_everyone / everyone:.1f}"
        theirs = [
            f"{seconds(s)} ({r} times)"
            for s, r in zip((peer_fit, peer_everyone), ratios, strict=True)
        ]
        row(
            name,
            seconds(fit),
            theirs[0],
            seconds(everyone),
            theirs[1],
            *map(seconds, (one, update)),
        )


def cost(folder, _):
    header("Set", "Fit of ratings", "With `ranking=False`", "Ratio")
    sets = {name: train for name, train, _ in real_sets(folder)} | {"S10M": synthetic("S10M")}
    for name, train in sets.items():
        took = [fastest(BlockSVD(ranking=on, verbose=False).fit, train) for on in (True, False)]
        row(name, *map(seconds, took), f"{took[0] / took[1]:.1f}")


def _fit_in_own_process(name):
    pairs = synthetic(name)[PAIR]
    BlockSVD().fit(pairs[:50_000])  # loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of memory
    before, began = resident("VmRSS"), time.perf_counter()
    BlockSVD().fit(pairs)
    return len(pairs), time.perf_counter() - began, resident("VmHWM") - before


def scaling(*_):
    header("Set", "Fit", "Per event", "Peak memory per event")
    for name in ("S10M", "S100M"):
        n, took, peak = in_child(_fit_in_own_process, name, start="spawn")
        row(name, seconds(took), f"{took / n * 1e9:.0f} ns", f"{peak / n:.0f} bytes")


if __name__ == "__main__":
    tables = {
        f.__name__: f for f in (events, ratings, thinned, dates, updates, speed, cost, scaling)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path, help="the folder of real sets")
    parser.add_argument("--no-peers", action="store_true", help="leave out the tuned peers")
    args = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    tables[args.table](args.data, {} if args.no_peers else GRIDS)
