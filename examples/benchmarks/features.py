"""Items and users that have features and few ratings or none, beside cmfrec and LightFM.

python examples/benchmarks/features.py DATA [cold] [thin] [users] [similar] [cost]

DATA is a folder with MovieLens (latest-small and 1M) and citeulike-a, and their feature files.
The peers come with `pip install "bsvd-dask[bench]"`.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, in_child, resident, row, seconds, synthetic, timed
from list_peers import ndcg
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer, normalize

from bsvd_dask import BlockSVD, read_ratings

FEATURES = {
    "ml-latest-small": "ml-latest-small-movies",
    "ml-1m": "ml-1m-movies",
    "citeulike-a": "citeulike-a-tags",
}


def find(folder, name):
    return next(folder.glob(f"{name}.*"))


def load(folder, name):
    """The pairs of a set, with their ratings if it has any, and the path of its item features."""
    columns = ["user", "item"] if name == "citeulike-a" else ["user", "item", "rating"]
    return read_ratings(find(folder, name)).to_pandas()[columns], find(folder, FEATURES[name])


def cold_split(pairs, column):
    """A fifth of the users or items lose all their rows, which become the test."""
    ids = np.random.default_rng(0).permutation(np.unique(pairs[column]))
    is_cold = pairs[column].isin(ids[: len(ids) // 5])
    return pairs[~is_cold], pairs[is_cold]


def peer_features(path, items):
    """A 0/1 matrix for the peers: the tags, or the genres and the year in bins of five."""
    if "tags" in path.name:
        tokens = pd.read_csv(path).groupby("item").tag.agg(list)
    else:
        dat = {"sep": "::", "header": None, "engine": "python", "encoding": "latin-1"}
        movies = pd.read_csv(path, index_col=0, **(dat if ".dat" in path.name else {}))
        years = movies.iloc[:, 0].str.extract(r"\((\d{4})\)\s*$")[0].astype(float) // 5
        tokens = (movies.iloc[:, 1] + "|" + years.fillna(0).astype(str)).str.split("|")
    lists = [tokens.get(item, []) for item in items]
    return sparse.csr_matrix(
        MultiLabelBinarizer(sparse_output=True).fit_transform(lists), dtype="f4"
    )


def rmse(predicted, test):
    return float(np.sqrt(np.mean((predicted - test.rating.to_numpy()) ** 2)))


def run_cmfrec(train, test, items, features):
    from cmfrec import CMF

    side = pd.DataFrame(features.toarray()).assign(ItemId=items)
    ratings = train.set_axis(["UserId", "ItemId", "Rating"], axis=1)
    model = CMF(verbose=False).fit(ratings, I=side)
    predicted = model.predict(test.user.to_numpy(), test.item.to_numpy())
    return rmse(predicted.clip(train.rating.min(), train.rating.max()), test)


def run_lightfm(train, test, items, features):
    from lightfm import LightFM

    features = normalize(features, "l1")  # as LightFM's own `Dataset` does
    pairs = train.user, np.searchsorted(items, train.item)
    matrix = sparse.coo_matrix((np.ones(len(train)), pairs), (train.user.max() + 1, len(items)))
    model = LightFM(no_components=64, loss="warp", random_state=0)
    model.fit(matrix, item_features=features, epochs=10)
    users, cold = np.unique(test.user), np.unique(test.item)
    bias, vectors = model.get_item_representations(features[np.searchsorted(items, cold)])
    top = np.argsort(-(model.user_embeddings[users] @ vectors.T + bias))[:, :20]
    lists = {"user": users.repeat(20), "item": cold[top].ravel()}
    return ndcg(pd.DataFrame(lists).assign(rank=np.tile(np.arange(1, 21), len(users))), test, 20)


def cold(folder):
    header("Cold items of", "Measure", "No features", "Peer", "Ours", "Share of top tens")
    for name in FEATURES:
        pairs, path = load(folder, name)
        train, test = cold_split(pairs, "item")
        test, items = test[test.user.isin(train.user)], np.unique(pairs.item)
        without = BlockSVD().fit(train)
        model = BlockSVD().fit(train, item_features=path)
        if "rating" in pairs:
            measure, peer, run = "RMSE", "cmfrec", run_cmfrec
            before, ours = f"{without.evaluate(test)['rmse']:.3f}", model.evaluate(test)["rmse"]
        else:
            measure, peer, run = "NDCG@20", "LightFM", run_lightfm
            lists = model.recommend(np.unique(test.user), 20, items=np.unique(test.item))
            before, ours = "", ndcg(lists, test, 20)
        theirs = run(train, test, items, peer_features(path, items))
        share = 1 - model.recommend().item.isin(train.item).mean()
        figures = f"{peer} {theirs:.3f}", f"{ours:.3f}"
        row(name, measure, before, *figures, f"{share:.1%}")


def random_features(ids, n_tags=2000, role="item"):
    """Two of 20 genres, five tags with Zipf-like frequencies, and a price, for each id."""
    rng = np.random.default_rng(0)

    def joined(numbers):
        first, *others = (pd.Series(column).astype(str) for column in numbers.T)
        return first.str.cat(others, sep="|")

    tags = (n_tags ** rng.random((len(ids), 5))).astype(int)
    tags[:, 0] = rng.integers(n_tags, size=len(ids))
    genres, prices = rng.integers(20, size=(len(ids), 2)), rng.lognormal(size=len(ids))
    return pd.DataFrame(
        {role: ids, "genres": joined(genres), "tags": joined(tags), "price": prices}
    )


def thin(folder):
    header("Random split of", "Features", "RMSE", "RMSE, items with 1 to 5 ratings", "NDCG@10")
    for name in FEATURES:
        pairs, path = load(folder, name)
        order = np.random.default_rng(0).permutation(len(pairs))
        train, test = pairs.iloc[order[len(order) // 5 :]], pairs.iloc[order[: len(order) // 5]]
        few = test[test.item.map(train.item.value_counts()) <= 5]
        choices = {"none": None, "real": path, "random": random_features(np.unique(pairs.item))}
        for label, features in choices.items():
            model = BlockSVD().fit(train, item_features=features)
            scores, errors = model.evaluate(test, n=10), ("", "")
            if "rating" in pairs:
                errors = f"{scores['rmse']:.4f}", f"{model.evaluate(few)['rmse']:.4f}"
            row(name, label, *errors, f"{scores['ndcg']:.4f}")


def users(folder):
    """Users of ml-1m who are known only by their sex, age and occupation."""
    train, test = cold_split(load(folder, "ml-1m")[0], "user")
    table = pd.read_csv(find(folder, "ml-1m-users"), sep=":", header=None, usecols=[0, 2, 4, 6])
    table.columns = ["user", "sex", "age", "occupation"]
    model = BlockSVD().fit(train, user_features=table)
    liked = test[test.rating >= train.rating.mean()][["user", "item"]]
    popular = train[train.rating >= train.rating.mean()].item.value_counts().index[:10]
    most_liked = pd.merge(
        liked[["user"]].drop_duplicates(),
        pd.DataFrame({"item": popular, "rank": range(1, 11)}),
        how="cross",
    )
    ours = model.recommend(np.unique(liked.user))
    header("Cold users of", "Most liked, NDCG@10", "Ours")
    row("ml-1m", *(f"{ndcg(lists, liked, 10):.3f}" for lists in (most_liked, ours)))


def thinned_neighbours(pairs, path, seed=0):
    """Cut a fifth of the films to 10 ratings each, and compare their ten most similar ones.

    Returns the share that a fit of all ratings lists too: by ratings, by features, and by both.
    """
    counts = pairs.item.value_counts().sort_index()
    films = np.random.default_rng(seed).permutation(counts.index[counts >= 30])[: len(counts) // 5]
    shuffled = pairs.sample(frac=1, random_state=seed)
    places = shuffled.groupby("item").cumcount().where(shuffled.item.isin(films), -1)
    few, none = shuffled[places < 10], shuffled[places < 0]

    def neighbours(train, features=None):
        model = BlockSVD().fit(train, item_features=features)
        return model.similar_items(films, 10, among=counts.index)[["item", "neighbor"]]

    truth = neighbours(pairs)
    found = neighbours(few), neighbours(none, path), neighbours(few, path)
    return [len(truth.merge(each)) / len(truth) for each in found]


def similar(folder):
    header("Films with 10 ratings", "By ratings alone", "By features alone", "By both")
    row("ml-1m", *(f"{share:.1%}" for share in thinned_neighbours(*load(folder, "ml-1m"))))


def _large_catalogue():
    """The seconds, and the bytes beyond the model, that a million items with features take."""
    ratings, features = synthetic("S10M"), random_features(np.arange(10**6), 100_000)
    before = resident("VmRSS")
    spent, model = timed(BlockSVD().fit, ratings, item_features=features)
    return spent, resident("VmHWM") - before - model._fitted().__sizeof__()


def cost(_):
    ratings = synthetic("S10M")
    items = random_features(np.unique(ratings.item))
    # Features that tell of an item's factors, so that no regression is skipped as useless.
    factors = BlockSVD().fit(ratings).item_factors_
    items["genres"] = [f"{a}|{b}" for a, b in np.argsort(factors[:, :20])[:, :2]]
    BlockSVD().fit(ratings[:200_000], item_features=items)  # compiles and imports
    without = min(timed(BlockSVD().fit, ratings)[0] for _ in range(3))
    fits = [timed(BlockSVD().fit, ratings, item_features=items) for _ in range(3)]
    spent, model = min(fits, key=lambda fit: fit[0])
    new = [items[n : n + 1].assign(item=10**6 + n) for n in range(21)]
    fold_in = np.median([timed(model.fold_in, item_features=one)[0] for one in new])
    del fits, model
    large_time, memory = in_child(_large_catalogue, start="spawn")
    header("S10M (synthetic)", "")
    row("Fit without features", seconds(without))
    row("Fit with them", f"{seconds(spent)} ({spent / without:.2f} times)")
    row("Fold in one item", seconds(fold_in))
    row(
        "Fit with a million items", f"{seconds(large_time)}, {memory / 1e9:.1f} GB beyond the model"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cold, thin, users, similar, cost)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts or parts:
        parts[name](args.data)
