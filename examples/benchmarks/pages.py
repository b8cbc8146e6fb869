"""Run the benchmarks that the docs name, and put their tables and the README's chart in place.

A page marks a table with `<!-- SCRIPT ARGUMENTS -->` before it and `<!-- end -->` after it.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
DOCS = HERE.parent.parent / "docs"
TABLE = r"<!-- ([\w./]+\.py.*?) -->\n(?s:.*?)<!-- end -->"
CHARTED = "`biased`", "`compound`", "myFM", "LIBMF", "Surprise", "cmfrec"


def run(line, data):
    script, *words = (str(data) if word == "DATA" else word for word in shlex.split(line))
    # The first would hold OpenBLAS to older instructions, which slows the peers. With the second,
    # each command would compile the package anew, as an installed one never does.
    unset = "OPENBLAS_", "PYTHONDONTWRITEBYTECODE"
    variables = {k: v for k, v in os.environ.items() if not k.startswith(unset)}
    with tempfile.TemporaryDirectory() as folder:  # for the plots of the papers' scripts
        output = subprocess.check_output(
            [sys.executable, HERE / script, *words], text=True, env=variables, cwd=folder
        )
    tables = "\n".join(line for line in output.splitlines() if line.startswith("|") or not line)
    return f"<!-- {line} -->\n`{line}`\n\n{tables.strip()}\n<!-- end -->"


def chart():
    """Error against time on MovieLens 1M, from the table of methods and peers."""
    lines = re.findall(r"^\| (.*) \|$", (DOCS / "choosing.md").read_text("utf-8"), re.M)
    rows = [line.split(" | ") for line in lines]
    names = next(cells for cells in rows if "Fit of ml-1m" in cells)
    figure = Figure(figsize=(7.5, 3.3), layout="constrained")
    panel = figure.subplots()
    for cells in (dict(zip(names, r, strict=True)) for r in rows if len(r) == len(names)):
        if (name := cells["Method"]).startswith(CHARTED):
            number, unit = cells["Fit of ml-1m"].split()
            point = float(number) / (1000 if unit == "ms" else 1), float(cells["ml-1m"])
            color = "#1f6fb2" if name.startswith("`") else "#6b717a"
            label = (
                "bsvd-dask, " + name.strip("`")
                if name.startswith("`")
                else name.replace(", rank 16, 100 sweeps", "")
            )
            panel.plot(*point, "o", color=color)
            panel.annotate(label, point, (6, -3), textcoords="offset points", color=color)
    panel.set(xscale="log", xlabel="seconds to fit", ylabel="test RMSE")
    panel.set_title("MovieLens 1M on two cores: lower left is better", loc="left")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.margins(0.17, 0.1)
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "peers.png", dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of real rating sets")
    parser.add_argument("only", nargs="*", help="run only the lines that start with one of these")
    args = parser.parse_args()
    if not args.data or not Path(args.data).is_dir():
        parser.error("name the folder of real rating sets, as in: make bench DATA=folder")
    for page in sorted(DOCS.glob("*.md")):
        for line in re.findall(TABLE, page.read_text("utf-8")):
            if line.startswith(tuple(args.only or [""])):
                print(f"{page.name}: {line}", flush=True)
                table, text = run(line, Path(args.data).resolve()), page.read_text("utf-8")
                old = next(found[0] for found in re.finditer(TABLE, text) if found[1] == line)
                page.write_text(text.replace(old, table), "utf-8")
    if "Fit of ml-1m" in (DOCS / "choosing.md").read_text("utf-8"):
        chart()


if __name__ == "__main__":
    main()
