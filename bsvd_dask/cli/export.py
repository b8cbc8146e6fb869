"""Write a model's ids, factors and biases for other tools."""

import argparse

from bsvd_dask.cli.files import load


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--out", required=True, metavar="FILE", help="write .parquet, .csv, .xlsx or .npz")
    add("--side", choices=["user", "item"], help="only the users or only the items")


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.writers import check_out

    model = load(args)
    check_out(args.out, [args.model])
    model.export(args.out, side=args.side)
