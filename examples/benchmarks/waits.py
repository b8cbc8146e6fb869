"""What a user waits for: whole commands, and single calls once warm."""

import tempfile
from itertools import count
from pathlib import Path
from statistics import median

import libmf_peer
import pyarrow as pa
import pyarrow.csv
from common import command, data_folder, header, row, seconds, synthetic, timed
from dask.system import CPU_COUNT

from bsvd_dask import BlockSVD, load, read_ratings

LIBMF = {"epochs": 12, "penalty": 0.035}  # the least for its best RMSE on S10M; speed.py finds it


def typical(function, tries):
    return median(timed(function)[0] for _ in range(tries))


def waits(small, folder):
    model, large = folder / "small.bsvd", folder / "large.bsvd"
    train = "train", small, "--out", model
    BlockSVD(verbose=False).fit(synthetic("S10M")).save(large)
    loaded, fresh = load(large), {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    one = "recommend", large, "--user", 5
    header("Wait", "Median", "Target")
    row("`bsvd --help`", seconds(typical(lambda: command(["--help"]), 5)), "0.3 s")
    row("`bsvd train` on MovieLens 100K, compiling", seconds(command(train, **fresh)), "15 s")
    row(
        "`bsvd train` on MovieLens 100K",
        seconds(typical(lambda: command(train, **fresh), 5)),
        "3 s",
    )
    row("`bsvd recommend --user` on S10M, compiling", seconds(command(one, **fresh)), "")
    row(
        "`bsvd recommend --user` on S10M",
        seconds(typical(lambda: command(one, **fresh), 5)),
        "1.5 s",
    )
    for name, call, target in (
        ("`predict`, one pair", lambda: loaded.predict([(5, 7)]), "0.2 ms"),
        ("`recommend`, one user", lambda: loaded.recommend(5), "1 ms"),
        (
            "`recommend_for`, 20 ratings",
            lambda: loaded.recommend_for({n: n % 5 + 1 for n in range(20)}),
            "",
        ),
        ("`similar_items`, one item", lambda: loaded.similar_items(7), ""),
    ):
        row(name, seconds(typical(call, 301)), target)


def arrow_and_libmf(path, test):
    took, table = timed(lambda: pyarrow.csv.read_csv(path).to_pandas())
    training, rmse = libmf_peer.fit(table, test, 64, threads=CPU_COUNT, **LIBMF)
    return took + training, rmse


def file_to_model(folder):
    ratings, path, out = synthetic("S10M"), folder / "ratings.csv", folder / "model.bsvd"
    train, test = ratings[len(ratings) // 10 :], ratings[: len(ratings) // 10]
    pyarrow.csv.write_csv(pa.table(train.reset_index(drop=True)), path)
    goal = median(arrow_and_libmf(path, test)[1] for _ in range(3))
    epochs = next(
        n for n in count(2) if -BlockSVD(n_epochs=n, verbose=False).fit(train).score(test) <= goal
    )
    options = {"n_epochs": epochs, "ranking": False, "verbose": False}
    ways = {
        "Python, without ranking": lambda: BlockSVD(**options).fit(read_ratings(path)).save(out),
        "Python": lambda: BlockSVD(**options | {"ranking": True}).fit(read_ratings(path)).save(out),
        "`bsvd train --no-ranking`, as a process": lambda: command(
            ["train", path, "--out", out, "--epochs", epochs, "--no-ranking"]
        ),
    }
    header(
        "From a CSV of S10M to a saved model", "Time", "RMSE", "Arrow and LIBMF", "RMSE", "Ratio"
    )
    for name, ours in ways.items():
        turns = [(timed(ours)[0], *arrow_and_libmf(path, test)) for _ in range(5)]
        us, peer, rmse = map(median, zip(*turns, strict=True))
        ratio = median(theirs / mine for mine, theirs, _ in turns)
        row(
            name,
            seconds(us),
            f"{-load(out).score(test):.4f}",
            seconds(peer),
            f"{rmse:.4f}",
            f"{ratio:.1f}",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        waits(next(data_folder(__doc__).glob("ml-100k.*")), Path(scratch))
        file_to_model(Path(scratch))
