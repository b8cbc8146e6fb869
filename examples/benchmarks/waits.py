"""What a user waits for: whole commands, and single calls once warm."""

import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from statistics import median

import libmf_binding
import libmf_peer
import pyarrow as pa
import pyarrow.csv
from common import command, data_folder, header, ratios, row, seconds, synthetic, timed
from dask.system import CPU_COUNT

from bsvd_dask import BlockSVD, load

LIBMF = 64, 20, CPU_COUNT, 0.05  # factors, epochs, threads and penalty
TURNS = 5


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


def file_to_model(folder):
    ratings, path, out = synthetic("S10M"), folder / "ratings.csv", folder / "model.bsvd"
    train, test = ratings[len(ratings) // 10 :], ratings[: len(ratings) // 10]
    pyarrow.csv.write_csv(pa.table(train.reset_index(drop=True)), path)
    goal = median(libmf_peer.fit(train, test, *LIBMF)[1] for _ in range(3))
    epochs = next(
        n
        for n in count(1)
        if -BlockSVD(n_epochs=n, ranking=False, verbose=False).fit(train).score(test) <= goal
    )
    peer = [sys.executable, libmf_binding.__file__, path, *map(str, LIBMF)]
    lines = [f"--no-ranking --no-keep-ratings --epochs {epochs}", ""]
    turns, errors = [], {}
    for _ in range(TURNS):
        turns.append({"peer": timed(subprocess.run, peer, check=True, timeout=300)[0]})
        for line in lines:
            turns[-1][line] = command(["train", path, "--out", out, *line.split()])
            errors[line] = errors.get(line) or -load(out).score(test)
    header("From a CSV of S10M", "Time", "Test RMSE", "Times as fast (range)")
    row("Arrow and LIBMF", seconds(median(turn["peer"] for turn in turns)), f"{goal:.4f}", "")
    for line in lines:
        row(
            f"`bsvd train {line}".strip() + "`",
            seconds(median(turn[line] for turn in turns)),
            f"{errors[line]:.4f}",
            ratios([turn["peer"] / turn[line] for turn in turns]),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        waits(next(data_folder(__doc__).glob("ml-100k.*")), Path(scratch))
        file_to_model(Path(scratch))
