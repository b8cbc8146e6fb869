"""Fit and score a model on each of several folds, shuffled or rolling forward in time."""

import argparse

from bsvd_dask.cli import train
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.evaluate import add_list_metrics
from bsvd_dask.cli.files import read
from bsvd_dask.cli.output import out_or_printer


def _folds(text: str) -> int | str:
    return text if text == "time" else int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    about = "a number of shuffled folds, or 'time' for rolling ones; default: 5"
    parser.add_argument("--cv", type=_folds, default=5, metavar="FOLDS", help=about)
    add_list_metrics(parser)
    train.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask import BlockSVD, cross_validate

    if args.test_size is not None:
        raise ValueError("--cv sets the size of the test parts. Leave --test-size out.")
    model = BlockSVD(**train.parameters(args))
    with connected(args):
        folds = cross_validate(
            model,
            read(args.ratings, args),
            args.cv,
            args.n,
            liked=args.liked,
            exclude_seen=not args.include_seen,
        )
    with out_or_printer(None, args.json) as write:
        assert callable(write)
        write(pa.Table.from_pandas(folds, preserve_index=False))
