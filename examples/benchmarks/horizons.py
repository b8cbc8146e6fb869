"""Lists for the next event, for the coming weeks and with repeats, on logs that have an order."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, row

from bsvd_dask import BlockSVD, read_ratings

PAIR = ["user", "item"]
KINDS = {  # the options of `evaluate`
    "Ahead": {},
    "Ahead, repeats": {"exclude_seen": False},
    "Next": {"by": "next"},
    "Next, repeats": {"by": "next", "exclude_seen": False},
}


def log_of(folder, name):
    """The columns user, item, and timestamp or position."""
    rows = pd.read_csv(folder / f"{name}.csv.gz")
    if name == "online-retail":
        rows = rows.loc[rows.Quantity > 0, ["CustomerID", "StockCode", "InvoiceDate"]].dropna()
        rows = rows.set_axis([*PAIR, "timestamp"], axis=1).astype({"user": int})
    if "timestamp" in rows:
        rows["timestamp"] = pd.to_datetime(rows.timestamp)
    return rows.sort_values(rows.columns[2], kind="stable")


def events(rows):
    order = rows.columns[2]
    return read_ratings(rows, rating=False, **{order: order})


def before_last_basket(rows, repeats):
    """Split at each user's last basket or, without `repeats`, their last with a new item."""
    order = rows.columns[2]
    counted = rows if repeats else rows.drop_duplicates(PAIR)
    last = rows.user.map(counted.groupby("user")[order].max())
    has_one = last == rows.groupby("user")[order].transform("min")
    return rows[(rows[order] < last) | has_one], rows[(rows[order] == last) & ~has_one]


def by_date(rows, share):
    """Split into the first `share` of the events, and the next tenth."""
    start, end = rows.timestamp.quantile([share, min(share + 0.1, 1)])
    return rows[rows.timestamp < start], rows[rows.timestamp.between(start, end)]


def report(label, train, test, kind):
    scores = BlockSVD().fit(events(train)).evaluate(events(test), **KINDS[kind])
    names = "ndcg", "baseline_ndcg", "recent_baseline_ndcg", "repeat_baseline_ndcg"
    row(label, kind, *(f"{scores[name]:#.3g}" if scores.get(name) else "" for name in names))


def quality(folder):
    header("Set", "List", "bsvd-dask", "Most popular", "Recently popular", "Own favourites")
    for name in ("beauty", "grocery", "tafeng", "yoochoose"):
        report(name, *before_last_basket(log_of(folder, name), False), "Next")
    report("tafeng", *before_last_basket(log_of(folder, "tafeng"), True), "Next, repeats")
    for name, kinds in ("grocery", ["Ahead"]), ("online-retail", ["Ahead", "Ahead, repeats"]):
        rows = log_of(folder, name)
        for kind in kinds:
            for share in (0.7, 0.8, 0.9):
                report(f"{name}, {share:.0%}", *by_date(rows, share), kind)


def beauty(folder):
    """As in the papers on sequential recommendation, each user's last two items are not learnt."""
    train, test = before_last_basket(log_of(folder, "beauty"), False)
    learnt, _ = before_last_basket(train, False)
    lists = BlockSVD().fit(events(learnt)).recommend(by="next", history=events(train))
    gains = 1 / np.log2(1 + lists.merge(test[PAIR])["rank"])
    header("beauty, by the papers' protocol", "NDCG@10")
    row("bsvd-dask", f"{gains.sum() / len(test):.4f}")


def updates(folder):
    header("Set", "Refits", *KINDS)
    for name, share in ("online-retail", 0.7), ("online-retail", 0.9), ("grocery", 0.9):
        train, test = by_date(log_of(folder, name), share)
        firsts = test[test.timestamp == test.groupby("user").timestamp.transform("min")]
        days = train.timestamp.dt.floor("D")
        model, n_refits = BlockSVD().fit(events(train[days < days.unique()[-30]])), 0
        for day in days.unique()[-30:]:
            n_refits += model.update(train[days == day]).last_update_.refitted
        refit, changes = BlockSVD().fit(events(train)), []
        for options in KINDS.values():
            tested = events(firsts if "by" in options else test)
            ours, theirs = (each.evaluate(tested, **options)["ndcg"] for each in (model, refit))
            changes.append(f"{ours / theirs - 1:+.1%}")
        row(f"{name}, {share:.0%}", n_refits, *changes)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (quality, beauty, updates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path, help="the folder of real sets")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    tables[args.table](args.data)
