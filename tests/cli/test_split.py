"""The parts that `bsvd split` writes train the model that their source would."""

import json

import pandas as pd
import pytest
from helpers import clicks

from bsvd_dask import load

NAMED = "--user-column Buyer --item-column Code --timestamp-column When"


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("options", "method"),
    [
        (f"{NAMED} --rating-column Quantity --events", "implicit"),
        (f"{NAMED} --events", "implicit"),
        ("--user-column 5 --item-column 1 --rating-column 2 --events", "implicit"),
        ("--user-column 5 --item-column Code --events", "implicit"),
        (f"{NAMED} --rating-column Quantity", "biased"),
    ],
)
def test_a_part_trains_with_the_sources_options_or_with_none(bsvd, options, method, ending):
    pairs = clicks(60, 40, 8)
    log = pd.DataFrame({"Invoice": range(len(pairs)), "Code": pairs.item})
    log = log.assign(Quantity=1 + pairs.item % 4, When="2024-01-05", Price=2.5, Buyer=pairs.user)
    log.to_csv("log.csv", index=False)
    bsvd(f"split log.csv --train a.{ending} --test b.{ending} {options}")
    bsvd(f"train a.{ending} --out same {options}")
    bsvd(f"train a.{ending} --out none")
    same, none = load("same"), load("none")
    assert same.method_ == none.method_ == method
    assert same.user_ids_.max() == 59
    pd.testing.assert_frame_equal(same.recommend(), none.recommend())
    scores = [json.loads(bsvd(f"evaluate {m} b.{ending} --json").out) for m in ("same", "none")]
    assert scores[0] == scores[1]
