"""Predict a rating for each pair of user and item."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import check_table, load, read_pairs
from bsvd_dask.cli.output import note, out_or_printer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("pairs", metavar="PAIRS", help=options.SOURCE_HELP)
    parser.add_argument("--out", metavar="FILE", help=options.TABLE_HELP)
    parser.add_argument(
        "--unknown",
        choices=["baseline", "nan", "raise"],
        default="baseline",
        help="for ids that the model has not seen; default: the mean plus the known side's bias",
    )
    options.add_common(parser)


def run(args: argparse.Namespace) -> None:
    model = load(args)
    check_table(args.out, [args.model, args.pairs])
    pairs = read_pairs(args, model)
    with connected(args), out_or_printer(args.out, args.json) as out:
        n_pairs, n_unknown = model.predict(pairs, unknown=args.unknown, out=out)
    if n_unknown:
        note(f"{n_unknown:,} of {n_pairs:,} pairs have an id that the model has not seen.")
