"""Search for better settings, and save the model that has the best."""

import argparse

from bsvd_dask.cli import fitting, options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import check_distinct, check_table, is_of_events, read
from bsvd_dask.cli.output import show

_MIXED_COLUMNS = "learning_rate", "regularization", "half_life"  # they hold more than numbers


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help=options.SOURCE_HELP)
    add("--out", metavar="MODEL", help="the model file to write")
    add("--trials", type=int, default=30, metavar="N", help="the most to run; default: 30")
    add("--timeout", type=float, metavar="SECONDS", help="start no trial after this time")
    add("--trials-out", metavar="FILE", help="write every trial as .csv, .parquet or .xlsx")
    add("--metric", choices=["rmse", "ndcg"], help="default: rmse, or ndcg for events")
    fitting.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask import BlockSVD, tune
    from bsvd_dask.io.write import writers

    if args.out:
        writers.check_out(args.out, [args.ratings])
    check_table(args.trials_out, [args.ratings])
    check_distinct(args.out, args.trials_out, "--out and --trials-out")
    with connected(args):
        ratings, test = fitting.hold_out(read(args.ratings, args), args)
        start = BlockSVD(**fitting.parameters(args))
        model, trials = tune(
            start,
            ratings,
            n_trials=args.trials,
            timeout=args.timeout,
            metric=args.metric,
            by=args.by,
        )
        scores = fitting.score_held_out(model, ratings, test)
    if args.out:
        model.save(args.out)
    if args.trials_out:
        text = trials.astype({name: str for name in _MIXED_COLUMNS if name in trials})
        writers.write_table(pa.Table.from_pandas(text), args.trials_out)
    columns = trials.columns.drop(["trial", "state", "seconds", "chosen"])
    metric = columns[-1]
    rows = trials.astype(object).where(trials.notna(), None)
    chosen = rows[trials.chosen].to_dict("records")[0]
    results = {"model": args.out, "trials": len(trials), "chosen_trial": chosen["trial"]}
    results |= {name: chosen[name] for name in columns}
    show(
        results | {f"untuned_{metric}": rows[metric][0]} | scores,
        args.json,
        test=True,
        events=is_of_events(model),
    )
