"""Fit and score a model on each of several folds, shuffled or rolling forward in time."""

import argparse

from bsvd_dask.cli import fitting, options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import read
from bsvd_dask.cli.output import print_table


def _folds(text: str) -> int | str:
    return text if text == "time" else int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", metavar="RATINGS", help=options.SOURCE_HELP)
    about = "the number of folds, or 'time' for five by time; default: 5"
    parser.add_argument("--cv", type=_folds, default=5, metavar="FOLDS", help=about)
    options.add_list_metrics(parser)
    fitting.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask import BlockSVD, cross_validate

    if args.test_size is not None:
        raise ValueError("--cv sets the size of the test parts. Leave --test-size out.")
    model = BlockSVD(**fitting.parameters(args))
    with connected(args):
        folds = cross_validate(
            model,
            read(args.ratings, args),
            args.cv,
            args.n,
            by=args.by,
            liked=options.liked(args, typed=bool(args.event_weights)),
            exclude_seen=not args.include_seen,
        )
    print_table(pa.Table.from_pandas(folds, preserve_index=False), args.json)
