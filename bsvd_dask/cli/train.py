"""Train a model on ratings, and save it."""

import argparse
import time
from typing import Any

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note_columns, show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    add("--out", required=True, metavar="MODEL", help="the model file to write")
    add(
        "--test-size", type=options.share_or_count, metavar="SHARE", help="hold out and score these"
    )
    add(
        "--validation",
        metavar="RATINGS",
        help="keep the epoch that is best on these, and stop early",
    )
    add("--method", default="biased", help="biased (the default), or a method of the papers")
    add("--factors", type=int, metavar="K", help="the length of each user's and item's vector")
    add("--epochs", type=int, metavar="N", help="the most passes over the ratings")
    add("--learning-rate", type=float, metavar="RATE", help="of the first epoch")
    add("--regularization", type=float, metavar="WEIGHT", help="larger fits more cautiously")
    add("--momentum", type=float, help="for svdbatch")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="default: GPUs if there are any",
    )
    add("--tol", type=float, help="stop once an epoch improves the RMSE by less")
    add("--seed", type=int, default=0, help="of the split and the model; default: 0")
    add("--blocks", type=int, default=None, metavar="N", help="stripes per side")
    add("--checkpoint-dir", metavar="DIR", help="save as training goes, and resume from there")
    add("--quiet", action="store_true", help="show no progress bar")
    options.add_json(parser)
    options.add_place(parser, gpus=True)
    options.add_reading(parser)


def read(path: str, args: argparse.Namespace) -> Any:
    """Read ratings with the command's options, and say how."""
    from bsvd_dask import read_ratings

    ratings = read_ratings(path, **options.reading(args))
    note_columns(ratings.origin)
    return ratings


def fit_and_score(
    model: Any, ratings: Any, test_size: Any, validation: Any = None
) -> dict[str, Any]:
    """Fit `model`, on all but a test part if there is a `test_size`, and sum up the result."""
    test = None
    if test_size is not None:
        ratings, test = ratings.split(test_size, random_state=model.random_state)
    began = time.perf_counter()
    model.fit(ratings, validation=validation)
    results = {
        "users": len(model.user_ids_),
        "items": len(model.item_ids_),
        "epochs": len(model.history_),
        "device": model.device_,
        "seconds": round(time.perf_counter() - began, 2),
    }
    return results if test is None else results | model.evaluate(test)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import BlockSVD
    from bsvd_dask.cli.tables import check_out

    check_out(args.out, [path for path in (args.ratings, args.validation) if path])
    model = BlockSVD(
        args.factors,
        method=args.method,
        momentum=args.momentum,
        device="cuda" if args.gpus is not None else args.device,
        n_epochs=args.epochs,
        learning_rate=args.learning_rate,
        regularization=args.regularization,
        tol=args.tol,
        n_blocks="auto" if args.blocks is None else args.blocks,
        n_jobs=args.jobs,
        checkpoint_dir=args.checkpoint_dir,
        random_state=args.seed,
        verbose=False if args.quiet else "auto",
    )
    with options.connected(args):
        ratings = read(args.ratings, args)
        validation = read(args.validation, args) if args.validation else None
        results = fit_and_score(model, ratings, args.test_size, validation)
        model.save(args.out)
    show({"model": args.out} | results, args.json, test=True)
