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


WEIGHTS = "--event-weight view=1 --event-weight buy=4 --seen-event buy"


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        (f"{NAMED} --event-column Did {WEIGHTS} --missing-id 7", "csv"),
        (f"{NAMED} --event-column Did --rating-column Quantity {WEIGHTS}", "parquet"),
        (f"--user-column 0 --item-column 1 --event-column 2 --position-column 5 {WEIGHTS}", "csv"),
        ("--user-column Buyer --item-column Code --position-column Visit --missing-id 7", "csv"),
        (f"{NAMED} --event-column none --events", "csv"),
        ("--user-column Buyer --item-column Code --timestamp-column none --events", "csv"),
        ("--user-column Buyer --item-column Code --timestamp-column Visit --events", "csv"),
    ],
)
@pytest.mark.filterwarnings("ignore:The times in")
def test_the_parts_give_the_scores_of_test_size(bsvd, options, ending):
    pairs = clicks(60, 40, 12).sample(frac=0.7, random_state=0).reset_index(drop=True)
    pairs = pairs[pairs.groupby("user").cumcount() <= 2 + pairs.user % 9]
    log = pd.DataFrame({"Buyer": pairs.user, "Code": pairs.item})
    log["Did"], log["Quantity"] = pairs.index.map(lambda n: ["view", "buy"][n % 2]), pairs.index % 5
    log["When"] = pd.Timestamp("2024-01-05") + pd.to_timedelta(pairs.index, "h")
    log["Visit"] = pairs.groupby("user").cumcount()
    log.to_csv("log.csv", index=False)
    bsvd(f"split log.csv --train a.{ending} --test b.{ending} {options}")
    bsvd(f"train a.{ending} --out m {options}")
    whole = json.loads(bsvd(f"train log.csv --out w --test-size 0.2 --json {options}").out)
    for repeated in "", options:
        scores = json.loads(bsvd(f"evaluate m b.{ending} --json {repeated}").out)
        assert scores == pytest.approx({key: whole[key] for key in scores})
