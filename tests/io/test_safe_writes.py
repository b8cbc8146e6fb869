"""Files stay whole and nothing is lost: two writers, failing storage, signals and crashes."""

import errno
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import filelock
import openpyxl
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from helpers import ROOT, assert_same_bits, run_python

from bsvd_dask import BlockSVD, load
from bsvd_dask.data import batches
from bsvd_dask.errors import ConflictError
from bsvd_dask.io import location
from bsvd_dask.io.write import atomic, locks, parquet_folder
from bsvd_dask.serving import predict_stream
from bsvd_dask.signals import Terminated, exit_on_termination


def ratings_by(user):
    return [(user, item, 4.0) for item in range(3)]


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "m")
    return tmp_path / "m"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_ENTRIES", 2**14)


@pytest.mark.parametrize("remote", [False, True])
def test_the_second_of_two_updates_is_refused(fitted, tmp_path, remote):
    path = f"memory://{tmp_path.name}/m" if remote else tmp_path / "m"
    fitted.save(path)
    first, second, idle = load(path), pickle.loads(pickle.dumps(load(path))), load(path)
    first.update(ratings_by(9001)).save(path)
    first.update(ratings_by(9002)).save(path)
    for stale in (second.update(ratings_by(9003)), idle):
        with pytest.raises(ConflictError, match="changed by someone else"):
            stale.save(path)
    assert load(path).user_ids_[-2:].tolist() == [9001, 9002]
    second.save(path, overwrite=True)
    assert load(path).user_ids_[-1] == 9003


def test_a_fit_may_replace_any_file_but_its_updates_may_not(train, tmp_path):
    path, model = tmp_path / "m", BlockSVD(2, n_epochs=1).fit(train)
    for _ in range(2):
        model.save(path)
        load(path).update(ratings_by(9001)).save(path)
    (link := tmp_path / "link").symlink_to(path)
    with pytest.raises(ConflictError):
        model.update(ratings_by(9002)).save(link)


def test_editors_take_turns(saved):
    start = threading.Barrier(4)

    def edit(user):
        start.wait()
        with BlockSVD.editing(saved) as model:
            model.update(ratings_by(user))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(edit, range(9001, 9005)))
    assert load(saved).user_ids_[-4:].tolist() == [9001, 9002, 9003, 9004]
    assert names(saved.parent) == ["m"]


def test_an_edit_that_fails_writes_nothing(saved):
    before = saved.read_bytes()
    with pytest.raises(KeyError), BlockSVD.editing(saved) as model:  # noqa: PT012
        model.update(ratings_by(9001))
        raise KeyError
    assert saved.read_bytes() == before
    assert names(saved.parent) == ["m"]


def test_a_checkpoint_goes_only_once_the_model_is_saved(train, fitted, tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder, epochs = tmp_path / "checkpoints", []
    model = BlockSVD(checkpoint_dir=folder).fit(train)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        with pytest.raises(OSError, match="No space"):
            model.save(tmp_path / "m")
    again = BlockSVD(checkpoint_dir=folder).fit(train, callback=lambda r: epochs.append(r.epoch))
    assert 1 <= len(epochs) <= 5
    assert_same_bits(again, fitted)
    again.save(tmp_path / "m")
    assert names(folder) == []


def test_a_finished_checkpoint_is_no_obstacle_to_another_fit(train, tmp_path):
    BlockSVD(2, checkpoint_dir=tmp_path).fit(train)
    assert_same_bits(BlockSVD(3, checkpoint_dir=tmp_path).fit(train), BlockSVD(3).fit(train))
    assert names(tmp_path) == ["finished.bsvd"]


@pytest.mark.parametrize(
    "error", [PermissionError(errno.EACCES, "Denied"), OSError(errno.EIO, "I/O"), RuntimeError("x")]
)
def test_only_a_damaged_file_is_called_damaged(saved, monkeypatch, error):
    """The storage fails from its n-th call on, for every n."""
    calls_left = 0

    def failing(real):
        def call(*args, **kwargs):
            nonlocal calls_left
            calls_left -= 1
            if calls_left < 0:
                raise error
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(LocalFileOpener, "read", failing(LocalFileOpener.read))
    monkeypatch.setattr(LocalFileSystem, "info", failing(LocalFileSystem.info))
    failures = []
    for calls_left in range(1000):  # noqa: B007
        try:
            load(saved)
            break
        except OSError as failure:
            failures.append(failure)
    assert 30 < len(failures) < 1000
    for failure in failures:
        assert "may be fine" in str(failure)
        assert isinstance(failure, PermissionError) == isinstance(error, PermissionError)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root may chown")
@pytest.mark.parametrize("name", ["m", "lists.csv", "lists"])
def test_owner_and_mode_stay(fitted, tmp_path, name):
    path = tmp_path / name
    write = fitted.save if name == "m" else lambda out: fitted.recommend(out=out)
    write(path)
    everything = [path, *path.glob("*")]
    for each in everything:
        os.chown(each, 1234, 5678)
        each.chmod(0o2750)
    write(path)
    for status in map(Path.stat, everything):
        assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 5678, 0o2750)


def test_a_windows_path_gets_its_temporary_file_beside_it(monkeypatch):
    class WindowsPath(PureWindowsPath):
        def resolve(self):
            return WindowsPath(r"C:\Users\ann\models") / self.name

    monkeypatch.setattr(location, "Path", WindowsPath)
    temporary = PureWindowsPath(atomic.temporary_beside(location.locate("m.bsvd")).path)
    assert temporary.parent == PureWindowsPath(r"C:\Users\ann\models")
    assert temporary.name.startswith(".m.bsvd.")


def test_saving_needs_no_call_that_windows_lacks(fitted, saved, monkeypatch):
    monkeypatch.delattr(os, "chown")
    fitted.save(saved)
    assert_same_bits(load(saved), fitted)


def test_the_longest_name_can_be_written(fitted, tmp_path):
    fitted.save(tmp_path / ("é" * 127))
    assert names(tmp_path) == ["é" * 127]


def test_files_past_the_limit_of_plain_zip(fitted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 2**12)  # stands for 2 GiB
        fitted.save(tmp_path / "m")
        fitted.export(tmp_path / "m.npz")
        fitted.recommend(n=1, out=tmp_path / "lists.xlsx")
    assert_same_bits(load(tmp_path / "m"), fitted)
    assert (
        openpyxl.load_workbook(tmp_path / "lists.xlsx").active.max_row == len(fitted.user_ids_) + 1
    )


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_whole_at_every_step(
    fitted, tmp_path, monkeypatch, small_batches, can_exchange
):
    """A crash leaves the disk as it is between two changes, so look before each of them."""
    if not can_exchange:
        monkeypatch.setattr(parquet_folder, "_exchange", lambda *_: False)
    out, seen = tmp_path / "lists", []
    out.mkdir()
    (out / ".notes").write_text("the user's own")
    fitted.recommend(n=2, out=out)
    assert can_exchange or names(out) == [".notes", "bsvd-part-00000.parquet"]

    def watching(real):
        def call(*args, **kwargs):
            seen.append(len(pd.read_parquet(out)))
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "remove", "rmdir"):
            patch.setattr(os, name, watching(getattr(os, name)))
        fitted.recommend(n=3, out=out)
    assert set(seen) == {n * len(fitted.user_ids_) for n in (2, 3)}
    assert pd.read_parquet(out).equals(fitted.recommend(n=3))
    assert (out / ".notes").read_text() == "the user's own"
    assert names(tmp_path) == ["lists"]


KILLED_WRITER = """
import os, sys
from bsvd_dask.io.write.atomic import replacing
with replacing(sys.argv[1]) as stream:
    stream.write(b"private")
    stream.flush()
    os._exit(0)
"""


def test_the_next_writer_removes_what_a_killed_one_left(fitted, saved):
    run_python(KILLED_WRITER, saved)
    assert len(names(saved.parent)) == 3  # with the lock
    assert_same_bits(load(saved), fitted)
    fitted.save(saved)
    assert names(saved.parent) == ["m"]


def test_real_processes_that_race_and_are_killed():
    script = ROOT / "examples" / "benchmarks" / "crashes.py"
    small = ["--ratings=20000", "--pairs=1", "--moments=1"]
    done = subprocess.run([sys.executable, script, *small], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| SIG") == 6


def test_sigterm_cleans_up_in_python_and_in_the_command(bsvd, fitted, monkeypatch):
    before = Path("m.bsvd").read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        fitted.save("m.bsvd", keep_ratings=False)
    for line in ("train r.csv --out m.bsvd --epochs 1", "recommend m.bsvd --out lists"):
        assert "terminated" in bsvd(line, 143).err
    assert names(".") == ["m.bsvd", "r.csv"]
    assert Path("m.bsvd").read_bytes() == before
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_removes_a_clusters_snapshots(train, two_workers, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def terminate(_):
        assert len(names(tmp_path)) == 1
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Terminated):
        BlockSVD(client=two_workers).fit(train, callback=terminate)
    assert names(tmp_path) == []


def test_a_signal_while_locking_leaves_no_lock_file(tmp_path, monkeypatch):
    def interrupted(lock, timeout, real=filelock.FileLock.acquire):
        if timeout:
            Path(lock.lock_file).touch()
            raise Terminated(143)
        return real(lock, timeout)

    monkeypatch.setattr(filelock.FileLock, "acquire", interrupted)
    with pytest.raises(Terminated), atomic.replacing(tmp_path / "m"):
        pass
    assert names(tmp_path) == []


def test_a_task_that_outlives_its_job_does_not_bring_back_the_temporary_folder(tmp_path):
    folder = atomic.temporary_beside(location.locate(tmp_path / "lists"))  # deleted by now
    with pytest.raises(FileNotFoundError), atomic.locked(part := folder / "part.parquet"):
        Path(part.path).touch()
    assert names(tmp_path) == []


def test_a_repeated_sigterm_does_not_stop_the_clean_up():
    cleaned = []
    with pytest.raises(Terminated), exit_on_termination():  # noqa: PT012
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)
    assert cleaned


def test_a_programs_own_signal_handler_stays(train):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        BlockSVD(n_epochs=1).fit(train, callback=lambda _: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert heard


def test_lists_are_streamed(bsvd, fitted, small_batches, monkeypatch):
    pieces = []
    fitted.recommend(out=pieces.append)
    assert max(map(len, pieces)) <= sum(map(len, pieces)) / 3
    expected = fitted.recommend()
    assert json.loads(bsvd("recommend m.bsvd --json").out) == expected.to_dict("records")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(bsvd("recommend m.bsvd").out)), expected)
    monkeypatch.setattr("bsvd_dask.recommender.tables._ROWS_AT_ONCE", 1000)
    fitted.similar_users(out="near.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("near.parquet"), fitted.similar_users())
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert len(bsvd("recommend m.bsvd").out.splitlines()) == len(expected) + 1


def test_predictions_are_streamed_with_one_type_of_id(fitted, train, tmp_path, monkeypatch):
    import dask.dataframe

    monkeypatch.setattr(predict_stream, "_BYTES_IN_MEMORY", 1000)
    pairs = train[["user", "item"]].astype({"user": str}).reset_index(drop=True)
    pairs.loc[len(pairs) - 1, "user"] = "ann"
    pieces = []
    lazy = dask.dataframe.from_pandas(pairs, npartitions=20)
    assert fitted.predict(lazy, out=pieces.append) == (len(pairs), 1)
    assert len(pieces) == 20
    assert len({piece.schema for piece in pieces}) == 1
    table = pd.concat(piece.to_pandas() for piece in pieces)
    assert table.user.tolist() == pairs.user.tolist()
    assert table.prediction.tolist() == fitted.predict(pairs).tolist()


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(getattr(errno, request.param), request.param)

    monkeypatch.setattr("fcntl.flock", flock)


def test_editors_take_turns_on_a_disk_without_locks(no_locks, saved):
    test_editors_take_turns(saved)


def test_the_wait_for_a_killed_writers_marker_ends(no_locks, train, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_QUIET_WAIT", 0.05)
    monkeypatch.setattr(locks, "_MARKER_WAIT", 0.05)
    (marker := tmp_path / ".checkpoint.bsvd.lock").write_text("4321\nanother-machine\n")
    model = BlockSVD(2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=f"still locked.*delete {marker}"):
        model.fit(train, callback=pytest.fail)
    marker.unlink()
    model.fit(train)
    assert names(tmp_path) == ["finished.bsvd"]


def test_another_users_file_in_a_sticky_folder_is_refused_first(bsvd, tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    bsvd("train r.csv --out m.bsvd --epochs 1")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    monkeypatch.setattr(BlockSVD, "fit", pytest.fail)
    assert "belongs to another user" in bsvd("train r.csv --out m.bsvd", 2).err
