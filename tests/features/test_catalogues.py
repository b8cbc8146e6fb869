"""Catalogues as shops keep them: which column has the ids, what the others hold, and titles."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import clicks

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.errors import InputError, InputWarning
from bsvd_dask.recommender import titles

LOGS = Path(__file__).parents[1] / "inputs" / "logs"
EVENTS, IDS = clicks(60, 50), np.arange(60)
RNG = np.random.default_rng(0)
VECTORS = (RNG.normal(size=(5, 8))[IDS % 5] + RNG.normal(0, 0.3, (60, 8))).round(4)
GENRES = [f"genre{n % 5}" for n in IDS]
WORDS = ["soft", "wool", "steel", "light", "garden", "travel", "classic", "red"]


def fit(features, events=EVENTS):
    return BlockSVD(n_jobs=1).fit(events, item_features=features)


def kinds(model):
    return model.feature_report_.groupby("column").taken_as.agg(" and ".join).to_dict()


def encoded(model):
    """Each item's features, as a table with a column for each key."""
    features = model._model.parts[-1].items
    matrix = features.matrix
    index = [model.item_ids_[matrix.rows], features.space.keys[matrix.indices]]
    return pd.Series(matrix.data, index).unstack(fill_value=0)


def table(cells):
    return pd.DataFrame({"item": IDS[: len(cells)], "x": pd.Series(list(cells), dtype=object)})


# Vectors, properties and tags


def test_the_shops_vectors_and_properties_place_its_new_items():
    for name, expected in {
        "embedding.csv": {"item": "id", "embedding": "vector", "price": "number"},
        "key_value.csv": {"itemid": "id"}
        | {"category": "category"}
        | dict.fromkeys(["size", "colour", "stock"], "number"),
    }.items():
        model = fit(LOGS / name, LOGS / "shop.csv")
        assert kinds(model) == expected
        similar = model.similar_items(range(60, 72), 3)
        assert (similar.item % 6 == similar.neighbor % 6).mean() > 0.9


SPELLINGS = {
    "json": lambda v: json.dumps(v.tolist()),
    "numpy": str,
    "spaces": lambda v: " ".join(map(str, v)),
    "postgres": lambda v: "{" + ",".join(map(str, v)) + "}",
    "bars": lambda v: "|".join(map(str, v)),
    "scalars": lambda v: str(list(v)),
}


@pytest.mark.parametrize("form", [*SPELLINGS, "parquet", "jsonl", "indented", "wrapped"])
def test_a_vector_is_the_same_however_it_is_saved(form, tmp_path):
    frame, path = table(VECTORS), tmp_path / "items"
    if form in SPELLINGS:
        table([*map(SPELLINGS[form], VECTORS)]).to_csv(path, index=False)
    elif form == "parquet":
        frame.to_parquet(path)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        records = json.loads(frame.to_json(orient="records"))
        path.write_text(json.dumps({"items": records}, indent=2 if form == "indented" else None))
    pd.testing.assert_frame_equal(encoded(fit(path)), encoded(fit(frame)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([str(v[: 4 + n % 4].tolist()) for n, v in enumerate(VECTORS)], "differ in length"),
        ([np.array2string(v, threshold=3) for v in VECTORS], "cut short"),
        ([v.tobytes() for v in VECTORS], "'x' of item_features holds bytes"),
        ([genre.encode() for genre in GENRES], "'x' of item_features holds bytes"),
    ],
)
def test_a_column_that_would_be_misread_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        fit(table(cells))


@pytest.mark.parametrize("header", ["item_id:token\tclass:token_seq", "item\tclass"])
def test_words_between_spaces_are_tags(header, tmp_path):
    rows = (LOGS / "token_seq.item").read_text().splitlines()[1:]
    (tmp_path / "items").write_text("\n".join([header, *rows]))
    report = fit(tmp_path / "items").feature_report_
    assert (report.taken_as[1], report.n_features[1]) == ("tags", 18)


@pytest.mark.parametrize("names", [("property", "value"), ("meta_key", "meta_value"), ("a", "b")])
def test_rows_of_property_and_value_are_as_good_as_columns(names):
    wide = pd.DataFrame({"item": IDS, "genre": GENRES, "price": IDS % 7 + 0.5})
    long = wide.melt("item", var_name=names[0], value_name=names[1]).sample(frac=1, random_state=0)
    model, expected = fit(long), fit(wide)
    pd.testing.assert_frame_equal(encoded(model), encoded(expected))
    rows = [(51, "price", 3.5), (52, "genre", "genre0"), (99, "genre", "genre1")]
    model.update(item_features=pd.DataFrame(rows, columns=long.columns))
    expected.update(item_features={item: {key: value} for item, key, value in rows})
    pd.testing.assert_frame_equal(encoded(model), encoded(expected))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"attribute": [f"k{n % 7}" for n in range(120)], "x": 0.5}, {f"k{n}" for n in range(7)}),
        ({"name": IDS.repeat(2).astype(str) + " b", "value": 0.5}, {"name", "value"}),
        ({"tag": [f"t{n % 7}" for n in range(120)], "source": "web"}, {"tag", "source"}),
    ],
)
def test_only_rows_of_properties_are_pivoted(columns, expected):
    assert set(kinds(fit(pd.DataFrame({"item": IDS.repeat(2)} | columns)))) == {"item", *expected}


def test_bins_and_batches_of_one_vector_are_read():
    model = fit(table(VECTORS[:, None].tolist()).assign(band=pd.cut(IDS, 3)))
    assert kinds(model)["x"] == "vector"
    assert len(encoded(model).iloc[:, 8:].drop_duplicates()) == 3


def test_row_numbers_are_no_ids_for_an_update():
    model = fit(table(VECTORS[:, 0]).assign(genre=GENRES))
    with pytest.raises(InputError, match=r"no ids\. Add the column 'item'"):
        model.update(item_features=pd.DataFrame({"x": [0.5], "genre": "genre1"}))


def test_numbers_are_the_same_with_either_decimal_mark():
    prices = (10 ** RNG.uniform(-1, 4, 60)).round(3)
    english = [f"{price:,}" for price in prices]
    german = [price.translate(str.maketrans(",.", ".,")) + " €" for price in english]
    for cells in english, german:
        pd.testing.assert_frame_equal(encoded(fit(table(cells))), encoded(fit(table(prices))))


# One odd cell


def some(rng, n):
    return rng.choice(WORDS, n, replace=False).tolist()


COLUMNS = [
    ("number", lambda rng: rng.uniform(1, 100)),
    ("number", lambda rng: int(rng.integers(5))),
    ("number", lambda rng: f"${rng.uniform(1, 3000):,.2f}"),
    ("number", lambda rng: f"2024-01-{rng.integers(10, 29)}"),
    ("category", lambda rng: rng.choice(["red", "dark blue", "green"]).item()),
    ("tags", lambda rng: "|".join(some(rng, 2))),
    ("tags", lambda rng: ", ".join(some(rng, 3))),
    ("tags", lambda rng: " ".join(some(rng, 3))),
    ("tags", lambda rng: " ".join(map(str, rng.choice(12, rng.integers(2, 6), replace=False)))),
    ("tags", lambda rng: some(rng, 2)),
    ("tags", lambda rng: rng.choice(12, 3, replace=False).tolist()),
    ("text", lambda rng: " ".join(some(rng, 5)).upper()),
    ("text and year", lambda rng: f"{some(rng, 1)[0]} ({rng.integers(1950, 2020)})"),
    ("vector", lambda rng: rng.normal(size=4)),
    ("vector", lambda rng: rng.integers(-100, 100, 8).tolist()),
    ("vector", lambda rng: str(rng.normal(size=4).round(3).tolist())),
]
ODD = [
    lambda cell: f"{cell} | SALE",
    lambda _: "on request",
    lambda _: "a, b; c > d",
    lambda _: " ".join(f"word{n}" for n in range(500)),
    lambda _: 0.5,
    lambda _: 7,
    lambda _: None,
    lambda _: ["a", "b"],
    lambda _: [0.1, 0.2],
    lambda _: "[0.1, 0.2]",
    lambda _: "[0.1, ..., 0.2]",
    lambda _: b"\xff\x00",
    lambda _: {"a": 1},
]


@pytest.mark.parametrize("seed", range(len(COLUMNS)))
def test_one_cell_never_changes_a_columns_kind(seed):
    (kind, make), rng = COLUMNS[seed], np.random.default_rng(seed)
    for spoil in ODD:
        cells = [make(rng) for _ in range(rng.integers(24, 60))]
        row = rng.integers(len(cells))
        cells[row] = spoil(cells[row])
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            model = BlockSVD(method="avgb").fit([(0, 0, 1), (0, 1, 2)], item_features=table(cells))
            assert kinds(model)["x"] == kind, cells[row]
            # In an update, the cell beside it is read as it was in the fit.
            later = table([cells[row], cells[row - 1]]).assign(item=[100, 101])
            features = encoded(model.update(item_features=later))
        assert kinds(model)["x"] == kind
        np.testing.assert_allclose(features.loc[101], features.loc[(row - 1) % len(cells)], 1e-6)


def test_text_among_numbers_and_among_ids_gets_a_warning():
    with pytest.warns(InputWarning, match="1 cells in 'x' that are not numbers.*'on request'"):
        fit(table([*VECTORS[1:, 0], "on request"]))
    footer = table(GENRES).assign(item=[*IDS[:-1], "Total"])
    with pytest.warns(InputWarning, match="1 ids of item_features are text, such as 'Total'"):
        fit(footer)
    with pytest.warns(UserWarning, match="all item ids now are"):
        fit(table(GENRES)).update(item_features=footer)


# The ids


def test_the_ids_of_a_shops_products_are_in_a_later_column():
    products = pd.read_csv(LOGS / "feature_id_products.csv")
    roles = {"user": "Email", "item": "Lineitem sku", "rating": False, "timestamp": False}
    model = fit(
        LOGS / "feature_id_products.csv", read_ratings(LOGS / "feature_id_orders.csv", **roles)
    )
    assert kinds(model)["Variant SKU"] == "id"
    new = products[:3].assign(**{"Variant SKU": ["N-0", "N-1", "N-2"]})
    model.update(item_features=new).fold_in(item_features={"N-3": {"Type": "Knit"}})
    assert set(model.item_ids_) == {*products["Variant SKU"], "N-0", "N-1", "N-2", "N-3"}
    lists = model.recommend(
        model.user_ids_[0], titles=LOGS / "feature_id_products.csv", min_ratings=1
    )
    assert lists.title.tolist() == products.set_index("Variant SKU").Title[lists.item].tolist()


def test_one_odd_price_does_not_hide_the_header(tmp_path):
    products = pd.read_csv(LOGS / "feature_id_products.csv", dtype=str)
    products.loc[0, "Variant Price"] = "#REF!"
    products.to_csv(tmp_path / "p.csv", index=False)
    with pytest.warns(InputWarning, match="1 cells in 'Variant Price'"):
        model = fit(tmp_path / "p.csv", EVENTS.assign(item="SKU-" + EVENTS.item.astype(str)))
    assert kinds(model)["Variant Price"] == "number"


def test_ids_may_be_written_with_an_exponent(tmp_path):
    np.savetxt(tmp_path / "p.csv", np.c_[IDS, IDS % 6 / 4], delimiter=",")
    assert fit(tmp_path / "p.csv").item_ids_.tolist() == list(IDS)


SHUFFLED = RNG.permutation(np.arange(5, 65))  # lacks five of the rated ids


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"row": IDS, "{}_id": SHUFFLED}, "{}_id"),
        ({"id": IDS, "{}_id": SHUFFLED}, "{}_id"),
        ({"rank": IDS[::-1], "{}": SHUFFLED}, "{}"),
        ({"Unnamed: 0": IDS, "code": SHUFFLED}, "code"),
        ({"price": IDS + 0.5, "stock": IDS % 9, "code": SHUFFLED}, "code"),
        ({"id": IDS + 1000, "code": SHUFFLED}, "code"),
        ({"id": IDS, "{}_id": IDS * 12}, "id"),
        ({"row": IDS, "code": SHUFFLED}, "'row', 'code' match the {}s"),
        ({"a": IDS[::-1], "b": RNG.permutation(IDS)}, "'a', 'b' match the {}s"),
        ({"{}": IDS + 1000, "row": IDS, "stock": IDS % 40}, "no id in common"),
    ],
)
@pytest.mark.parametrize("role", ["item", "user"])
def test_the_ids_are_the_column_that_matches_best(role, columns, expected):
    frame = pd.DataFrame({name.format(role): cells for name, cells in columns.items()})
    features = {f"{role}_features": frame.assign(genre=GENRES)}
    if expected in columns:
        taken = kinds(BlockSVD(n_jobs=1).fit(EVENTS, **features))
        assert taken[expected.format(role)] == "id"
        assert taken.keys() >= set(frame)
    else:
        with pytest.raises(InputError, match=expected.format(role)):
            BlockSVD().fit(EVENTS, **features)


# Titles


def test_titles_may_be_a_mapping_or_a_table(tmp_path):
    model, names = fit(None), {n: f"Thing {n}" for n in range(60)}
    frame = pd.DataFrame({"year": 1990, "label": names.values(), "code": names.keys()})[::-1]
    for source in names, pd.Series(names), frame, {n: {"name": names[n]} for n in names}:
        lists = model.recommend([0, 1], titles=source)
        assert lists.title.tolist() == lists.item.map(names).tolist()
    names[lists.item[0]] = "Changed"
    assert model.recommend(0, titles=names).title[0] == "Changed"
    model.similar_items(1, titles=frame, out=tmp_path / "near.csv")
    assert pd.read_csv(tmp_path / "near.csv").title.str.startswith("Thing").all()


def test_a_file_of_titles_is_read_again_only_after_a_change(tmp_path, monkeypatch):
    model, path, reads, read = fit(None), tmp_path / "titles.csv", [], titles.read_table
    monkeypatch.setattr(titles, "read_table", lambda *given: reads.append(1) or read(*given))
    for word in "Old", "New":
        pd.DataFrame({"item": IDS, "title": word}).to_csv(path)
        for _ in range(3):
            assert set(model.recommend(0, titles=path).title) == {word}
    assert len(reads) == 2
    model.update([(0, 55), (1, 55)])
    assert model.recommend(2, items=[55], titles=path).title.tolist() == ["New"]
