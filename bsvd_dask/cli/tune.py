"""Search for better settings, and save the model that has the best."""

import argparse

from bsvd_dask.cli import train
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import read
from bsvd_dask.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    add("--out", metavar="MODEL", help="the model file to write")
    add("--trials", type=int, default=30, metavar="N", help="the most to run; default: 30")
    add("--timeout", type=float, metavar="SECONDS", help="start no trial after this time")
    add("--trials-out", metavar="FILE", help="write every trial as .csv, .parquet or .xlsx")
    train.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask import BlockSVD, tune
    from bsvd_dask.io import writers

    for out, endings in ((args.out, None), (args.trials_out, writers.WRITERS)):
        if out:
            writers.check_out(out, [args.ratings], endings)
    if (
        args.out
        and args.trials_out
        and writers.identity(args.out) == writers.identity(args.trials_out)
    ):
        raise ValueError("--out and --trials-out name the same file. Give each its own.")
    with connected(args):
        ratings, test = train.hold_out(read(args.ratings, args), args.test_size, args.seed)
        start = BlockSVD(**train.parameters(args))
        model, trials = tune(start, ratings, n_trials=args.trials, timeout=args.timeout)
        scores = {} if test is None else model.evaluate(test)
    if args.out:
        model.save(args.out)
    if args.trials_out:
        text = trials.astype({"learning_rate": str, "regularization": str})
        writers.write_table(pa.Table.from_pandas(text), args.trials_out)
    columns = "n_factors", "n_epochs", "learning_rate", "regularization", "validation_rmse"
    rows = trials.astype(object).where(trials.notna(), None)
    chosen = rows[trials.chosen].to_dict("records")[0]
    results = {"model": args.out, "trials": len(trials), "chosen_trial": chosen["trial"]}
    results |= {name: chosen[name] for name in columns}
    show(
        results | {"untuned_validation_rmse": rows.validation_rmse[0]} | scores,
        args.json,
        test=True,
    )
