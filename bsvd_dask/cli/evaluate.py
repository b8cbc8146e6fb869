"""Score a model on ratings."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.output import show
from bsvd_dask.cli.train import read


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.model.storage import load_model
    from bsvd_dask.serving.evaluate import evaluate

    model = load_model(args.model)[0]
    with options.connected(args), options.runner(args) as runner:
        show(evaluate(read(args.ratings, args), model, runner), args.json)
