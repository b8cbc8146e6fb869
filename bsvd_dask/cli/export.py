"""Write a model's ids, factors and biases for other tools."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read_history


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--out", required=True, metavar="FILE", help="write .parquet, .csv, .xlsx or .npz")
    add("--side", choices=["user", "item"], help="only the users or only the items")
    about = "add to an .npz the vectors and seen items for top-N lists; reveals who rated what"
    add("--lists", action="store_true", help=about)
    options.add_shared(parser, "--history")
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.write.writers import check_out

    model = load(args)
    check_out(args.out, [args.model])
    with connected(args):
        model.export(args.out, side=args.side, lists=args.lists, history=read_history(args, model))
