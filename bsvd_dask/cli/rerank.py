"""Order each user's own candidate items."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import check_table, load, read_history, read_pairs
from bsvd_dask.cli.output import out_or_printer, show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("pairs", metavar="PAIRS", help=f"users and their candidates: {options.SOURCE_HELP}")
    add("-n", type=int, help="keep only each user's best N; default: all")
    options.add_shared(parser, "--by", "--popularity", "--reasons")
    add("--exclude-seen", action="store_true", help="leave out what a user has rated")
    options.add_shared(parser, "--titles", "--at")
    options.add_filters(parser)
    add("--out", metavar="FILE", help=f"{options.TABLE_HELP}, or else a Parquet folder")
    options.add_common(parser, "--history")


def run(args: argparse.Namespace) -> None:
    model = load(args)
    check_table(args.out, [args.model, args.pairs, args.history, args.titles], or_folder=True)
    pairs = read_pairs(args, model)
    with connected(args), out_or_printer(args.out, args.json) as out:
        model.rerank(
            pairs,
            args.n,
            by=args.by,
            popularity=args.popularity,
            reasons=args.reasons,
            exclude_seen=args.exclude_seen,
            history=read_history(args, model),
            at=args.at,
            titles=args.titles,
            out=out,
            **options.filters(args),
        )
    if args.out and args.json:
        show({"out": args.out}, as_json=True)
