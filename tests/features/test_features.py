"""Item and user features: reading them, learning from them, and keeping them through changes."""

import json
import sys
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_same_bits, clicks, run_python, with_times
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from bsvd_dask import BlockSVD
from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError, InputWarning
from bsvd_dask.factors.part import Factors
from bsvd_dask.features.encoding import encode, fit_encoders
from bsvd_dask.features.regression import NormalEquations
from bsvd_dask.features.table import first_table
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.read.metadata import read_table
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.kernels.memory import aligned_columns

GENRES = np.array(["Action", "Comedy", "Drama", "Horror", "Science Fiction"])
N_USERS, N_ITEMS, N_RATED = 400, 240, 200
COLD = np.arange(N_RATED, N_ITEMS)
NEW_USERS = np.arange(N_USERS, N_USERS + 10)

# Id n belongs to the genre n % 5. Users mostly choose their own genre, and rate it higher.
ITEMS = pd.DataFrame({"item": np.arange(N_ITEMS), "genre": GENRES[np.arange(N_ITEMS) % 5]})
USERS = pd.DataFrame({"user": np.arange(N_USERS + 10), "club": np.arange(N_USERS + 10) % 5})
EVENTS = clicks(N_USERS, N_RATED)


def true_rating(users, items):
    return 2.5 + 1.5 * (users % 5 == items % 5) + 0.8 * (items % 5 == 0)


def planted_ratings():
    rng = np.random.default_rng(0)
    others = pd.DataFrame(rng.integers([N_USERS, N_RATED], size=(8000, 2)), columns=EVENTS.columns)
    pairs = pd.concat([EVENTS, others]).drop_duplicates(ignore_index=True)
    return pairs.assign(rating=true_rating(pairs.user, pairs.item) + rng.normal(0, 0.3, len(pairs)))


RATINGS = planted_ratings()
DATA = {"ratings": RATINGS, "events": EVENTS}


def pairs_of(users, items):
    return pd.merge(pd.DataFrame({"user": users}), pd.DataFrame({"item": items}), how="cross")


def cold_error(model, items=COLD):
    pairs = pairs_of(range(100), items)
    return np.sqrt(np.mean((model.predict(pairs) - true_rating(pairs.user, pairs.item)) ** 2))


def own_genre_share(lists):
    return (lists.user % 5 == lists.item % 5).mean()


def fit(data, **parameters):
    return BlockSVD(**parameters).fit(data, item_features=ITEMS, user_features=USERS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    for name, data in DATA.items():
        fit(data).save(folder / name)
    return folder


@pytest.fixture(params=DATA)
def kind(request):
    return request.param


@pytest.fixture
def model(files, kind):
    return BlockSVD.load(files / kind)


@pytest.fixture
def rated(files):
    return BlockSVD.load(files / "ratings")


# Reading and encoding


def read_features(source):
    rated = pa.array(["5", "6", "7", "a1", *(f"A{n:03}" for n in range(60))], pa.large_string())
    return first_table(
        read_table(source, "features", "item"), Ids.sort(rated, maybe_numbers=False), "item"
    )


def taken(source):
    space = fit_encoders(read_features(source)).space
    return [(group.label, group.kind) for group in space.groups]


def dense(encoded):
    shape = len(encoded.matrix), len(encoded.space.keys)
    return sparse.csr_array(encoded.matrix.triple[::-1], shape).toarray()


def catalogue(n=60):
    rng = np.random.default_rng(0)
    words = np.array(["soft", "wool", "steel", "light", "garden", "travel", "classic"])
    frame = pd.DataFrame(
        {
            "title": [f"Film {i}, The ({1950 + i})" for i in range(n)],
            "sku": [f"A{i:03}" for i in range(n)],
            "genres": ["|".join(rng.choice(GENRES, 2)) for _ in range(n)],
            "keywords": [", ".join(rng.choice(words, 3)) for _ in range(n)],
            "price": [f"${x:,.2f}" for x in rng.uniform(1, 3000, n)],
            "added": pd.date_range("2020-01-01", periods=n).strftime("%Y-%m-%d"),
            "brand_id": rng.integers(5, size=n),
            "colour": rng.choice(["red", "dark blue"], n),
            "description": [" ".join(rng.choice(words, 6)) for _ in range(n)],
            "notes": None,
        }
    )
    frame.loc[::7, ["price", "genres", "colour", "description", "added"]] = None
    return frame


@pytest.mark.parametrize("form", ["frame", "arrow", "csv", "tsv.gz", "parquet", "xlsx", "jsonl"])
def test_each_column_of_a_catalogue_is_taken_for_what_it_is(form, tmp_path):
    frame, path = catalogue(), tmp_path / f"items.{form}"
    writers = {
        "frame": lambda: frame,
        "arrow": lambda: pa.table(frame),
        "csv": lambda: frame.to_csv(path),
        "tsv.gz": lambda: frame.to_csv(path, sep="\t", index=False),
        "parquet": lambda: frame.to_parquet(path),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
    }
    source = writers[form]()
    assert taken(path if source is None else source) == [
        ("title", "text"),
        ("title", "year"),
        ("genres", "tags"),
        ("keywords", "tags"),
        ("price", "number"),
        ("added", "number"),
        ("brand_id", "category"),
        ("colour", "category"),
        ("description", "text"),
    ]


@pytest.mark.parametrize(
    ("text", "id_column", "n_ids"),
    [
        ("5::Heat (1995)::Action|Crime\n2::Alien: Two (1986)::Action\n", "column 0", 2),
        ("code,colour\na1,red\na2,blue\na3,red\n", "code", 3),
        ("a1,red\na2,blue\na3,red\n", "column 0", 3),
        ("userId,movieId,tag\n1,5,funny\n2,5.0,dark\n2,,dark\n2,6,funny\n", "movieId", 2),
    ],
)
def test_the_header_and_the_ids_are_found(text, id_column, n_ids, tmp_path):
    (tmp_path / "items.txt").write_text(text)
    table = read_features(tmp_path / "items.txt")
    assert (table.id_column, len(table.ids.ids)) == (id_column, n_ids)


def other_forms():
    ids, one_hot = ITEMS.item.to_numpy(), np.eye(15)[ITEMS.item % 5]
    embeddings = one_hot + np.random.default_rng(0).normal(0, 0.05, one_hot.shape)
    embeddings = embeddings @ np.random.default_rng(1).normal(size=(15, 15))
    return {
        "long": pd.concat([ITEMS, ITEMS.assign(genre="film")]),
        "lists": ITEMS.assign(genre=[[genre, "film"] for genre in ITEMS.genre]),
        "series": ITEMS.set_index("item").genre.rename_axis(None),
        "mapping": ITEMS.set_index("item").to_dict("index"),
        "flags": pd.DataFrame(one_hot.astype(bool)).add_prefix("is_").assign(item=ids),
        "sparse": (ids[::-1], sparse.coo_matrix(one_hot[::-1])),
        "sparse by row": sparse.csr_array(one_hot),
        "embeddings": (ids.astype(str), embeddings),
        "embedding column": ITEMS.assign(genre=[None, *embeddings[1:]]),
        "embedding columns": pd.DataFrame(embeddings),
        "array": np.column_stack([ids, embeddings]),
    }


@pytest.mark.parametrize("form", other_forms())
def test_any_form_of_the_same_features_places_cold_items(form):
    model = BlockSVD().fit(EVENTS, item_features=other_forms()[form])
    assert own_genre_share(model.recommend(range(100), 3, items=COLD)) > 0.9


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.permutations(range(20)), st.integers(1, 20))
def test_a_row_is_encoded_the_same_in_any_order_and_in_any_later_table(order, n):
    frame = catalogue(20)
    first = fit_encoders(read_features(frame))
    shuffled = fit_encoders(read_features(frame.iloc[order]))
    assert shuffled.space.groups == first.space.groups
    later = encode(first.space, read_features(frame.iloc[order[:n], ::-1]))
    np.testing.assert_allclose(dense(later), dense(first)[order[:n]], atol=1e-6)


def test_conjugate_gradients_agree_with_a_direct_solve():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((200, 30), density=0.2, rng=rng, dtype="f4", format="csr")
    features = CSR(matrix.indptr.astype("i8"), matrix.indices.astype("u4"), matrix.data)
    targets, weights, penalties = rng.normal(size=(200, 3)), rng.random(200), rng.random(30) + 1
    found = NormalEquations.of(features, 30, aligned_columns(targets), weights).solve(penalties)
    weighted = matrix.toarray().T * weights
    exact = np.linalg.solve(weighted @ matrix + np.diag(penalties), weighted @ targets)
    np.testing.assert_allclose(found[:, :3], exact, atol=0.02 * abs(exact).max())


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (ITEMS.assign(item="tt" + ITEMS.item.astype(str)), "no id in common.*'tt0'"),
        (ITEMS[["item"]].to_numpy(), "at least one of features"),
        (ITEMS.assign(genre=None), "has no features"),
        (ITEMS[:0], "has no features"),
        (np.random.default_rng(0).random((5, 3)), "holds fractions"),
        (([1, 2], np.eye(3)), "2 ids for 3 rows"),
        (3.5, "cannot be read from this float"),
    ],
)
def test_unusable_features_are_refused(features, message):
    with pytest.raises(InputError, match=message):
        BlockSVD().fit(EVENTS, item_features=features)


def test_ids_that_do_not_match_are_counted():
    padded = ITEMS.assign(item=[f"{item:02}" for item in ITEMS.item])
    with pytest.warns(InputWarning, match=r"10 ids of item_features.*'00' for '?0"):
        BlockSVD().fit(EVENTS, item_features=padded)
    with pytest.warns(InputWarning, match="100 of the 200 rated items"):
        BlockSVD().fit(EVENTS, item_features=ITEMS[100:])


def test_later_features_must_fit_the_model(rated, fitted):
    with pytest.raises(InputError, match=r"'mood', which the model was not fitted with.*'genre'"):
        rated.fold_in(item_features=pd.DataFrame({"item": [999], "mood": ["dark"]}))
    with pytest.raises(InputError, match="'age'"):
        rated.recommend_for(features={"age": 30})
    with pytest.warns(InputWarning, match="1 cells in 'club' that are not numbers"):
        rated.recommend_for(features={"club": "chess"})
    with pytest.raises(InputError, match="fitted without item_features"):
        fitted.fold_in(item_features=ITEMS)
    with pytest.raises(InputError, match="Say what is new"):
        rated.update()
    assert len(rated.item_ids_) == N_ITEMS


# What is learnt


@pytest.mark.parametrize("method", ["biased", "temporal"])
def test_cold_items_are_predicted_from_their_features(method):
    data = with_times(RATINGS) if method == "temporal" else RATINGS
    without = BlockSVD(method=method).fit(data)
    assert cold_error(fit(data, method=method)) < 0.7 * cold_error(without)


def test_a_method_whose_factors_carry_the_mean_predicts_cold_items_as_well_as_others():
    model = fit(RATINGS, method="bsvd")
    assert cold_error(model) < cold_error(model, range(N_RATED)) + 0.05


@pytest.mark.parametrize("parameters", [{"ranking": False}, {"n_factors": 0}, {"n_neighbors": 0}])
def test_models_that_lack_a_part_take_features(parameters, tmp_path):
    fit(RATINGS, **parameters).save(tmp_path / "model")
    model = BlockSVD.load(tmp_path / "model")
    assert model.recommend(NEW_USERS, 1, items=COLD, by="rating").predicted_rating.min() > 3.2
    assert len(model.recommend([0, N_USERS, -1], 5)) == 15


def test_cold_items_are_listed_for_the_right_users_and_do_not_flood(model):
    assert own_genre_share(model.recommend(range(100), 3, items=COLD)) > 0.75
    lists = model.recommend(range(N_USERS))
    cold = lists[lists.item >= N_RATED]
    assert 0 < len(cold) / len(lists) < 0.3
    assert own_genre_share(cold) > 0.9

    many = np.arange(1000, 6000)
    model.fold_in(item_features=pd.DataFrame({"item": many, "genre": GENRES[many % 5]}))
    assert (model.recommend(range(N_USERS)).item < N_RATED).mean() > 0.5


def test_cold_items_have_neighbours_and_can_be_in_a_history(model, kind):
    similar = model.similar_items(COLD, 5)
    assert (similar.item % 5 == similar.neighbor % 5).mean() > 0.9
    similar = model.similar_items(range(20), 3, among=COLD)
    assert (similar.item % 5 == similar.neighbor % 5).mean() > 0.9
    history = [202, 207] if kind == "events" else {202: 5, 207: 5}
    assert (model.recommend_for(history, 5).item % 5 == 2).all()


def test_users_are_served_by_their_features(model):
    assert own_genre_share(model.recommend(NEW_USERS, 5)) > 0.9
    visitor, known = model.recommend_for(features={"club": 3}), model.recommend(N_USERS + 3)
    pd.testing.assert_frame_equal(visitor.drop(columns="user"), known.drop(columns="user"))
    assert (model.similar_users(N_USERS + 3, 5).neighbor % 5 == 3).all()


def test_lists_agree_with_predictions(files):
    for name, by, column in (("events", None, "score"), ("ratings", "rating", "predicted_rating")):
        model, users = BlockSVD.load(files / name), [0, 1, N_USERS]
        lists = model.recommend(users, N_ITEMS, by=by, exclude_seen=False)
        np.testing.assert_allclose(model.predict(lists[["user", "item"]]), lists[column], atol=1e-4)
        unclipped = lists[lists.predicted_rating < RATINGS.rating.max() - 0.01] if by else lists
        np.testing.assert_allclose(unclipped.score, unclipped[column], atol=1e-4)


@pytest.mark.parametrize("popularity", [0, -0.5])
def test_rerank_and_explain_agree_with_recommend(files, kind, popularity):
    model, users = BlockSVD.load(files / kind, mmap=True), [0, 1, N_USERS]
    lists = model.recommend(users, N_ITEMS, exclude_seen=False, popularity=popularity)
    reranked = model.rerank(lists[["user", "item"]], popularity=popularity)
    np.testing.assert_allclose(reranked.score, lists.score, atol=1e-4)
    for user, item, score in lists[["user", "item", "score"]][::40].itertuples(index=False):
        parts = model.explain(user, item, n=None, popularity=popularity).contribution
        assert parts.sum() == pytest.approx(score, abs=1e-4)
    assert model.explain(1, 201, n=1).item[0] % 5 == 1


def test_the_history_explains_all_of_a_content_score(files):
    """Two cold items are equally popular, so the rest of their scores is the same."""
    model = BlockSVD.load(files / "events")
    one, other = (model.explain([1, 6, 206], item, n=None).contribution for item in (201, 202))
    assert one.iloc[-1] == pytest.approx(other.iloc[-1], abs=1e-4)
    assert one[:-1].sum() > 10 * abs(other[:-1].sum())
    assert one.sum() - other.sum() > 0.5 * model.recommend_for([1, 6, 206]).score.iloc[-1] > 0


def test_useless_features_do_no_harm(kind):
    rng, data = np.random.default_rng(0), DATA[kind]
    noise = ITEMS.assign(genre=rng.choice(GENRES, N_ITEMS), price=rng.random(N_ITEMS))
    train, test = data.iloc[::5].index.symmetric_difference(data.index), data.iloc[::5]
    without = BlockSVD().fit(data.loc[train]).evaluate(test, n=10)
    model = BlockSVD().fit(data.loc[train], item_features=noise)
    scores = model.evaluate(test, n=10)
    assert scores["ndcg"] > 0.99 * without["ndcg"]
    assert scores.get("rmse", 0) < without.get("rmse", 0) + 0.001
    assert (model.recommend().item >= N_RATED).mean() < 0.005


def test_the_report_tells_useful_columns_from_noise():
    noise = np.random.default_rng(0).random(N_ITEMS)
    model = BlockSVD().fit(RATINGS, item_features=ITEMS.assign(price=noise, notes=None))
    report = model.feature_report_.set_index("column")
    assert report.taken_as.tolist() == ["id", "category", "number", "unused"]
    assert report.factors["genre"] > 0.5 > 0.02 > report.factors["price"]


def test_an_item_moves_from_its_features_to_its_ratings(files):
    """The item is labelled as genre 1, but its ratings are those of genre 2."""
    item, steps = 201, []
    users = np.random.default_rng(0).permutation(N_USERS)
    for n in (0, 1, 4, 16, 64, 256):
        model = BlockSVD.load(files / "ratings")
        new = pd.DataFrame({"user": users[:n], "item": item, "rating": true_rating(users[:n], 2)})
        model.fold_in(new)
        predicted = model.predict(pairs_of(range(100), [item]))
        steps.append(predicted[1::5].mean() - predicted[2::5].mean())
    assert steps[0] > 1
    assert steps[1] > 0.8 * steps[0]
    assert (np.diff(steps) < 0.05).all()
    assert steps[-1] < -1


# Changes, files and clusters


def test_a_folded_in_item_equals_one_that_came_with_the_fit(model):
    before = model.predict(pairs_of(range(20), range(N_ITEMS)))
    model.fold_in(item_features={-7: {"genre": GENRES[1]}}, user_features={-7: {"club": 1}})
    new, old = pairs_of(range(20), [-7]), pairs_of(range(20), [201])
    np.testing.assert_allclose(model.predict(new), model.predict(old), atol=1e-5)
    assert model.recommend(-7).item.tolist() == model.recommend(N_USERS + 1).item.tolist()
    after = model.predict(pairs_of(range(20), range(N_ITEMS)))
    np.testing.assert_allclose(after, before, atol=0.05)


def test_fold_in_takes_features_and_ratings_together_and_changes_no_rated_row(rated):
    earlier_model, factors = rated._fitted(), rated.item_factors_.copy()
    new = pd.DataFrame({"user": [0, 1], "item": [200, 303], "rating": [5.0, 2.5]})
    rated.fold_in(new[:1])
    np.testing.assert_array_equal(earlier_model[Factors].items.factors, factors)
    rated.fold_in(new[1:], item_features={303: {"genre": GENRES[3]}})
    assert rated.unused_ratings_ == 0
    assert cold_error(rated, [200, 303]) < 0.45
    np.testing.assert_array_equal(rated.item_factors_[:N_RATED], factors[:N_RATED])
    assert 200 not in rated.recommend(0, N_ITEMS).item.tolist()


def test_update_replaces_features_and_fold_in_does_not(model):
    changed = ITEMS.assign(genre=ITEMS.genre.mask(ITEMS.item == 201, GENRES[2]))
    with pytest.warns(InputWarning, match="changed features of 1 known items"):
        model.fold_in(item_features=changed)
    assert model.similar_items(201, 1).neighbor[0] % 5 == 1
    model.update(item_features=changed)
    assert model.similar_items(201, 1).neighbor[0] % 5 == 2


def test_features_are_learnt_anew_once_many_have_changed(model):
    model.update(item_features=ITEMS.assign(genre="new " + ITEMS.genre))
    assert own_genre_share(model.recommend(range(100), 3, items=COLD)) > 0.75
    assert model.feature_report_.n_features.iloc[-1] == len(GENRES)


@pytest.mark.parametrize("n_kinds", [4, 8, 20])
def test_categories_that_cycle_with_the_ids_are_learnt(n_kinds):
    rng, n_rated = np.random.default_rng(0), 50 * n_kinds
    users = rng.integers(2000, size=30_000)
    kinds = np.where(rng.random(len(users)) < 0.8, users, rng.integers(n_kinds, size=len(users)))
    items = rng.integers(50, size=len(users)) * n_kinds + kinds % n_kinds
    ids = np.arange(n_rated + n_kinds)
    catalogue = pd.DataFrame({"item": ids, "kind": [f"kind {n % n_kinds}" for n in ids]})
    model = BlockSVD().fit(pd.DataFrame({"user": users, "item": items}), item_features=catalogue)
    best = model.recommend(range(100), 1, items=ids[n_rated:])
    assert np.mean(best.item % n_kinds == best.user % n_kinds) > 0.9


def test_a_refit_learns_the_features_from_the_new_events_too_if_none_are_kept():
    data = EVENTS.sample(frac=1, random_state=0)
    new, earlier = data[:1500], data[1500:]
    kept = fit(earlier).update(new)
    model = fit(earlier, keep_ratings=False).update(new, history=earlier)
    assert model.last_update_.refitted
    lists = model.recommend(history=data)
    np.testing.assert_allclose(lists.score, kept.recommend().score, rtol=1e-4)


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize("n_new", [10, 1500])
def test_features_survive_an_update_and_a_refit(kind, n_new, keep_ratings):
    data = DATA[kind].sample(frac=1, random_state=0)
    model = fit(data[n_new:], keep_ratings=keep_ratings)
    history = {} if keep_ratings else {"history": data}
    earlier = None if keep_ratings else data[n_new:]
    model.update(data[:n_new], item_features={243: {"genre": GENRES[3]}}, history=earlier)
    assert model.last_update_.refitted == (n_new > 10)
    assert own_genre_share(model.recommend(range(100), 3, items=COLD, **history)) > 0.75
    assert own_genre_share(model.recommend(NEW_USERS, 5, **history)) > 0.9
    assert model.similar_items(243, 1).neighbor[0] % 5 == 3
    if kind == "ratings":
        assert cold_error(model) < cold_error(fit(data)) + 0.02


@pytest.mark.parametrize(("n_users", "keep_ratings"), [(1, True), (100, True), (1, False)])
def test_forgetting_removes_an_ids_features_and_no_others(kind, n_users, keep_ratings, tmp_path):
    users = USERS.assign(town=np.where(USERS.user == 0, "Ambridge", "Borchester"))
    model = BlockSVD(keep_ratings=keep_ratings)
    model.fit(DATA[kind], item_features=ITEMS, user_features=users)
    model.forget(users=range(n_users), items=[3, 203], history=DATA[kind]).save(tmp_path / "model")
    model = BlockSVD.load(tmp_path / "model")
    assert model.user_ids_.tolist() == list(range(n_users, N_USERS + 10))
    assert set(range(N_ITEMS)) - set(model.item_ids_) == {3, 203}
    assert model.feature_report_.set_index("column").n_features["town"] == 1
    assert (model.recommend_for(features={"club": 2}, n=5).item % 5 == 2).all()


def test_an_item_whose_raters_are_forgotten_goes_back_to_its_features(rated):
    before = rated.predict(pairs_of(range(1, 20), [201]))
    rated.update(pd.DataFrame({"user": [0], "item": [201], "rating": [5.0]})).forget(users=0)
    np.testing.assert_allclose(rated.predict(pairs_of(range(1, 20), [201])), before, atol=0.1)


def test_a_file_gives_the_same_lists_without_pickle_or_scikit_learn(model, files, kind):
    pd.testing.assert_frame_equal(model.recommend(), fit(DATA[kind]).recommend())
    assert b"Horror" not in (files / kind).read_bytes()
    code = (
        "import sys; from bsvd_dask import Recommender; "
        "Recommender.load(sys.argv[1]).recommend([0, 400]); print('sklearn' in sys.modules)"
    )
    if kind == "events":
        assert run_python(code, files / kind).strip() == "False"


def test_a_file_whose_features_do_not_fit_is_refused(files, tmp_path):
    with zipfile.ZipFile(files / "ratings") as old, zipfile.ZipFile(tmp_path / "bad", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name.replace("item_indptr", "user_indptr")))
    with pytest.raises(InputError, match="features have the wrong shape"):
        BlockSVD.load(tmp_path / "bad")


def test_the_order_of_rows_changes_no_bit(rated):
    shuffled = [frame.sample(frac=1, random_state=0) for frame in (RATINGS, ITEMS, USERS)]
    model = BlockSVD(n_jobs=1).fit(
        shuffled[0], item_features=shuffled[1], user_features=shuffled[2]
    )
    assert_same_bits(model, rated)


def test_a_cluster_that_keeps_the_data_gives_the_same_model(rated, client):
    import dask.dataframe as dd

    data = dd.from_pandas(RATINGS, npartitions=3)
    other = fit(data, client=client, keep_ratings=False)
    np.testing.assert_array_equal(other.item_factors_, rated.item_factors_)
    lists = other.recommend(history=data)
    np.testing.assert_allclose(lists.score, rated.recommend().score, atol=0.01)


def test_the_commands_take_features(bsvd):
    RATINGS.to_csv("planted.csv", index=False)
    ITEMS.to_csv("items.csv", index=False)
    USERS.to_csv("users.csv", index=False)
    ITEMS[:5].assign(item=range(500, 505)).to_csv("new.csv", index=False)
    both = "--item-features items.csv --user-features users.csv"
    results = json.loads(bsvd(f"train planted.csv --out f.bsvd --json {both}").out)
    assert results["item_features"] == {"item": "id", "genre": "category"}
    assert (results["users"], results["items"]) == (N_USERS + 10, N_ITEMS)
    results = json.loads(bsvd("update f.bsvd --item-features new.csv --out f.bsvd --json").out)
    assert results["new_items"] == 5
    assert cold_error(BlockSVD.load("f.bsvd"), range(500, 505)) < 0.45


@pytest.mark.parametrize(
    ("ratings", "features", "bound"),
    [
        ("ml-latest-small.csv.gz", "ml-latest-small-movies.csv.gz", 0.911 * 1.005),
        ("citeulike-a.csv.gz", "citeulike-a-tags.csv.gz", 0.314 * 0.98),
    ],
)
def test_cold_items_of_real_sets(real_data, ratings, features, bound):
    data = pd.read_csv(real_data / ratings).iloc[:, :3]
    data.columns = ["user", "item", "rating"][: data.shape[1]]
    ids = np.random.default_rng(0).permutation(np.unique(data.item))
    is_cold = data.item.isin(cold := ids[: len(ids) // 5])
    model = BlockSVD().fit(data[~is_cold], item_features=real_data / features)
    test = data[is_cold & data.user.isin(model.user_ids_)]
    if "rating" in data:
        assert model.evaluate(test)["rmse"] < bound
        return
    hits = model.recommend(test.user.unique(), 20, items=cold).merge(test)
    discounts = 1 / np.log2(np.arange(2, 22))
    ideal = discounts.cumsum()[test.user.value_counts().clip(upper=20)[hits.user] - 1]
    assert (discounts[hits["rank"] - 1] / ideal).sum() / test.user.nunique() > bound


@pytest.mark.parametrize("options", [{}, {"by": "next"}, {"exclude_seen": False}])
def test_each_kind_of_list_learns_its_own_weights_for_features(options, tmp_path):
    log = pd.concat([EVENTS, EVENTS[::3]]).sample(frac=1, random_state=0, ignore_index=True)
    log["timestamp"] = pd.to_datetime(log.index, unit="h", origin="2024")
    BlockSVD().fit(log, item_features=ITEMS).save(tmp_path / "model")
    model = BlockSVD.load(tmp_path / "model")
    lists = model.recommend(range(100), 3, items=COLD, **options)
    assert own_genre_share(lists) > 0.8
    assert (model.recommend(**options).item >= N_RATED).mean() < 0.3


def test_an_update_of_one_event_copies_the_list_model_only_once():
    rng, ids = np.random.default_rng(0), np.arange(8000)
    log = pd.DataFrame(rng.integers([3000, len(ids)], size=(45_000, 2)), columns=EVENTS.columns)
    model = BlockSVD().fit(log, item_features=pd.DataFrame({"item": ids, "genre": GENRES[ids % 5]}))
    first, second = log.item.value_counts().index[-2:]
    lists = model.update([(0, first)])._fitted()[ListModel]
    tracemalloc.start()
    model.update([(1, second)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        lists.vectors.nbytes < peak < 1.3 * (lists.vectors.nbytes + sys.getsizeof(lists.neighbors))
    )
