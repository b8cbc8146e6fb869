"""The timings of calls.py for steering, explaining and re-ranking lists, events and features."""

from functools import partial

import implicit
import numpy as np
import pandas as pd
from calls_ratings import SCORES, numpy_predict, on_a_copy, one_blas_thread
from common import best_of, median_seconds
from features import random_features
from shapes import with_times
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD, read_ratings

MAX_USERS = 20_000


def some_users(model):
    return model.user_ids_[: min(SCORES // len(model.item_ids_), MAX_USERS)]


def steering(model, peer, seen):
    users = some_users(model)
    rows, plain = np.arange(len(users)), best_of(model.recommend, users)
    ours = best_of(lambda: model.recommend(users, popularity=-0.5))
    yield "recommend with popularity", ours, 2 * plain, "2 plain calls"
    theirs = one_blas_thread(peer.recommend, rows, seen[rows], min(100, seen.shape[1]))
    ours = best_of(lambda: model.recommend(users, diversity=0.3))
    yield "recommend with diversity", ours, theirs, "implicit's top 100"
    ours = best_of(lambda: model.recommend(users, reasons=True))
    yield "recommend with reasons", ours, 3 * plain, "3 plain calls"

    items = np.random.default_rng(7).choice(model.item_ids_, 50 * len(users))
    pairs = pd.DataFrame({"user": users.repeat(50), "item": items}).drop_duplicates()

    def by_pandas():
        scored = pairs.assign(score=-numpy_predict(model, pairs))
        return scored.sort_values(["user", "score"]).groupby("user").head(10)

    yield "rerank", best_of(model.rerank, pairs, 10), best_of(by_pandas), "NumPy and pandas"
    ours = best_of(model.count_unknown, pairs.user, pairs.item)
    theirs = best_of(lambda: (pairs.user.isin(model.user_ids_), pairs.item.isin(model.item_ids_)))
    yield "count_unknown", ours, theirs, "pandas"


def requests(model, train):
    """Single calls, as a web service makes them."""
    users, item = train.user[:40].tolist(), model.item_ids_[0]
    visitor = dict(zip(train.item[:20], train.rating[:20], strict=True))
    for name, call in {
        "one list": model.recommend,
        "one visitor's list": lambda _: model.recommend_for(visitor),
        "explain": lambda user: model.explain(user, item),
    }.items():
        yield name, median_seconds(call, users), 0.002, "2 ms"


def events(train, test, seen):
    log = with_times(pd.concat([train, test[: len(train) // 100]])[["user", "item"]])
    log, day, model = log[: len(train)], log[len(train) :], BlockSVD()
    with threadpool_limits(1, "blas"):
        peer = implicit.als.AlternatingLeastSquares(iterations=1)
    theirs = 15 * one_blas_thread(peer.fit, seen, False)
    del peer
    fit = best_of(model.fit, log)
    yield "fit events", fit, theirs, "implicit's ALS, 15 times an iteration"
    yield "update events by 1%", on_a_copy(model, "update", day), fit / 5, "a fifth of that fit"
    users = some_users(model)
    ours = best_of(model.evaluate, test[test.user.isin(users)][["user", "item"]])
    plain = best_of(model.recommend, users)
    yield "evaluate events", ours, 2 * plain, "2 calls of recommend"
    for name, options in {"next": {"by": "next"}, "repeats": {"exclude_seen": False}}.items():
        ours = best_of(partial(model.recommend, users, **options))
        yield f"recommend {name}", ours, 2 * plain, "2 plain calls"
    session = model.item_ids_[:5].tolist()
    ours = median_seconds(partial(model.recommend, session=session), users[:40].tolist())
    yield "one list after a session", ours, 0.002, "2 ms"
    ours = best_of(model.recommend_users, model.item_ids_[:1])
    every_list = plain * len(model.user_ids_) / len(users)
    yield (
        "recommend_users, one item",
        ours,
        max(every_list / 5, 0.01),
        "a fifth of all lists, or 10 ms",
    )


def typed_events(train, folder):
    log = with_times(train[["user", "item"]])
    log.to_parquet(plain := folder / "plain.parquet")
    log.assign(event=np.where(train.rating > 4, "buy", "view")).to_parquet(
        typed := folder / "typed.parquet"
    )
    ours = best_of(partial(read_ratings, typed, event_weights={"view": 1, "buy": 5}))
    yield "read with event_weights", ours, 2 * best_of(read_ratings, plain), "2 reads without types"


def features(train, k, plain_fit):
    table, model = random_features(train.item.unique()), BlockSVD(k, verbose=False)
    table["brand"] = [f"brand {n % 20}" for n in range(len(table))]
    ours = best_of(lambda: model.fit(train, item_features=table))
    yield "fit with item features", ours, 2 * plain_fit, "2 default fits"
    users, stock = some_users(model), table.item[::2]
    plain = best_of(model.recommend, users)
    ours = best_of(partial(model.recommend, users, items=stock, max_per={"brand": 2}))
    yield "recommend with stock and a cap", ours, 1.5 * plain, "1.5 plain calls"
    titles = dict(zip(table.item, table.tags, strict=True))
    ours = best_of(partial(model.recommend, users, titles=titles))
    yield "recommend with titles", ours, 1.5 * plain, "the same"
    new = table[:1].assign(item=-1 if train.item.dtype.kind == "i" else "A new item")
    ours = on_a_copy(model, "fold_in", item_features=new)
    yield "fold in one item's features", ours, plain_fit / 20, "a twentieth of a fit"
