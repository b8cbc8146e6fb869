"""Files that released versions wrote must keep opening. Never write them again.

formats/0.2.0 holds models and unfinished checkpoints that version 0.2.0 made from its ratings.csv,
and in expected.json the answers that 0.2.0 gave. The other folders hold the same for their
versions.
"""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS

from bsvd_dask import BlockSVD, load

FOLDER = FORMATS / "0.2.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
PAIRS = pd.DataFrame(EXPECTED["pairs"], columns=["user", "item", "timestamp"])
RATINGS = pd.read_csv(FOLDER / "ratings.csv")


def members(path):
    return zipfile.ZipFile(path).namelist()


def assert_answers_as_released(model, name, *, exact_blend=True):
    expected = EXPECTED["models"][name]
    np.testing.assert_allclose(model.predict(PAIRS), expected["predictions"], rtol=1e-6)
    users, history = model.user_ids_[:6], RATINGS if "without" in name else None
    lists = model.recommend(users, 3, history=history)
    assert lists.user.tolist() == expected["users"]
    if exact_blend:
        assert lists.item.tolist() == expected["items"]
        np.testing.assert_allclose(lists.score, expected["scores"], rtol=1e-4)
    else:
        assert (lists.item == expected["items"]).mean() > 0.7
    by_rating = model.recommend(users, 3, by="rating", history=history)
    assert by_rating.item.tolist() == expected["items_by_rating"]


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_gives_the_released_answers_also_when_saved_again(name, tmp_path):
    model = load(FOLDER / f"{name}.bsvd")
    assert_answers_as_released(model, name)
    model.save(tmp_path / "again.bsvd")
    again = load(tmp_path / "again.bsvd")
    # The users' ranking vectors give their ratings away, so only a file with ratings keeps them.
    assert again.keeps_ratings_ or "user_picks.npy" not in members(tmp_path / "again.bsvd")
    assert_answers_as_released(again, name, exact_blend=again.keeps_ratings_)


def test_an_update_replaces_the_released_ranking_vectors(tmp_path):
    model = load(FOLDER / "biased-with-ratings.bsvd")
    model.fold_in([(user, "new", 5) for user in model.user_ids_[:9]])
    assert "new" in model.recommend(n=1000).item.tolist()
    model.update([(model.user_ids_[9], "new", 4)]).save(tmp_path / "m")
    assert "user_picks.npy" not in members(tmp_path / "m")
    assert len(np.load(tmp_path / "m")["lists_neighbors_indices"])


# The RMSE on RATINGS of the model that 0.2.0 made of each of its checkpoints.
@pytest.mark.parametrize(
    ("method", "rmse"), [("biased", 0.8179), ("compound", 0.8207), ("svdbatch", 0.8698)]
)
def test_an_unfinished_checkpoint_resumes_and_ends_near_the_released_model(method, rmse, tmp_path):
    shutil.copy(FOLDER / f"checkpoint-{method}.bsvd", tmp_path / "checkpoint.bsvd")
    model, epochs = BlockSVD(4, method=method, n_epochs=12, checkpoint_dir=tmp_path), []
    model.fit(RATINGS, callback=lambda report: epochs.append(report.epoch))
    assert epochs[0] == 5
    assert -model.score(RATINGS) == pytest.approx(rmse, abs=0.005)


FOLDER_3, FOLDER_4 = FORMATS / "0.3.0", FORMATS / "0.4.0"
ANSWERS = {
    folder.name: json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    for folder in (FOLDER_3, FOLDER_4)
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version in ANSWERS for name in ANSWERS[version]["models"]],
)
def test_a_later_model_gives_the_released_answers(version, name, mmap):
    model, expected = (
        load(FORMATS / version / f"{name}.bsvd", mmap=mmap),
        ANSWERS[version]["models"][name],
    )
    np.testing.assert_allclose(model.predict(PAIRS), expected["predictions"], rtol=1e-4, atol=1e-5)
    lists = model.recommend(model.user_ids_[:6], 3, history=RATINGS if "without" in name else None)
    assert (lists.user.tolist(), lists.item.tolist()) == (expected["users"], expected["items"])
    np.testing.assert_allclose(lists.score, expected["scores"], rtol=1e-4)


@pytest.mark.parametrize("version", ANSWERS)
def test_a_later_checkpoint_resumes_with_its_learnt_regularization(version, tmp_path):
    shutil.copy(FORMATS / version / "checkpoint-biased.bsvd", tmp_path / "checkpoint.bsvd")
    model, epochs = BlockSVD(4, n_epochs=12, checkpoint_dir=tmp_path), []
    model.fit(RATINGS, callback=lambda report: epochs.append(report.epoch))
    assert epochs == [10, 11, 12]
    expected = ANSWERS[version]["checkpoints"]["biased"]
    np.testing.assert_allclose(model.predict(PAIRS), expected, rtol=1e-6)


def test_a_temporal_checkpoint_of_format_2_resumes_though_its_time_biases_differ(tmp_path):
    shutil.copy(FOLDER_3 / "checkpoint-temporal.bsvd", tmp_path / "checkpoint.bsvd")
    model, epochs = BlockSVD(4, method="temporal", n_epochs=12, checkpoint_dir=tmp_path), []
    with pytest.raises(ValueError, match="other ratings"):
        model.fit(RATINGS[1:])
    model.fit(RATINGS, callback=lambda report: epochs.append(report.epoch))
    assert epochs[0] == 5
    assert -model.score(RATINGS) == pytest.approx(0.7306, abs=0.001)  # as 0.3.0 finished it


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", ["timed-with-events", "untimed-without-events"])
@pytest.mark.filterwarnings("ignore:history has")
def test_a_model_of_format_4_remembers_its_events_and_its_forgotten_users(name, mmap):
    """Two users of events.csv were forgotten, and one of them returned in its last two rows."""
    model, log = load(FOLDER_4 / f"{name}.bsvd", mmap=mmap), pd.read_csv(FOLDER_4 / "events.csv")
    lists = model.recommend(model.user_ids_[:3], 3, history=log)
    assert lists.item.tolist() == ANSWERS["0.4.0"][name]["items"]
    np.testing.assert_allclose(lists.score, ANSWERS["0.4.0"][name]["scores"], rtol=1e-4)

    user = ANSWERS["0.4.0"]["forgotten"]
    if model.keeps_ratings_:
        again = log[~log.user.isin([user, log.user.iloc[-1]])]
        assert model.update(again).last_update_.skipped_ratings == len(again)
    back = log[-1:].assign(user=user)
    log = pd.concat([log, back])
    lists = model.update(back, history=log).recommend(user, 1000, history=log)
    assert set(model.item_ids_) - set(lists.item) == set(back.item)
