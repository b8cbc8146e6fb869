"""Features lead where events are few or none, in lists and in similar items."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import clicks

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.errors import InputError
from bsvd_dask.features.update import refit_features
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.weights import Audience, Weights

IDS = np.arange(120)
GENRES = pd.DataFrame({"item": IDS, "genre": [f"g{n % 5}" for n in IDS]})
FORMS = {"genres": GENRES, "vectors": (IDS, np.eye(15)[IDS % 5])}
LOG = clicks(400, 120).assign(
    timestamp=lambda log: pd.to_datetime(log.index, unit="h", origin="2024")
)


def assert_features_lead(model):
    similar = model.similar_items(IDS, 5)
    assert (similar.item % 5 == similar.neighbor % 5).mean() > 0.95
    alike = [model.recommend_for([item], 5).item % 5 == item % 5 for item in IDS]
    assert np.mean(alike) > 0.9


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_events", [1, 30, 500])
def test_features_lead_in_a_young_log(n_events, form):
    assert_features_lead(BlockSVD().fit(LOG[:n_events], item_features=FORMS[form]))


def test_features_lead_in_a_large_catalogue_of_few_categories():
    ids = np.arange(25_000)[::-1]
    genres = pd.DataFrame({"item": ids, "genre": [f"g{n % 5}" for n in ids]})
    model = BlockSVD().fit(LOG[:30].assign(item=ids[np.arange(30) % 25]), item_features=genres)
    similar = model.similar_items(ids[:60], 5)
    assert (similar.item % 5 == similar.neighbor % 5).mean() > 0.95
    assert np.mean([model.recommend_for([n], 5).item % 5 == n % 5 for n in ids[:60]]) > 0.9


def test_features_rank_new_items_where_the_other_lists_are_the_most_popular():
    log = clicks(400, 100, per_user=6)
    hits = [pd.DataFrame({"user": range(n % 3, 400, 3), "item": 200 + n}) for n in range(15)]
    model = BlockSVD().fit(pd.concat([log, *hits]), item_features=GENRES)
    lists = model._fitted()[ListModel]
    popular = Weights.zeros()
    popular.popular[0, Audience.EVERYONE] = 1
    weak = replace(lists, weights=dict.fromkeys(lists.weights, popular))
    with model._runner() as runner:
        model._set_model(refit_features(model._fitted().with_part(weak), None, runner))
    new = model.recommend(range(100), 3, items=IDS[100:])
    assert (new.user % 5 == new.item % 5).mean() > 0.8
    assert model.recommend(range(100)).item.isin(IDS[100:]).mean() < 0.3


@pytest.mark.parametrize("first", [LOG, LOG.assign(rating=LOG.item % 5 + 1.0)])
def test_a_model_of_features_alone_serves_and_its_first_update_is_a_fit(first, tmp_path):
    with pytest.warns(UserWarning, match="features alone"):
        BlockSVD().fit(LOG[:0], item_features=GENRES[:-1]).save(tmp_path / "model")
    model = BlockSVD.load(tmp_path / "model").update(LOG[:0], item_features=GENRES[-1:])
    assert_features_lead(model)
    assert len(model.recommend([7], 3)) == 3
    assert model.recommend().empty
    assert model.update(first).last_update_.refitted
    expected = BlockSVD().fit(first, item_features=GENRES).recommend()
    np.testing.assert_allclose(model.recommend().score, expected.score, atol=0.01)


def test_a_fit_needs_events_or_features():
    assert_features_lead(BlockSVD().fit(None, item_features=GENRES))
    with pytest.raises(InputError, match="no ratings"):
        BlockSVD().fit(LOG[:0])


def test_a_model_of_features_alone_forgets():
    people = {1: {"town": "Ambridge"}, 2: {"town": "Borchester"}}
    model = BlockSVD().fit(None, item_features=GENRES, user_features=people)
    model.forget(users=[1], items=[5])
    assert model.user_ids_.tolist() == [2]
    assert model.feature_report_.set_index("column").n_features["town"] == 1
    reranked = model.rerank(pd.DataFrame({"user": 3, "item": [0, 1]}))
    assert len(reranked) == 2
    assert 5 not in model.recommend_for([0], 200).item.tolist()


def test_the_commands_start_from_features_alone(bsvd):
    for name, table in {"none": LOG[:0], "young": LOG[:30], "genres": GENRES}.items():
        table.to_csv(f"{name}.csv", index=False)
    assert "features alone" in bsvd("train none.csv --item-features genres.csv --out m.bsvd").err
    assert_features_lead(BlockSVD.load("m.bsvd"))
    results = json.loads(bsvd("update m.bsvd young.csv --out m.bsvd --json").out)
    assert (results["n_ratings"], results["refitted"]) == (30, True)
    assert_features_lead(BlockSVD.load("m.bsvd"))


def test_the_rarer_an_item_is_the_more_its_features_decide_its_neighbours():
    """The item 0 has the genre 1, and the users of the genre 0."""
    log, shares = clicks(1000, 120), []
    genres = GENRES.assign(genre=GENRES.genre.mask(GENRES.item == 0, "g1"))
    for n in (3, 1000):
        thinned = log[(log.item != 0) | (log.groupby("item").cumcount() < n)]
        similar = BlockSVD().fit(thinned, item_features=genres).similar_items(0, 10)
        shares.append((similar.neighbor % 5 == 1).mean())
    assert shares == [1, 0]


def test_a_recent_animated_film_is_like_other_animated_films(real_data):
    films = real_data / "ml-latest-small-movies.csv.gz"
    model = BlockSVD().fit(real_data / "ml-latest-small.csv.gz", item_features=films)
    frozen, genres = 106696, pd.read_csv(films, index_col=0).genres
    similar = genres[model.similar_items(frozen, 5).neighbor]
    assert similar.str.contains("Animation").sum() >= 3
    assert not similar.str.contains("Thriller").any()


def test_ratings_and_features_together_find_the_neighbours_of_thinned_films(real_data):
    pairs = read_ratings(real_data / "ml-1m.dat.gz").to_pandas().sample(frac=1, random_state=0)
    films, features = np.unique(pairs.item)[::5], real_data / "ml-1m-movies.dat.gz"
    places = pairs.groupby("item").cumcount().where(pairs.item.isin(films), -1)

    def neighbours(most, **given):
        model = BlockSVD().fit(pairs[places < most], **given)
        return model.similar_items(films, 10)[["item", "neighbor"]]

    truth = neighbours(np.inf)
    alone = neighbours(10), neighbours(0, item_features=features)
    both = neighbours(10, item_features=features)
    assert len(truth.merge(both)) > max(len(truth.merge(each)) for each in alone)
