"""Order each user's own candidate items."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read_history
from bsvd_dask.cli.output import note_columns, out_or_printer, show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("pairs", metavar="PAIRS", help="users and their candidates: a file, folder, glob or URL")
    add("-n", type=int, help="keep only each user's best N; default: all")
    options.add_by(parser)
    options.add_popularity(parser)
    options.add_reasons(parser)
    add("--exclude-seen", action="store_true", help="leave out what a user has rated")
    options.add_titles(parser)
    options.add_at(parser)
    add("--out", metavar="FILE", help="write .csv, .parquet or .xlsx, or else a Parquet folder")
    options.add_history(parser)
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io import writers

    model = load(args)
    if args.out and not writers.is_folder(args.out):
        inputs = [args.model, args.pairs, args.history, args.titles]
        writers.check_out(args.out, inputs, writers.WRITERS)
    pairs = model.read_pairs(args.pairs, **options.reading(args))
    note_columns(pairs)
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
        )
    if args.out and args.json:
        show({"out": args.out}, as_json=True)
