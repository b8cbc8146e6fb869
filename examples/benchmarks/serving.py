"""The figures of docs/serving.md: steering, speed, exports and memory-mapped models.

python examples/benchmarks/serving.py DATA [steering] [speed] [export] [mmap]
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from common import best_of, real_sets, timed
from sklearn.preprocessing import normalize

from bsvd_dask import Recommender, datasets
from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import Ids

sys.path.append(str(Path(__file__).parents[1]))  # for vector_index.py


def ndcg(lists, liked):
    """NDCG@10, over the users who like something."""
    hits = lists.merge(liked, on=["user", "item"])
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum()
    n_liked = liked.groupby("user").size().clip(upper=10)
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[n_liked - 1]
    return (gains.reindex(n_liked.index, fill_value=0) / ideal).mean()


def mean_cosine(vectors, rows):
    """The mean cosine of two items of one list. `rows` has a row of ten items for each list."""
    sums = normalize(vectors)[rows].sum(axis=1)
    return ((sums**2).sum(axis=1).mean() - 10) / 90


def steering(data):
    ((_, train, test),) = real_sets(data, ["ml-latest-small"])
    model, liked = Recommender().fit(train), test[test.rating >= train.rating.mean()]
    for popularity in np.arange(10, -11, -1) / 10:
        lists = model.recommend(popularity=popularity)
        print(f"popularity {popularity}: {lists.item.nunique()} films, {ndcg(lists, liked):.3f}")
    raters = pd.crosstab(train.item, train.user).to_numpy(np.float32)
    for diversity in 0, 0.1, 0.25, 0.5, 0.75, 1:
        lists = model.recommend(diversity=diversity)
        rows = np.searchsorted(model.item_ids_, lists.item).reshape(-1, 10)
        by_raters, by_factors = mean_cosine(raters, rows), mean_cosine(model.item_factors_, rows)
        print(
            f"diversity {diversity}: cosine of raters {by_raters:.3f}, of factors "
            f"{by_factors:.3f}, NDCG {ndcg(lists, liked):.3f}"
        )


def median_ms(call, users):
    call(users[0])
    return f"{1000 * np.median([timed(call, user)[0] for user in users]):.2f} ms"


def speed(data):
    ((_, train, _),) = real_sets(data, ["ml-latest-small"])
    model, rng = Recommender().fit(train), np.random.default_rng(0)
    users, items = model.user_ids_[::3], model.item_ids_
    print("recommend", median_ms(model.recommend, users))
    print("  with diversity", median_ms(lambda u: model.recommend(u, diversity=0.5), users))
    print("  with reasons", median_ms(lambda u: model.recommend(u, reasons=True), users))
    print("explain", median_ms(lambda user: model.explain(user, items[0]), users))
    for size in 100, 1000, len(items):
        frames = [pd.DataFrame({"user": u, "item": rng.permutation(items)[:size]}) for u in users]
        print(f"rerank of {size} candidates", median_ms(model.rerank, frames))

    every = pd.MultiIndex.from_product([model.user_ids_, items], names=["user", "item"])
    every, lists = every.to_frame(index=False), model.recommend(n=len(items))
    ranked = model.rerank(every, exclude_seen=True)
    print(
        f"of {len(lists):,} unseen pairs, rerank puts {(ranked.item != lists.item).sum()} elsewhere"
        f"; scores differ by at most {(ranked.score - lists.score).abs().max():.1e}"
    )
    best = lists[lists["rank"] == 1]
    sums = [model.explain(row.user, row.item, None).contribution.sum() for row in best.itertuples()]
    print(f"explanations differ from scores by at most {(best.score - sums).abs().max():.1e}")
    del ranked, lists

    shop = Recommender().fit(datasets.make_events(50_000, 10_000, 1_000_000))
    some = pd.DataFrame({"user": shop.user_ids_.repeat(100)})
    some["item"] = rng.choice(shop.item_ids_, len(some))
    for name, ranker, pairs in ("all pairs", model, every), ("a shop, 100 each", shop, some):
        for n in None, 10:
            seconds = min(timed(ranker.rerank, pairs, n)[0] for _ in range(3))
            print(f"rerank of {name}, n={n}: {len(pairs) / seconds / 1e6:.1f}M pairs a second")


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

    sets = {"ml-latest-small": "auto", "lastfm": "implicit"}
    with tempfile.TemporaryDirectory() as name:
        for title, train, _ in real_sets(data, sets):
            dense = Recommender(method=sets[title], n_neighbors=0).fit(train)
            arrays = exported(dense, Path(name))
            expected = dense.recommend().item.to_numpy().reshape(-1, 10)
            same = (arrays["item_ids"][dense_lists(arrays, 10)] == expected).all(axis=1)
            print(f"{title}: NumPy reproduces {same.sum()} of {len(same)} lists")

            model = Recommender(method=sets[title]).fit(train)
            arrays, lists = exported(model, Path(name)), model.recommend()
            index, exact = vector_index.build_index(arrays), dense_lists(arrays, 1000)
            for size in 10, 50, 200, 1000:
                items = arrays["item_ids"][exact[:, :size]].ravel()
                by_numpy = pd.DataFrame({"user": model.user_ids_.repeat(size), "item": items})
                recalls = [
                    len(model.rerank(pairs, 10).merge(lists, on=["user", "item"])) / len(lists)
                    for pairs in (by_numpy, vector_index.fetch_candidates(index, arrays, size))
                ]
                print(f"  {size} candidates: recall {recalls[0]:.3f} exact, {recalls[1]:.3f} HNSW")


def save_large_model(path, user_copies, item_copies):
    """Save a model of 1 GB, made of copies of a small one's users and items."""
    small = Recommender().fit(datasets.make_ratings(2000, 1000, 100_000))
    model, sides = small._model, []
    for side, copies in zip(model.sides, (user_copies, item_copies), strict=True):
        rows = np.tile(np.arange(len(side.ids)), copies)
        sides.append(side.take(rows, Ids(pa.array(np.arange(len(rows))), True)))
    names = "vectors", "counts", "likes", "trend"
    arrays = {name: getattr(model.lists, name)[rows] for name in names}
    lists = replace(model.lists, neighbors=CSR.stack(*[model.lists.neighbors] * copies), **arrays)
    small._set_model(replace(model, users=sides[0], items=sides[1], lists=lists)).save(path)


def serve(path, warm_up, mapped, barrier, results):
    """Load a model, answer requests, and report the growth of this process's share of memory."""
    Recommender.load(warm_up, mmap=mapped).recommend(0, reasons=True)
    barrier.wait()
    before = psutil.Process().memory_full_info().pss
    barrier.wait()
    model = Recommender.load(path, mmap=mapped)
    latency = median_ms(lambda user: model.recommend(user, reasons=True), range(50))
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
        for title, copies in {"mostly users": (650, 50), "mostly items": (20, 540)}.items():
            save_large_model(path, *copies)
            size, reading = path.stat().st_size, best_of(checksum, path)
            loading = best_of(lambda: Recommender.load(path, mmap=True))
            print(f"{title}, {size / 1e9:.2f} GB: load {loading:.2f} s, checksum {reading:.2f} s")
            for mapped, n_processes in (True, 4), (False, 1):
                results = context.Queue()
                args = path, small, mapped, context.Barrier(n_processes), results
                servers = [context.Process(target=serve, args=args) for _ in range(n_processes)]
                for server in servers:
                    server.start()
                sizes, latencies = zip(*(results.get() for _ in servers), strict=True)
                for server in servers:
                    server.join()
                print(
                    f"  {n_processes} with mmap={mapped}: {sum(sizes) / size:.2f} times the file, "
                    f"{latencies[0]} a list"
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steering, speed, export, mmap)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ml-latest-small and lastfm")
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.data)
