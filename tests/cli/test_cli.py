import io
import json
import subprocess
import sys
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import assert_same_bits, run_python, triples

from bsvd_dask import BlockSVD, load, read_ratings


def test_train_reports_what_the_library_does(bsvd, train):
    out, err = bsvd("train r.csv --out new --test-size 0.2 --factors 8 --epochs 5 --seed 3 --json")
    part, test = read_ratings(train).split(0.2, random_state=3)
    model = BlockSVD(8, n_epochs=5, random_state=3).fit(part)
    assert_same_bits(load("new"), model)
    assert json.loads(out).items() >= model.evaluate(test).items()
    assert "user = user, item = item, rating = rating" in err


def test_train_on_local_workers(bsvd, fitted):
    bsvd("train r.csv --out new --workers 2")
    assert_same_bits(load("new"), fitted)


def test_the_goal_on_movielens_1m(real_data, tmp_path):
    command = [sys.executable, "-m", "bsvd_dask", "train", real_data / "ml-1m.dat.gz"]
    out = subprocess.check_output(
        [*command, "--test-size", "0.2", "--out", tmp_path / "m"], text=True
    )
    assert float(out.partition("test RMSE")[2].split()[0]) <= 0.852


def test_demo(bsvd):
    out, err = bsvd("demo r.csv")
    assert "test RMSE" in out
    assert "baseline RMSE" in out
    assert "20/20" in err


def test_evaluate(bsvd, fitted, train):
    assert json.loads(bsvd("evaluate m.bsvd r.csv --json").out) == fitted.evaluate(train)


def test_predict_in_every_form(bsvd, fitted, train):
    train[:50].to_csv("p.csv", columns=["item", "user"], index=False)
    frames = [
        pd.read_csv(io.StringIO(bsvd("predict m.bsvd p.csv").out)),
        pd.DataFrame(json.loads(bsvd("predict m.bsvd p.csv --json").out)),
    ]
    for name, read in {
        "o.csv": pd.read_csv,
        "o.parquet": pd.read_parquet,
        "o.xlsx": partial(pd.read_excel, engine="openpyxl"),
    }.items():
        bsvd(f"predict m.bsvd p.csv --out {name}")
        frames.append(read(name))
    for frame in frames:
        np.testing.assert_array_equal(frame[["user", "item"]], train[:50][["user", "item"]])
        np.testing.assert_allclose(frame.prediction, fitted.predict(train[:50]))


def test_ids_stay_text_in_every_file(bsvd):
    ids = ["=1+1", "007", "@x", "http://a.example", 'a"b,c', "NA", "{=1}"]
    pd.DataFrame({"user": ids, "item": 2**60 + 1}).to_csv("p.csv", index=False)
    assert "7 of 7 pairs" in bsvd("predict m.bsvd p.csv --out o.xlsx").err
    rows = list(openpyxl.load_workbook("o.xlsx").active.iter_rows(min_row=2))
    assert [(row[0].value, row[0].data_type) for row in rows] == [(text, "s") for text in ids]
    assert rows[0][1].value == str(2**60 + 1)
    bsvd("predict m.bsvd p.csv --out o.csv")
    assert pd.read_csv("o.csv", dtype=str, na_filter=False).user.tolist() == ["'=1+1", *ids[1:]]


def test_inspect_points_out_zeros(bsvd, train):
    train.assign(rating=train.rating.where(train.rating < 3, 0)).to_csv("z.csv", index=False)
    assert "--missing 0" in bsvd("inspect z.csv").out
    summary = json.loads(bsvd("inspect z.csv --missing 0 --json").out)
    assert (summary["ratings"], summary["skipped"]) == (
        (train.rating < 3).sum(),
        (train.rating >= 3).sum(),
    )
    assert summary["warnings"] == []


@pytest.mark.parametrize("ending", ["csv", "parquet", "xlsx"])
def test_split(bsvd, train, ending):
    timed = train[:200].assign(date=pd.date_range("2020-01-01", periods=200, freq="7h"))
    timed.to_csv("t.csv", index=False)
    bsvd(f"split t.csv --by time --test-size 0.25 --train a.{ending} --test b.{ending}")
    assert triples(read_ratings(f"a.{ending}")) == triples(timed[:150])
    assert read_ratings(f"b.{ending}").to_pandas().timestamp.tolist() == timed.date[150:].tolist()


def test_export(bsvd, fitted):
    bsvd("export m.bsvd --out f.npz")
    with np.load("f.npz") as arrays:
        np.testing.assert_array_equal(arrays["item_factors"], fitted.item_factors_)
        assert arrays["global_mean"] == fitted.global_mean_
    for name, read in {"f.csv": pd.read_csv, "f.parquet": pd.read_parquet}.items():
        bsvd(f"export m.bsvd --out {name}")
        users = read(name).query("side == 'user'")
        np.testing.assert_array_equal(users.id, fitted.user_ids_)
        np.testing.assert_array_equal(
            users.filter(like="factor_").astype("f4"), fitted.user_factors_
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train none.csv --out new", "does not exist"),
        ("train r.csv --out none/new", "cannot be written"),
        ("train r.csv --out .", "is a folder"),
        ("train r.csv --out ./r.csv", "is an input"),
        ("train *.csv --out r.csv", "is an input"),
        ("train r.csv --out new --factors -1", "--factors"),
        ("train r.csv --out new --test-size 1.5", "--test-size"),
        ("train r.csv --out new --rating-column stars", "--rating-column"),
        ("train r.csv --out new --learning-rate 50", "diverged"),
        ("train r.csv --out new --workers 0", "--workers"),
        ("predict r.csv m.bsvd", "not a bsvd-dask model"),
        ("predict m.bsvd m.bsvd", "is a saved model"),
        ("predict m.bsvd r.csv --out r.csv", "is an input"),
        ("predict m.bsvd r.csv --out o.doc", "must end in"),
        ("split r.csv --train a.csv --test ./a.csv", "same file"),
        ("split r.csv --train a.csv --test b.csv --by time", "no times"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(bsvd, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    out, err = bsvd(line, status=2)
    assert not out
    assert message in err.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_help_loads_no_heavy_library():
    code = "import sys, bsvd_dask.cli; print({'numpy', 'dask', 'pandas'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"


def test_the_demo_takes_events(bsvd, train):
    train.drop(columns="rating").to_csv("clicks.csv", index=False)
    results = json.loads(bsvd("demo clicks.csv --json").out)
    assert (results["method"], "rmse" in results) == ("implicit", False)
    assert len(results["recommendations"]) == 10
