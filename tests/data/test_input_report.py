"""What is said about the input, and what a model remembers of how it was read."""

import json
import pickle
import warnings

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import assert_same_bits, triples
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.data import ratings as ratings_module
from bsvd_dask.errors import InputWarning


def quick():
    return BlockSVD(2, n_epochs=1, ranking=False)


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    ours = [w for w in caught if w.category is InputWarning]
    assert all(w.filename == __file__ for w in ours)
    return [str(w.message) for w in ours]


@pytest.fixture(scope="module")
def small(train):
    return train[:3000].reset_index(drop=True)


@pytest.fixture(scope="module")
def untidy(small):
    rated = small.assign(rating=small.rating.where(small.index % 10 > 0, -1))
    return pd.concat([rated, rated[1:4], rated[5:7].assign(user=np.nan)], ignore_index=True)


def test_every_caller_gives_the_same_report_once(untidy, small, bsvd):
    expected = read_ratings(untidy).describe()["warnings"]
    assert [text.split(",")[0][:12] for text in expected] == ["2 of 3", "3 of 3", "The rating -"]
    assert "missing=-1" in expected[2]
    model = quick()
    assert said(lambda: model.fit(untidy)) == expected
    assert (model.input_report_["skipped"], model.input_report_["repeats"]) == (2, 3)
    assert said(lambda: model.update(untidy)) == expected
    assert said(lambda: quick().fit(dask.dataframe.from_pandas(untidy, 3))) == expected
    assert said(lambda: quick().fit(read_ratings(untidy).split()[0])) == expected

    untidy.to_csv("u.csv", index=False)
    for line in ("train u.csv --test-size 0.1 --epochs 1", "update m.bsvd u.csv"):
        printed = bsvd(f"{line} --out new.bsvd --json")
        assert json.loads(printed.out)["warnings"] == expected
        with_flags = [text.replace("missing=-1", "--missing=-1") for text in expected]
        assert [printed.err.count(text) for text in with_flags] == [1, 1, 1]


def test_an_update_that_refits_warns_once(small, untidy):
    model = quick().fit(small[:500])
    assert said(lambda: model.update(untidy)) == read_ratings(untidy).describe()["warnings"]
    assert model.last_update_.refitted


def test_a_lazy_source_is_judged_once(untidy, monkeypatch):
    made, make = [], ratings_module.make_report
    monkeypatch.setattr(ratings_module, "make_report", lambda *a: made.append(1) or make(*a))
    lazy = read_ratings(dask.dataframe.from_pandas(untidy, 2))
    assert said(lambda: quick().fit(lazy)) == lazy.describe()["warnings"]
    assert made == [1]


@pytest.mark.parametrize(
    ("scale", "sentinel", "share"),
    [
        (range(1, 6), -1, 0.2),
        (range(1, 11), -1, 0.001),
        (range(6), -1, 0.1),
        (range(1, 6), 0, 0.4),
        (range(1, 6), 99, 0.1),
        (range(1, 6), 9, 0.1),
        (range(1, 6), 999, 0),
        (range(60, 101), 0, 0.01),
        (np.linspace(0, 1, 999), -1, 0.3),
        (np.linspace(-10, 10, 999), 99, 0.5),
    ],
)
def test_a_value_far_off_the_scale_is_named(small, scale, sentinel, share):
    values = np.random.default_rng(0).choice(scale, len(small))
    assert read_ratings(small.assign(rating=values)).describe()["warnings"] == []
    values[: max(int(share * len(values)), 1)] = sentinel
    (warning,) = read_ratings(small.assign(rating=values)).describe()["warnings"]
    assert f"missing={sentinel}" in warning


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.choice([-1, 1], n),
        lambda rng, n: rng.choice([-1, 0, 1], n, p=[0.2, 0.3, 0.5]),
        lambda rng, n: rng.choice([1, 2, 3, 4, 5], n, p=[0.01, 0.01, 0.03, 0.1, 0.85]),
        lambda rng, n: rng.choice([1, 3, 4, 5], n),
        lambda rng, n: np.ceil(rng.lognormal(2, 2, n)),
        lambda rng, n: rng.normal(0, 1, n),
    ],
)
def test_other_scales_are_not_faults(small, draw):
    values = draw(np.random.default_rng(0), len(small))
    assert read_ratings(small.assign(rating=values)).describe()["warnings"] == []


@pytest.mark.parametrize(
    "name", ["ml-100k.tsv", "movietweetings.dat", "amazon-toys.csv", "tripadvisor.csv"]
)
def test_real_sets_give_no_warning(real_data, name):
    assert read_ratings(real_data / f"{name}.gz").describe()["warnings"] == []


def test_guesses_and_placeholders_are_reported(small):
    def only_warning(frame):
        (warning,) = read_ratings(frame).describe()["warnings"]
        return warning

    assert "'kettle' was taken for the item" in only_warning(
        small.rename(columns={"item": "kettle"})
    )
    assert 'method="implicit"' in only_warning(small.rename(columns={"rating": "plays"}))
    for odd in ("#N/A", "NA", "\N{FULLWIDTH DIGIT SEVEN}"):
        users = small.user.astype(str).where(small.index > 0, odd)
        assert f"numbers except {odd!r}" in only_warning(small.assign(user=users))


def test_a_first_line_that_may_be_pandas_header_is_reported(read):
    (warning,) = read("0,1,2\n0,6,3\n").describe()["warnings"]
    assert "skip_rows=1" in warning
    assert [len(read("0,1,2\n0,6,3\n", skip_rows=n)) for n in (0, 1)] == [2, 1]


@pytest.mark.parametrize(("last_row", "n_warnings"), [("", 0), ("2,3,\n", 1), (",3,4\n", 1)])
def test_rows_that_missing_marks_are_counted_without_a_warning(read, last_row, n_warnings):
    content = "user,item,rating\n1,1,3\n1,2,4\n2,1,-1\n2,2,skipped\n" + last_row
    summary = read(content, missing=[-1, "skipped"]).describe()
    assert (summary["skipped"], len(summary["warnings"])) == (2 + n_warnings, n_warnings)


def test_a_batch_may_have_each_user_once(small):
    batch = np.column_stack([np.arange(5000, 5040), small.item[:40], np.full(40, 5)])
    assert said(lambda: quick().fit(small).update(batch)) == []


FORMS = {
    "own names": (
        lambda frame: frame.assign(score=1).set_axis(["a", "b", "c", "score"], axis=1).to_csv(),
        {"user": "a", "item": "b", "rating": "c"},
    ),
    "named by position": (
        lambda frame: frame.set_axis(["item", "user", "x"], axis=1).to_csv(index=False),
        {"user": 0, "item": 1, "rating": 2},
    ),
    "item first": (
        lambda frame: frame[["item", "user", "rating"]].to_csv(index=False, header=False),
        {"user": 1, "item": 0},
    ),
    "counts above": (
        lambda frame: "9 9 3\n" + frame.to_csv(index=False, header=False, sep=" "),
        {"skip_rows": 1},
    ),
    "missing": (
        lambda frame: frame.to_csv(index=False) + "1,998,-1\n1,999,skipped\n",
        {"missing": [-1, "skipped"]},
    ),
    "no times": (lambda frame: frame.assign(date="soon").to_csv(), {"timestamp": False}),
    "wide": (
        lambda frame: frame.pivot(index="user", columns="item", values="rating").to_csv(),
        {"layout": "wide"},
    ),
    "encoding": (
        lambda frame: frame.rename(columns={"user": "кто"}).to_csv(index=False),
        {"encoding": "cp1251", "user": "кто"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_tomorrows_file_is_read_as_the_training_file_was(form, small, held_out, tmp_path):
    write, options = FORMS[form]
    today = held_out[:50]
    for name, frame in {"past.csv": small, "today.csv": today}.items():
        (tmp_path / name).write_text(write(frame), options.get("encoding"))
    quick().fit(read_ratings(tmp_path / "past.csv", **options)).save(tmp_path / "m.bsvd")
    model = load(tmp_path / "m.bsvd")
    assert triples(model.read_ratings(tmp_path / "today.csv")) == triples(today)
    scores = model.evaluate(today.to_numpy())  # a wide file sums the errors in another order
    assert model.evaluate(tmp_path / "today.csv") == pytest.approx(scores, rel=1e-12)

    # A source of another form is read by the usual rules.
    today.set_axis(["userId", "movieId", "stars"], axis=1).to_csv(tmp_path / "p.csv", index=False)
    assert triples(model.read_ratings(tmp_path / "p.csv")) == triples(today)

    expected = load(tmp_path / "m.bsvd").update(today.to_numpy())
    assert_same_bits(model.update(tmp_path / "today.csv"), expected)
    model.update(small.assign(user=small.user + 10**4, item=small.item + 10**4).to_numpy())
    model = pickle.loads(pickle.dumps(model))
    assert triples(model.read_ratings(tmp_path / "today.csv")) == triples(today)


def test_remembered_rows_are_not_skipped_where_they_hold_ratings(small, tmp_path):
    body = small.to_csv(index=False, header=False)
    (tmp_path / "past.csv").write_text("600,300\n" + body)
    (tmp_path / "today.csv").write_text(body)
    model = quick().fit(read_ratings(tmp_path / "past.csv", skip_rows=1))
    assert len(model.read_ratings(tmp_path / "today.csv")) == len(small)


def test_commands_need_the_options_once(bsvd, small):
    renamed = small.set_axis(["taster", "wine", "verdict"], axis=1)
    renamed.assign(verdict=renamed.verdict.where(renamed.index > 9, -1)).to_csv("w.csv")
    flags = "--user-column taster --item-column wine --rating-column verdict"
    bsvd(f"train w.csv --epochs 1 --out w.bsvd {flags} --missing -1 --missing none")
    for line in ("update w.bsvd w.csv --out w.bsvd", "evaluate w.bsvd w.csv --history w.csv"):
        assert json.loads(bsvd(f"{line} --json").out)["n_ratings"] == len(small) - 10
    predicted = [row["prediction"] for row in json.loads(bsvd("predict w.bsvd w.csv --json").out)]
    model = load("w.bsvd")
    for pairs in (renamed, renamed[:3], dask.dataframe.from_pandas(renamed, 2)):
        np.testing.assert_allclose(model.predict(pairs), predicted[: len(pairs)], rtol=1e-6)


def test_scikit_learns_conventions(small):
    pairs, y = small[["user", "item"]], small.rating
    model = quick().fit(pairs, y)
    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (2, ["user", "item"])
    assert not hasattr(quick().fit(small).fit(small.to_numpy()), "feature_names_in_")

    weights = np.arange(len(y)) < 100
    assert model.score(pairs, y, weights) == pytest.approx(model.score(pairs[:100], y[:100]))
    assert not has_fit_parameter(model, "sample_weight")
    with pytest.raises(ValueError, match="does not support sample_weight"):
        model.fit(pairs, y, sample_weight=weights)
    with pytest.raises(TypeError, match="validaton"):
        model.fit(pairs, y, validaton=small)

    with sklearn.config_context(enable_metadata_routing=True):
        cloned = clone(model.set_fit_request(validation=True))
        assert cloned.get_metadata_routing().fit.requests["validation"] is True
    assert not hasattr(cloned, "user_ids_")
