"""The figures on serving: steering, speed, exports and memory-mapped models.

python examples/benchmarks/serving.py DATA [popularity] [diversity] [speed] [rules] [export] [mmap]
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from common import best_of, header, median_seconds, real_sets, row, seconds, synthetic
from list_peers import ndcg
from sklearn.preprocessing import normalize

from bsvd_dask import Recommender, datasets
from bsvd_dask.factors.part import Factors
from bsvd_dask.io.ids import Ids
from bsvd_dask.item_item.part import ListModel

sys.path.append(str(Path(__file__).parents[1]))  # for vector_index.py


def mean_cosine(vectors, rows):
    """The mean cosine of two items of one list. `rows` has a row of ten items for each list."""
    sums = normalize(vectors)[rows].sum(axis=1)
    return ((sums**2).sum(axis=1).mean() - 10) / 90


def steered_model(data):
    ((_, train, test),) = real_sets(data, ["ml-latest-small"])
    return Recommender().fit(train), train, test[test.rating >= train.rating.mean()]


def popularity(data):
    model, _, liked = steered_model(data)
    values = 1, 0.5, 0, -0.2, -0.4, -0.6, -0.8, -1
    lists = [model.recommend(popularity=value) for value in values]
    header("`popularity`", *values)
    row("Films in the 610 lists of ml-latest-small", *(f"{x.item.nunique():,}" for x in lists))
    row("NDCG@10", *(f"{ndcg(each, liked, 10):.3f}" for each in lists))


def diversity(data):
    model, train, liked = steered_model(data)
    values = 0, 0.1, 0.25, 0.5, 1
    lists = [model.recommend(diversity=value) for value in values]
    rows = [np.searchsorted(model.item_ids_, each.item).reshape(-1, 10) for each in lists]
    raters = pd.crosstab(train.item, train.user).to_numpy(np.float32)
    header("`diversity`", *values)
    for name, vectors in {
        "Mean cosine of two films in one list, by who rated them": raters,
        "The same, by their factors": model.item_factors_,
    }.items():
        row(name, *(f"{mean_cosine(vectors, each):.3f}" for each in rows))
    row("NDCG@10", *(f"{ndcg(each, liked, 10):.3f}" for each in lists))


def speed(data):
    ((_, train, _),) = real_sets(data, ["ml-latest-small"])
    model, rng = Recommender().fit(train), np.random.default_rng(0)
    users, items = model.user_ids_[::3], model.item_ids_
    header("For one user of ml-latest-small", "Median")
    for name, call in {
        "`recommend`": model.recommend,
        "With `diversity`": lambda user: model.recommend(user, diversity=0.5),
        "With `reasons`": lambda user: model.recommend(user, reasons=True),
        "`explain`": lambda user: model.explain(user, items[0]),
    }.items():
        row(name, seconds(median_seconds(call, users)))
    for size in 100, 1000, len(items):
        frames = [pd.DataFrame({"user": u, "item": rng.permutation(items)[:size]}) for u in users]
        row(f"`rerank` of {size:,} films", seconds(median_seconds(model.rerank, frames)))

    every = pd.MultiIndex.from_product([model.user_ids_, items], names=["user", "item"])
    every = every.to_frame(index=False)
    shop = Recommender().fit(datasets.make_events(50_000, 10_000, 1_000_000))
    some = pd.DataFrame({"user": shop.user_ids_.repeat(100)})
    some["item"] = rng.choice(shop.item_ids_, len(some))
    header("`rerank` in bulk, from a DataFrame to a DataFrame", "Million pairs a second")
    for name, ranker, pairs in (
        ("All pairs of ml-latest-small", model, every),
        ("A generated shop, with 100 candidates for each of 50,000 users", shop, some),
    ):
        row(name, f"{len(pairs) / best_of(ranker.rerank, pairs) / 1e6:.1f}")


def rules(_):
    ratings, rng = synthetic("S10M"), np.random.default_rng(0)
    products = pd.DataFrame({"item": ratings.item.unique()})
    sizes = 50, 10, 5
    for size in sizes:
        products[f"of {size}"] = [f"brand{n}" for n in rng.integers(0, size, len(products))]
    model = Recommender().fit(ratings, item_features=products)
    model.recommend(model.user_ids_[:100], max_per={"of 5": 1})  # builds the index
    header("S10M (synthetic)", "Time", "Times the plain lists")
    plain = best_of(model.recommend)
    with tempfile.TemporaryDirectory() as name:
        products.sample(frac=0.7, random_state=0).to_csv(stock := Path(name) / "stock.csv")
        calls = {"Lists for all users": model.recommend}
        for size in sizes:
            title = f"With 70% in stock, and at most 2 of each of {size} brands"
            calls[title] = partial(model.recommend, items=stock, max_per={f"of {size}": 2})
        calls["Lists for a twentieth of the users"] = partial(
            model.recommend, model.user_ids_[::20]
        )
        calls["One item's audience"] = partial(model.recommend_users, model.item_ids_[0])
        for title, call in calls.items():
            row(title, seconds(taken := best_of(call)), f"{taken / plain:.3f}")


def exported(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.export(folder / "lists.npz", lists=True)
    return dict(np.load(folder / "lists.npz"))


def dense_lists(export, n):
    """The rows (n_users, n) of the unseen items with the best dense scores, by NumPy alone."""
    scores = export["user_vectors"] @ export["item_vectors"].T
    users = np.repeat(np.arange(len(scores)), np.diff(export["seen_indptr"]))
    scores[users, export["seen_indices"]] = -np.inf
    return np.argsort(-scores, kind="stable")[:, :n]


def export(data):
    import vector_index

    sets, sizes = {"ml-latest-small": "auto", "lastfm": "implicit"}, (10, 50, 200, 1000)
    header("Candidates", *(f"{size:,}" for size in sizes))
    with tempfile.TemporaryDirectory() as name:
        for title, train, _ in real_sets(data, sets):
            dense = Recommender(method=sets[title], n_neighbors=0).fit(train)
            arrays = exported(dense, Path(name))
            expected = dense.recommend().item.to_numpy().reshape(-1, 10)
            same = (arrays["item_ids"][dense_lists(arrays, 10)] == expected).all(axis=1)
            print(f"{title}: NumPy reproduces {same.sum()} of {len(same)} lists", file=sys.stderr)

            model = Recommender(method=sets[title]).fit(train)
            arrays, lists = exported(model, Path(name)), model.recommend()
            index, exact = vector_index.build_index(arrays), dense_lists(arrays, 1000)
            recalls = {"exact": [], "HNSW": []}
            for size in sizes:
                items = arrays["item_ids"][exact[:, :size]].ravel()
                candidates = {
                    "exact": pd.DataFrame({"user": model.user_ids_.repeat(size), "item": items}),
                    "HNSW": vector_index.fetch_candidates(index, arrays, size),
                }
                for search, pairs in candidates.items():
                    found = model.rerank(pairs, 10).merge(lists, on=["user", "item"])
                    recalls[search].append(f"{len(found) / len(lists):.3f}")
            for search, cells in recalls.items():
                row(f"{title}, {search}", *cells)


def save_large_model(path, user_copies, item_copies):
    """Save a model of 1 GB, made of copies of a small one's users and items."""
    small = Recommender().fit(datasets.make_ratings(2000, 1000, 100_000))
    model, factors, lists = small._model, small._model[Factors], small._model[ListModel]
    for axis, copies in enumerate((user_copies, item_copies)):
        rows = np.tile(np.arange(model.shape[axis]), copies)
        ids = Ids(pa.array(np.arange(len(rows))), True)
        model = model.with_side(axis, model.sides[axis].take(rows, ids))
        factors = factors.renumbered(axis, rows)
    names = "vectors", "counts", "likes", "trends", "repeat_rates"
    arrays = {name: getattr(lists, name)[rows] for name in names}
    matrices = {name: getattr(lists, name).take(rows) for name in ("neighbors", "transitions")}
    lists = replace(lists, **arrays, **matrices)
    small._set_model(replace(model, parts=(factors, lists))).save(path)


def serve(path, warm_up, mapped, barrier, results):
    """Load a model, answer requests, and report the growth of this process's share of memory."""
    Recommender.load(warm_up, mmap=mapped).recommend(0, reasons=True)
    barrier.wait()
    before = psutil.Process().memory_full_info().pss
    barrier.wait()
    model = Recommender.load(path, mmap=mapped)
    latency = seconds(median_seconds(lambda user: model.recommend(user, reasons=True), range(50)))
    barrier.wait()
    results.put((psutil.Process().memory_full_info().pss - before, latency))
    barrier.wait()


def checksum(path):
    with path.open("rb", buffering=0) as file:
        total = 0
        while chunk := file.read(2**20):
            total = zlib.crc32(chunk, total)


def mmap(_):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        path, small = Path(name) / "large.bsvd", Path(name) / "small.bsvd"
        save_large_model(small, 1, 1)
        columns = []
        for copies in (650, 50), (20, 540):
            save_large_model(path, *copies)
            loading = best_of(lambda: Recommender.load(path, mmap=True))
            cells = [seconds(loading), seconds(best_of(checksum, path))]
            for mapped, n_processes in (True, 4), (False, 1):
                results = context.Queue()
                args = path, small, mapped, context.Barrier(n_processes), results
                servers = [context.Process(target=serve, args=args) for _ in range(n_processes)]
                for server in servers:
                    server.start()
                sizes, latencies = zip(*(results.get() for _ in servers), strict=True)
                for server in servers:
                    server.join()
                cells += [f"{sum(sizes) / path.stat().st_size:.2f} times the file", latencies[0]]
            columns.append(cells)
    header("A model of 1 GB", "Mostly users (1.3 million)", "Mostly items (540,000)")
    names = (
        "`load(mmap=True)`, from the page cache",
        "Reading the file for its CRC-32 alone",
        "Memory of four processes that map it and serve lists",
        "One list with reasons, in each of those at once",
        "Memory of one process that loads it without `mmap`",
        "One list with reasons there",
    )
    for cells in zip(names, *columns, strict=True):
        row(*cells)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (popularity, diversity, speed, rules, export, mmap)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ml-latest-small and lastfm")
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.data)
