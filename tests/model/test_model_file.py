import errno
import io
import json
import os
import zipfile

import numpy as np
import pytest
from helpers import FORMATS, assert_same_bits, run_python

from bsvd_dask import BlockSVD, load


@pytest.fixture
def saved(tmp_path):
    rows = [(user, item, (user + len(item)) % 5) for user in range(6) for item in ("a", "bb", "é")]
    BlockSVD(2, n_epochs=1).fit(rows).save(tmp_path / "model.bsvd")
    return tmp_path / "model.bsvd"


@pytest.mark.parametrize(
    "relabel", [int, str, "é{}\0 ".format, lambda n: 2**63 + n, lambda n: 10**30 + n]
)
def test_round_trip(train, tmp_path, relabel):
    train = train.assign(user=[relabel(int(user)) for user in train.user])
    model = BlockSVD(
        np.int64(5), n_epochs=2, learning_rate={"user_bias": np.float32(0.5)}, n_jobs=1
    )
    model.fit(train).save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert_same_bits(loaded, model)
    assert loaded.user_ids_.tolist() == model.user_ids_.tolist()
    assert set(loaded.user_ids_.tolist()) == set(train.user)
    assert loaded.evaluate(train) == model.evaluate(train)
    assert loaded.get_params() == model.get_params() | {"n_jobs": None}


def test_an_fsspec_url(fitted):
    fitted.save("memory://models/m.bsvd")
    assert_same_bits(load("memory://models/m.bsvd"), fitted)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_opens(version):
    model = load(FORMATS / f"model-{version}.bsvd")
    expected = json.loads((FORMATS / f"model-{version}.json").read_text())
    np.testing.assert_allclose(model.predict(expected["pairs"]), expected["predictions"], rtol=1e-6)
    if version > 1:
        assert model.recommend(n=2).item.tolist() == expected["recommended"]
    model.fold_in([("new", "é1", 5)])
    assert model.recommend("new", exclude_seen=False).known.all()


def test_ratings_can_be_left_out(fitted, train, tmp_path):
    fitted.save(tmp_path / "with")
    fitted.save(tmp_path / "without", keep_ratings=False)
    assert load(tmp_path / "with").recommend().equals(fitted.recommend())
    assert not [
        name for name in zipfile.ZipFile(tmp_path / "without").namelist() if "rated" in name
    ]
    lists = load(tmp_path / "without").recommend(history=train)
    assert len(lists.merge(fitted.recommend(), on=["user", "item"])) > 0.99 * len(lists)
    with pytest.raises(ValueError, match="no ratings to save"):
        load(tmp_path / "without").save(tmp_path / "again", keep_ratings=True)


def test_no_damaged_byte_changes_a_prediction(saved):
    whole, pairs = saved.read_bytes(), [(user, "bb") for user in range(6)]
    expected, refused = load(saved).predict(pairs), 0
    for at in range(0, len(whole), 7):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            np.testing.assert_array_equal(load(saved).predict(pairs), expected)
        except ValueError:
            refused += 1
    assert refused > len(whole) // 7 * 0.6


def rewrite(path, name, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "cut short"),
        (lambda path: path.write_text("user,item,rating"), "not a bsvd-dask model"),
        (lambda path: path.write_bytes(b""), "not a bsvd-dask model"),
        (
            lambda path: rewrite(path, "user_rated_others.npy", lambda a: a[:-1] + b"\x7f"),
            "damaged",
        ),
        (lambda path: path.unlink(), "does not exist"),
        (
            lambda path: rewrite(
                path, "header.json", lambda h: h.replace(b'"version": 4', b'"version": 99')
            ),
            "Upgrade",
        ),
        (
            lambda path: rewrite(
                path,
                "user_bias.npy",
                lambda a: a.replace(b"(6,), }" + b" " * 12, b"(6000000000000,), }"),
            ),
            "damaged",
        ),
        (
            lambda path: rewrite(path, "user_bias.npy", lambda a: a.replace(b"(6,)", b"(5,)")),
            "damaged",
        ),
        (
            lambda path: rewrite(path, "user_bias.npy", lambda a: a.replace(b"'<f4'", b"'|O' ")),
            "damaged",
        ),
    ],
)
def test_a_wrong_file_is_explained(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_a_failed_save_leaves_the_old_file(saved, fitted, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        fitted.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_again_keeps_permissions_and_links(saved, fitted):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    fitted.save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert_same_bits(load(saved), fitted)


def test_a_model_needs_neither_dask_nor_scikit_learn():
    code = (
        "import sys, bsvd_dask.features.part; from bsvd_dask.model.storage import load_model; "
        "load_model(sys.argv[1]); print({'dask', 'sklearn'} & set(sys.modules))"
    )
    assert run_python(code, FORMATS / "model-2.bsvd").strip() == "set()"
