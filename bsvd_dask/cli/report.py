"""Write one HTML page with a model's scores, plots and sample recommendations."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read, read_history
from bsvd_dask.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("ratings", nargs="?", metavar="RATINGS", help="held-out ratings to score")
    add("--out", default="report.html", metavar="FILE", help="default: report.html")
    options.add_common(parser, "--titles", "--history")


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import write_report
    from bsvd_dask.io.write.writers import check_out

    check_out(args.out, [args.model, args.ratings, args.history, args.titles], [".html", ".htm"])
    model = load(args)
    with connected(args):
        ratings = read(args.ratings, args, model) if args.ratings else None
        write_report(
            model, args.out, ratings, history=read_history(args, model), titles=args.titles
        )
    show({"report": args.out}, args.json)
