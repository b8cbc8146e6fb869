import copy

import numpy as np
import pandas as pd
import pytest
from helpers import random_split, with_outlier

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.datasets import make_ratings
from bsvd_dask.errors import InputWarning

# The number of ratings, the RMSE of the methods biased and compound, and the NDCG@10.
TARGETS = {
    "ml-100k": (100_000, 0.9013, 0.8876, 0.399),
    "ml-1m": (1_000_209, 0.8467, 0.8315, 0.392),
    "jester-1": (1_810_455, 3.990, 3.987, 0.789),
    "ml-latest-small": (100_836, 0.8432, 0.8279, 0.320),
    "movietweetings": (100_000, 1.532, 1.529, 0.147),
    "amazon-toys": (167_597, 0.8893, 0.8893, 0.0780),
}
EVENT_NDCG_AT_20 = {"lastfm": 0.291, "steam": 0.346, "gowalla": 0.158}
SHOP_NDCG_AT_10 = {"2011-06-01": 0.152, "2011-09-01": 0.111, "2011-11-01": 0.171}
# Each NDCG above is what examples/benchmarks/lists.py measures. The floor is this share of it.
NDCG_FLOOR = 0.99
PAIR = ["user", "item"]
GAINS_FROM_TIME = {"ml-100k": 0.005, "ml-latest-small": 0.015}


def rmse(method, train, test):
    return -BlockSVD(method=method, ranking=False).fit(train).score(test)


@pytest.mark.parametrize("name", TARGETS)
def test_real_sets(real_split, name):
    (train, test), (count, biased, compound, ndcg) = real_split(name), TARGETS[name]
    assert len(train) + len(test) == count
    scores = BlockSVD().fit(train).evaluate(test, n=10)
    assert 0.97 * biased < scores["rmse"] <= 1.003 * biased
    assert scores["ndcg"] >= NDCG_FLOOR * ndcg
    assert 0.97 * compound < rmse("compound", train, test) <= 1.003 * compound


@pytest.mark.parametrize("name", EVENT_NDCG_AT_20)
def test_real_events(real_data, name):
    def pairs_in(stem):
        path = next(real_data.glob(f"{stem}.*.gz"))
        return read_ratings(path, user=0, item=1, rating=False).to_pandas()[PAIR]

    if name == "gowalla":  # It comes with the split of the LightGCN paper.
        train, test = pairs_in("gowalla-train"), pairs_in("gowalla-test")
    else:
        train, test = random_split(pairs_in(name).drop_duplicates(keep="last"))
    ndcg = BlockSVD().fit(train).evaluate(test, n=20)["ndcg"]
    assert ndcg >= NDCG_FLOOR * EVENT_NDCG_AT_20[name]


@pytest.fixture(scope="module")
def invoice_lines(real_data):
    """Online Retail's rows that have a customer, returns included."""
    rows = pd.read_csv(real_data / "online-retail.csv.gz", parse_dates=["InvoiceDate"])
    rows = rows[["CustomerID", "StockCode", "Quantity", "InvoiceDate"]]
    return rows.set_axis([*PAIR, "rating", "timestamp"], axis=1).dropna().astype({"user": int})


@pytest.mark.parametrize("date", SHOP_NDCG_AT_10)
def test_a_shop_cut_by_date(invoice_lines, date):
    """The lists should hold what known customers buy for the first time in the next 28 days."""
    cut, bought = pd.Timestamp(date), invoice_lines[invoice_lines.rating > 0]
    model = BlockSVD(method="implicit").fit(invoice_lines[invoice_lines.timestamp < cut])
    later = bought[bought.timestamp.between(cut, cut + pd.Timedelta(days=28), "left")]
    assert model.evaluate(later, n=10)["ndcg"] >= NDCG_FLOOR * SHOP_NDCG_AT_10[date]


@pytest.fixture(scope="module")
def shop(invoice_lines):
    """The purchases before November, and those of the next 28 days."""
    bought = invoice_lines[invoice_lines.rating > 0]
    later = bought.timestamp.between("2011-11-01", "2011-11-29", "left")
    return bought[bought.timestamp < "2011-11-01"], bought[later]


def takers_found(model, train, test, n):
    """How many takers of the test's items are among the audiences, and the most active users."""
    takers = test[PAIR].drop_duplicates()
    takers = takers[takers.item.isin(model.item_ids_)]
    found = model.recommend_users(takers.item.unique(), n).merge(takers)
    seen = pd.crosstab(train.user, train.item) > 0
    seen = seen.loc[seen.sum(axis=1).sort_values(ascending=False, kind="stable").index]
    unseen = ~seen.reindex(columns=takers.item.unique(), fill_value=False)
    users, items = np.nonzero(unseen & (unseen.cumsum() <= n))
    active = pd.DataFrame({"user": unseen.index[users], "item": unseen.columns[items]})
    return len(found), len(active.merge(takers))


def test_audiences_beat_the_most_active_users(shop, real_data):
    ratings = read_ratings(real_data / "ml-1m.dat.gz").to_pandas()
    old, new = ratings[ratings.item % 10 > 0], ratings[ratings.item % 10 == 0]
    films = pd.read_csv(
        real_data / "ml-1m-movies.dat.gz",
        sep="::",
        engine="python",
        encoding="latin-1",
        names=["item", "title", "genres"],
    )
    for model, train, test in (
        (BlockSVD(method="implicit").fit(shop[0]), *shop),
        (BlockSVD().fit(old, item_features=films[["item", "genres"]]), old, new),
    ):
        for n in 10, 100:
            found, by_activity = takers_found(model, train, test, n)
            assert found > by_activity


def ndcg_of_events(train, test):
    return BlockSVD(method="implicit").fit(train).evaluate(test, n=10)["ndcg"]


@pytest.mark.filterwarnings("ignore::bsvd_dask.errors.InputWarning")
@pytest.mark.parametrize(
    "name",
    [
        "online-retail",
        "grocery",
        "yoochoose",
        "lastfm",
        "steam",
        "citeulike-a",
        "beauty",
        "tafeng",
        "gowalla-train",
    ],
)
def test_one_user_does_not_move_the_ndcg_of_real_events(real_data, shop, name):
    train, test = shop
    if name != "online-retail":
        rows = pd.read_csv(
            next(real_data.glob(f"{name}.*.gz")),
            sep="\t" if name == "steam" else ",",
            header=None,
            skiprows=1,
        )
        third = {"lastfm": "rating", "steam": "rating"}
        third |= {"grocery": "timestamp", "yoochoose": "timestamp"}
        columns = [*PAIR, third[name]] if name in third else PAIR
        rows = rows.iloc[:, : len(columns)].set_axis(columns, axis=1)
        rows = rows if "rating" in rows else rows.assign(rating=1)
        train, test = random_split(rows)
        if "timestamp" in rows:
            train, test = (part.to_pandas() for part in read_ratings(rows).split(by="time"))
    kinds = ["count", "items", *(["times"] if "timestamp" in train else [])]
    alone = [[kind] for kind in kinds] if name in ("online-retail", "steam") else []  # quick fits
    expected = ndcg_of_events(train, test)
    for chosen in [*alone, kinds]:
        ndcg = ndcg_of_events(with_outlier(train, chosen), test)
        assert ndcg == pytest.approx(expected, rel=0.01), chosen


def test_wrong_clocks_in_a_shop(shop):
    train, test = shop
    model = BlockSVD(method="implicit").fit(train)
    expected = model.evaluate(test, n=10)["ndcg"]
    with pytest.warns(InputWarning, match="^300 of 300 times"):
        updated = copy.copy(model).update(with_outlier(train, ["times"])[len(train) :])
    assert updated.evaluate(test, n=10)["ndcg"] == pytest.approx(expected, rel=1e-3)

    unset = np.random.default_rng(0).random(len(train)) < 0.03
    spoilt = train.assign(timestamp=train.timestamp.mask(unset, pd.Timestamp(0)))
    with pytest.warns(InputWarning, match=f"^{unset.sum():,} of"):
        # The learnt weights, and with them the NDCG, vary this much with the seed alone.
        assert ndcg_of_events(spoilt, test) == pytest.approx(expected, rel=0.035)


def test_one_rating_in_2100_does_not_move_the_recent_baseline(real_split):
    ratings = read_ratings(pd.concat(real_split("ml-100k")))
    train, test = (part.to_pandas() for part in ratings.split(by="time"))
    spoilt = train.copy()
    spoilt.loc[train.timestamp.idxmin(), "timestamp"] = 4_102_444_800
    with pytest.warns(InputWarning, match="^1 of"):
        scores = [BlockSVD(0).fit(rows).evaluate(test, n=10) for rows in (train, spoilt)]
    assert scores[0]["recent_baseline_ndcg"] == scores[1]["recent_baseline_ndcg"]


@pytest.mark.parametrize("name", ["ml-100k", "ml-latest-small", "movietweetings", "amazon-toys"])
def test_time_helps_and_never_hurts(real_split, name):
    parts = real_split(name)
    assert rmse("temporal", *parts) <= rmse("compound", *parts) - GAINS_FROM_TIME.get(name, -0.002)
    parts = read_ratings(pd.concat(parts)).split(by="time")
    assert rmse("temporal", *parts) <= rmse("compound", *parts) + 0.002


@pytest.mark.parametrize(
    ("scale", "shift"), [(0.2, 0), (200_000, 0), (1e-12, 0), (1, -3), (1e25, 0)]
)
def test_the_rating_scale_does_not_matter(train, held_out, fitted, scale, shift):
    moved = [part.assign(rating=part.rating * scale + shift) for part in (train, held_out)]
    assert BlockSVD().fit(moved[0]).score(moved[1]) / scale == pytest.approx(
        fitted.score(held_out), rel=1e-3
    )


@pytest.mark.parametrize(
    "rows",
    [
        [("a", "x", 4)],
        [("a", item, item % 5) for item in range(50)],
        [(user, "x", user % 5) for user in range(50)],
        [(user, item, 0) for user in range(20) for item in range(20)],
        [(user, item, 3.7) for user in range(20) for item in range(20)],
    ],
    ids=["one rating", "one user", "one item", "all zero", "constant"],
)
def test_degenerate_ratings_train(rows):
    values = np.array([row[2] for row in rows], "f4")
    predictions = BlockSVD(n_blocks=8).fit(rows).predict(rows)
    assert ((values.min() <= predictions) & (predictions <= values.max())).all()
    assert np.sqrt(np.mean((predictions - values) ** 2)) <= values.std() + 1e-6


@pytest.mark.parametrize("stray", [999, -999, 1e20])
def test_a_stray_rating_does_not_move_the_error(train, held_out, fitted, stray):
    spoilt = train.copy()
    spoilt.iloc[7, 2] = stray
    assert BlockSVD().fit(spoilt).score(held_out) == pytest.approx(
        fitted.score(held_out), abs=0.002
    )


@pytest.mark.parametrize(
    "kind", ["counts", "long-tailed counts", "rare ones", "very rare ones", "0/1"]
)
def test_the_mean_prediction_is_the_mean_rating(kind):
    ratings, rng = make_ratings(2000, 1000, 150_000), np.random.default_rng(0)
    taste = (ratings.rating - 3.5 + rng.normal(size=len(ratings))).to_numpy()
    ratings["rating"] = {
        "counts": np.ceil(np.exp(taste)),
        "long-tailed counts": rng.zipf(2.2, len(ratings)),
        "rare ones": taste > np.quantile(taste, 0.998),
        "very rare ones": taste > np.quantile(taste, 0.9995),
        "0/1": taste > 0,
    }[kind]
    train, test = ratings[30_000:], ratings[:30_000]
    model = BlockSVD().fit(train)
    for pairs in (train, test):
        assert model.predict(pairs).mean() == pytest.approx(train.rating.mean(), rel=0.03)


def test_a_clean_low_rank_matrix_is_recovered():
    rng = np.random.default_rng(0)
    full = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 200))
    train, test = read_ratings(pd.DataFrame(full).rename_axis("user"), layout="wide").split(0.7)
    assert BlockSVD().fit(train).evaluate(test)["rmse"] < 0.1 * full.std()


def test_generated_ratings():
    ratings = make_ratings(500, 200, 30_000, random_state=3)
    assert len(ratings) == len(ratings.drop_duplicates(["user", "item"])) == 30_000
    assert sorted(ratings.rating.unique()) == [1, 2, 3, 4, 5]
    assert ratings.user.nunique() == 500
    assert ratings.equals(make_ratings(500, 200, 30_000, random_state=3))
    assert len(make_ratings(7, 9, 63).drop_duplicates(["user", "item"])) == 63
    with pytest.raises(ValueError, match="n_ratings"):
        make_ratings(7, 9, 64)
