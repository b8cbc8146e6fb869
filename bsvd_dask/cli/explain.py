"""List a user's own items that add most to the score of an item."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read_history
from bsvd_dask.cli.output import note, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--user", required=True, metavar="ID")
    add("--item", required=True, metavar="ID", help="the item whose score to explain")
    length = parser.add_mutually_exclusive_group().add_argument
    length("-n", type=int, default=5, help="how many of the user's items; default: 5")
    about = "all of them, and a last row without an item for the rest of the score"
    length("--all", action="store_true", help=about)
    add("--include-seen", action="store_true", help="explain the score that recommend has with it")
    options.add_common(parser, "--by", "--titles", "--popularity", "--at", "--history")


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask.io.cells import to_arrow

    model = load(args)
    if model.count_unknown(users=args.user):
        note("The model has not seen this user, so no item of theirs adds to the score.")
    with connected(args):
        rows = model.explain(
            args.user,
            args.item,
            None if args.all else args.n,
            by=args.by,
            exclude_seen=not args.include_seen,
            popularity=args.popularity,
            history=read_history(args, model),
            at=args.at,
            titles=args.titles,
        )
    print_table(pa.table({name: to_arrow(column) for name, column in rows.items()}), args.json)
