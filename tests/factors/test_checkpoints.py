import shutil

import pytest
from helpers import FORMATS, assert_same_bits

from bsvd_dask import BlockSVD

# A rate and penalty that overfit, so that the best epoch is not the last.
SETTINGS = {"n_epochs": 16, "learning_rate": 0.15, "regularization": 0}


def interrupt(model, *data, at, **options):
    def callback(report):
        if report.epoch == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, callback=callback, **options)


@pytest.mark.parametrize(("before", "after"), [(1, 8), (8, 2)])
@pytest.mark.parametrize("late", [False, True])
def test_a_fit_resumes_on_another_grid(train, held_out, tmp_path, before, after, late):
    expected = BlockSVD(**SETTINGS).fit(train, validation=held_out)
    at, epochs = expected.best_epoch_ + (3 if late else 1), []
    interrupt(
        BlockSVD(**SETTINGS, n_blocks=before, checkpoint_dir=tmp_path),
        train,
        at=at,
        validation=held_out,
    )
    (tmp_path / "notes.txt").write_text("the user's own")
    model = BlockSVD(**SETTINGS, n_blocks=after, checkpoint_dir=tmp_path)
    model.fit(train[::-1], validation=held_out, callback=lambda report: epochs.append(report.epoch))
    assert 1 < epochs[0] <= at
    assert_same_bits(model, expected)
    model.save(tmp_path / "m")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "notes.txt"]


def test_another_fits_checkpoint_is_refused_and_kept(train, held_out, tmp_path):
    def model(**options):
        return BlockSVD(checkpoint_dir=tmp_path / "new", **options)

    interrupt(model(), train, at=3)
    saved = (tmp_path / "new" / "checkpoint.bsvd").read_bytes()
    swapped = train.assign(rating=train.rating.to_numpy()[::-1])
    for other, what in [
        (lambda: model().fit(swapped), "other ratings"),
        (lambda: model().fit(train.assign(user=train.user + 1)), "other ratings"),
        (lambda: model().fit(train, validation=held_out), "other validation"),
        (lambda: model(n_factors=8).fit(train), "other settings"),
        (lambda: model(random_state=1).fit(train), "settings"),
    ]:
        with pytest.raises(ValueError, match=what):
            other()
    assert (tmp_path / "new" / "checkpoint.bsvd").read_bytes() == saved


def test_a_damaged_checkpoint_is_refused(train, tmp_path):
    interrupt(BlockSVD(checkpoint_dir=tmp_path), train, at=3)
    path = tmp_path / "checkpoint.bsvd"
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match="cut short or damaged"):
        BlockSVD(checkpoint_dir=tmp_path).fit(train)


def test_version_1_still_resumes(tmp_path):
    rows, epochs = [(u, i, u * i % 5) for u in range(9) for i in range(7)], []
    shutil.copy(FORMATS / "checkpoint-1.bsvd", tmp_path / "checkpoint.bsvd")
    model = BlockSVD(3, checkpoint_dir=tmp_path).fit(
        rows, callback=lambda r: epochs.append(r.epoch)
    )
    assert epochs[0] == 4
    # Version 0.2.0 arrived at 0.981. With 63 ratings, today's heavier prior makes a difference.
    assert -model.score(rows) == pytest.approx(0.981, abs=0.03)
