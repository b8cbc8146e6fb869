"""Run the benchmarks that docs/results.md names, and rewrite their tables and the README's chart.

The page marks a table with `<!-- SCRIPT ARGUMENTS -->` before it and `<!-- end -->` after it.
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
RESULTS = DOCS / "results.md"
TABLE = r"<!-- ([\w./]+\.py.*?) -->\n(?s:.*?)<!-- end -->"
CHARTED = "`biased`", "`compound`", "myFM", "LIBMF", "Surprise", "cmfrec"
OURS, PEERS = "#1f6fb2", ("#565c66", "#969ca6", "#cfd3d9")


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


def marked_tables():
    """The text of each table of the results, with its markers, by the line that writes it."""
    return {found[1]: found[0] for found in re.finditer(TABLE, RESULTS.read_text("utf-8"))}


def table_of(line):
    """The rows of the table that `line` writes, as dicts by column name."""
    text = marked_tables()[line]
    names, _, *rows = (row.split(" | ") for row in re.findall(r"^\| (.*) \|$", text, re.M))
    return [dict(zip(names, cells, strict=True)) for cells in rows]


def draw_ratings(panel):
    """Error against time on MovieLens 1M."""
    for cells in table_of("accuracy.py DATA"):
        if (name := cells["Method"]).startswith(CHARTED) and "ml-1m" in cells:
            number, unit = cells["Fit of ml-1m"].split()
            point = float(number) / (1000 if unit == "ms" else 1), float(cells["ml-1m"])
            is_ours = name.startswith("`")
            label = "bsvd-dask, " + name.strip("`") if is_ours else name.partition(", rank")[0]
            color = OURS if is_ours else PEERS[0]
            panel.plot(*point, "o", color=color)
            panel.annotate(label, point, (6, -3), textcoords="offset points", color=color)
    panel.set(xscale="log", xlabel="seconds to fit, on two cores", ylabel="test RMSE")
    panel.set_title("Ratings, MovieLens 1M: lower left is better", loc="left")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.margins(0.2, 0.1)


def draw_lists(panel):
    """The NDCG of lists on each set of events."""
    rows = table_of("lists.py events DATA")
    columns = "bsvd-dask", "ALS, tuned", "Item neighbours, tuned", "Most popular"
    for n, (name, color) in enumerate(zip(columns, (OURS, *PEERS), strict=True)):
        places = [position + 0.2 * (n - 1.5) for position in range(len(rows))]
        panel.bar(places, [float(cells[name]) for cells in rows], 0.19, color=color, label=name)
    panel.set_xticks(range(len(rows)), [cells["Set"] for cells in rows])
    panel.set(ylabel="test NDCG@20")
    panel.set_title("Lists from events: higher is better", loc="left")
    panel.margins(y=0.25)
    panel.legend(frameon=False, ncols=2, loc="upper right")


def chart():
    """Draw the README's chart from the tables of the results."""
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    for panel, draw in zip(figure.subplots(1, 2), (draw_lists, draw_ratings), strict=True):
        draw(panel)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "peers.png", dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of real rating sets")
    parser.add_argument("only", nargs="*", help="run only the lines that start with one of these")
    args = parser.parse_args()
    if not args.data or not Path(args.data).is_dir():
        parser.error("name the folder of real rating sets, as in: make bench DATA=folder")
    for line in marked_tables():
        if line.startswith(tuple(args.only or [""])):
            print(line, flush=True)
            table = run(line, Path(args.data).resolve())
            text = RESULTS.read_text("utf-8").replace(marked_tables()[line], table)
            RESULTS.write_text(text, "utf-8")
    chart()


if __name__ == "__main__":
    main()
