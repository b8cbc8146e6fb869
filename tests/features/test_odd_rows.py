"""Changes to some columns of features, and rows that are private or extreme."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import clicks
from scipy import sparse

from bsvd_dask import BlockSVD
from bsvd_dask.errors import InputWarning

EVENTS, IDS, COLD = clicks(), np.arange(240), np.arange(200, 240)
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(5, 15))[IDS % 5] + RNG.normal(0, 0.3, (240, 15))
GENRES = [f"genre{n % 5}" for n in IDS]


def scores(model, items=COLD):
    return model.recommend(range(100), len(items), items=items).sort_values(["user", "item"]).score


@pytest.mark.parametrize("role", ["item", "user"])
@pytest.mark.parametrize("column", ["price", "flag_1", "dimension_1"])
def test_an_update_of_one_column_keeps_the_others(role, column):
    ids = np.arange(240 if role == "item" else 400)
    rng, option = np.random.default_rng(0), f"{role}_features"
    table = pd.DataFrame({"genre": [f"g{n % 5}" for n in ids], "price": ids % 5 * 10.5})
    table = table.join(pd.DataFrame(rng.integers(2, size=(len(ids), 12))).add_prefix("flag_"))
    table = table.join(pd.DataFrame(VECTORS[ids % 240]).add_prefix("dimension_"))
    table.insert(0, role, ids)
    changed = table[-5:].assign(**{column: table[column][-5:].to_numpy()[::-1]})

    def updated(features):
        model = BlockSVD().fit(EVENTS, **{option: table}).update(**{option: features})
        side = model._model.parts[-1].sides[role == "item"]
        return side.matrix

    whole, part = updated(changed), updated(changed[[role, column]])
    np.testing.assert_array_equal(part.indices, whole.indices)
    np.testing.assert_allclose(part.data, whole.data, atol=1e-6)


def test_a_mapping_changes_only_what_it_names():
    table = pd.DataFrame({"item": IDS, "genre": GENRES, "price": IDS % 7 + 0.5})
    model = BlockSVD().fit(EVENTS, item_features=table)
    before = scores(model)
    model.update(item_features={201: {"price": 5.5}, 202: {"genre": "genre2"}})
    np.testing.assert_allclose(scores(model), before)
    model.update(item_features={201: {"price": 1.5}, 202: {"genre": "genre3"}})
    assert model.similar_items([201, 202], 1).neighbor.mod(5).tolist() == [1, 3]


@pytest.mark.parametrize("n_users", [20, 400])
def test_no_stored_number_is_one_persons_value(n_users, tmp_path):
    rng = np.random.default_rng(0)
    salaries = np.sort(rng.choice(np.arange(20_001, 90_000, 2), n_users, replace=False))
    salaries[-1] = 1_000_000
    vectors = rng.normal(size=(n_users, 3))
    vectors[:-1, 2], vectors[-1, 2] = np.nan, 123.456
    users = pd.DataFrame({"user": range(n_users), "salary": salaries, "taste": list(vectors)})
    users["town"] = ["Leeds"] * (n_users - 1) + ["Ambridge"]
    model = BlockSVD().fit(EVENTS[EVENTS.user < n_users], user_features=users)
    model.forget(users=n_users - 1).save(tmp_path / "m.bsvd")
    with zipfile.ZipFile(tmp_path / "m.bsvd") as file:
        salary, taste, _ = json.loads(file.read("header.json"))["user_features"]["groups"]
    assert len(salary["knots"]) > 8
    assert max(salary["knots"]) < 100_000
    assert not set(salary["knots"]) & set(salaries)
    assert abs(taste["means"][2] - 123.456) > 1
    assert abs(taste["means"][:2] - vectors[:, :2].mean(axis=0)).min() > 1e-4
    assert model.feature_report_.set_index("column").n_features["town"] == 1


MANY = [f"t{n}" for n in range(20_000)]
ODD_CELLS = {
    "a huge price": (list(IDS % 5 * 10 + RNG.random(240)), 1e30),
    "the largest float": (list(IDS % 5 * 10 + RNG.random(240)), -1.7e308),
    "an infinite price": (list(IDS % 5 * 10 + RNG.random(240)), np.inf),
    "a huge vector": (list(VECTORS), VECTORS[0] * 1e30),
    "a vector past float32": (list(VECTORS), VECTORS[0] * 1e300),
    "an infinite vector": (list(VECTORS), VECTORS[0] * np.inf),
    "a vector of many dimensions": (list(VECTORS), np.ones(20_000)),
    "many tags": (GENRES, "|".join(MANY + GENRES)),
    "many tags with commas": (
        [f"{g}, colour{n % 3}" for n, g in enumerate(GENRES)],
        ",".join(MANY),
    ),
    "tags among text": ([f"{'abcde'[n % 5] * 4} in a size {n}" for n in IDS], "|".join(MANY)),
}


@pytest.mark.parametrize("odd_item", [0, 200])
@pytest.mark.parametrize("name", ODD_CELLS)
def test_one_odd_cell_does_not_steer_the_model(name, odd_item):
    cells, odd = ODD_CELLS[name]
    usual = BlockSVD().fit(EVENTS, item_features=pd.DataFrame({"item": IDS, "x": cells}))
    table = pd.DataFrame({"item": IDS, "x": [*cells[:odd_item], odd, *cells[odd_item + 1 :]]})
    if name == "a vector of many dimensions":
        with pytest.warns(InputWarning, match="1 cells in 'x' lack the usual 15"):
            model = BlockSVD().fit(EVENTS, item_features=table)
    else:
        model = BlockSVD().fit(EVENTS, item_features=table)
    assert np.corrcoef(scores(model, COLD[1:]), scores(usual, COLD[1:]))[0, 1] > 0.95
    assert (model.recommend().item == 200).sum() <= 80  # the users who like its genre
    assert model.feature_report_.n_features.sum() < 5000


def test_a_huge_value_in_a_sparse_vector_changes_no_score():
    matrix = np.eye(5)[IDS % 5]
    usual = BlockSVD().fit(EVENTS, item_features=(IDS, sparse.csr_array(matrix)))
    matrix[0, 0] = 3e38
    model = BlockSVD().fit(EVENTS, item_features=(IDS, sparse.csr_array(matrix)))
    np.testing.assert_allclose(scores(model), scores(usual), atol=1e-4)
