"""`read_ratings` on text, against Arrow's bare CSV reader plus dictionary encoding."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from common import header, in_child, resident, row, synthetic, timed

from bsvd_dask import datasets, read_ratings


def write_files(name, folder, kinds):
    frame = synthetic(name).astype({"rating": "i1"})
    table, plain = pa.table(frame), pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(table, folder / "integer ids", plain)
    if "text ids" in kinds:
        ids = {
            c: pc.binary_join_element_wise(f"{c}-A1B2", table[c].cast(pa.string()), "")
            for c in ("user", "item")
        }
        pyarrow.csv.write_csv(
            pa.table(ids | {"rating": table["rating"]}), folder / "text ids", plain
        )
    if "double colons" in kinds:
        body = (folder / "integer ids").read_bytes().partition(b"\n")[2]
        (folder / "double colons").write_bytes(body.replace(b",", b"::"))
    if "Netflix" in kinds:
        with (folder / "Netflix").open("wb") as stream:
            for item, rows in frame.groupby("item"):
                stream.write(b"%d:\n" % item)
                lines = pa.table(rows[["user", "rating"]].reset_index(drop=True))
                dates = pa.array((12_000 + rows.user.to_numpy() % 2000).astype("M8[D]"))
                options = pyarrow.csv.WriteOptions(include_header=False)
                pyarrow.csv.write_csv(lines.append_column("date", dates), stream, options)


def bare(path):
    table = pyarrow.csv.read_csv(path)
    return table["user"].dictionary_encode(), table["item"].dictionary_encode()


def read(path):
    return len(read_ratings(path))  # a large file is not read until it is used


def peak(path):
    before = resident("VmRSS")
    count = read(path)
    return (resident("VmHWM") - before) / count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=datasets.SHAPES, default="S10M")
    parser.add_argument(
        "--kinds", nargs="+", default=["integer ids", "text ids", "double colons", "Netflix"]
    )
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    header("Set", "File", "Seconds", "Compared with", "Seconds", "Ratio", "Peak bytes per rating")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_child(write_files, args.set, folder, args.kinds, start="spawn")
        for kind in args.kinds:
            path, is_csv = folder / kind, kind.endswith("ids")
            other = (bare, path) if is_csv else (read, folder / "integer ids")
            turns = [(timed(read, path)[0], timed(*other)[0]) for _ in range(args.repeats)]
            ours, theirs = (f"{median(side):.2f}" for side in zip(*turns, strict=True))
            ratio, memory = median(a / b for a, b in turns), in_child(peak, path, start="spawn")
            row(
                args.set,
                kind,
                ours,
                "Arrow" if is_csv else "our CSV",
                theirs,
                f"{ratio:.1f}",
                f"{memory:.0f}",
            )
