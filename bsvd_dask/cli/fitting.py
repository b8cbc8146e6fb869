"""What the commands that fit a model share: its settings, the hold-out and the figures."""

import argparse
import time
from typing import TYPE_CHECKING, Any

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note

if TYPE_CHECKING:
    from bsvd_dask import Ratings, Recommender


def _half_life(text: str) -> float | str | None:
    """Parse `--half-life`."""
    return None if text == "none" else text if text == "auto" else float(text)


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add the options that `train`, `tune` and `cross-validate` share."""
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add(
        "--test-size", type=options.share_or_count, metavar="SHARE", help="hold out and score these"
    )
    options.add_split_order(parser)
    about = (
        "biased, compound, temporal, implicit or a paper's; default: biased, or implicit for events"
    )
    add("--method", default="auto", help=about)
    add("--factors", type=int, metavar="K", help="the length of each user's and item's vector")
    add("--epochs", type=int, metavar="N", help="the most passes over the ratings")
    add("--learning-rate", type=float, metavar="RATE", help="of the first epoch")
    add("--regularization", type=float, metavar="WEIGHT", help="larger fits more cautiously")
    add("--momentum", type=float, help="for svdbatch")
    add("--tol", type=float, help="stop once an epoch improves the RMSE by less")
    add("--ranking", action=switch, help="fit the list model for blended recommendations")
    add("--neighbors", type=int, metavar="N", help="per item, in the list model")
    about = "after which an event counts half: auto (the default), a number, or none"
    add("--half-life", type=_half_life, default="auto", metavar="DAYS", help=about)
    add("--keep-ratings", action=switch, help="keep the ratings in the model; default: up to 50M")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: the faster one")
    add("--seed", type=int, default=0, help="of the split and the model; default: 0")
    add("--blocks", type=int, metavar="N", help="stripes per side")
    add("--checkpoint-dir", metavar="DIR", help="save as training goes, and resume from there")
    add("--quiet", action="store_true", help="show no progress bar")
    options.add_common(parser, gpus=True)


def parameters(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_settings` as keyword arguments for the estimator."""
    same = "half_life", "momentum", "learning_rate", "regularization", "tol", "ranking"
    return {name: getattr(args, name) for name in (*same, "checkpoint_dir")} | {
        "method": "implicit" if args.events and args.method == "auto" else args.method,
        "n_neighbors": args.neighbors,
        "n_factors": args.factors,
        "n_epochs": args.epochs,
        "n_blocks": "auto" if args.blocks is None else args.blocks,
        "n_jobs": args.jobs,
        "device": "cuda" if args.gpus is not None else args.device,
        "keep_ratings": "auto" if args.keep_ratings is None else args.keep_ratings,
        "random_state": args.seed,
        "verbose": False if args.quiet else "auto",
    }


def hold_out(ratings: "Ratings", args: argparse.Namespace) -> "tuple[Ratings, Ratings | None]":
    """Return the training set and the test set, which is None without `--test-size`."""
    if args.test_size is None:
        return ratings, None
    if parameters(args)["method"] == "implicit":
        ratings = ratings.as_events()
    if (by := ratings.split_order(args.by)) == "time":
        note("Holding out the latest rows. To serve lists, train again without --test-size.")
    return ratings.split(args.test_size, by=by, random_state=args.seed)


def fit(
    model: "Recommender",
    ratings: "Ratings | None",
    validation: "Ratings | None" = None,
    **features: Any,
) -> dict[str, object]:
    """Fit `model`, and return the figures to print."""
    began = time.perf_counter()
    model.fit(ratings, validation=validation, **features)
    return {
        "method": model.method_,
        "users": len(model.user_ids_),
        "items": len(model.item_ids_),
        "epochs": len(model.history_),
        "device": model.device_,
        "seconds": round(time.perf_counter() - began, 2),
    }


def score_held_out(
    model: "Recommender", ratings: "Ratings | None", test: "Ratings | None"
) -> dict[str, float | None]:
    """Score a model that was fitted on `ratings`, and keep the `test` pairs out of its lists."""
    if test is None:
        return {}
    history = None if model.keeps_ratings_ else ratings
    scores = model.evaluate(test, history=history)
    if not model.keeps_ratings_:  # a file without the training pairs gets no test pairs either
        return scores
    if (seen := test.origin.reading.seen_events) is None:
        model.mark_seen(test)
    elif len(pairs := (rows := test.to_pandas())[rows.event.isin(seen)]):
        model.mark_seen(pairs[["user", "item"]])
    return scores
