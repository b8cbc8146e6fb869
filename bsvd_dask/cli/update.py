"""Take new or changed ratings, or new events, into a model."""

import argparse
import time
import warnings
from typing import TYPE_CHECKING

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import editing, input_results, is_of_events, read, read_history
from bsvd_dask.cli.output import note, show
from bsvd_dask.errors import InputError, NoRatingsError

if TYPE_CHECKING:
    from bsvd_dask import Ratings, Recommender


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    about = f"ratings or events: {options.SOURCE_HELP}"
    add("ratings", nargs="?", metavar="RATINGS", help=about)
    add("--out", required=True, metavar="MODEL", help="the model file to write; may be the same")
    add("--fold-in", action="store_true", help="only add new users and items; change no others")
    options.add_features(parser)
    options.add_common(parser, "--history")


def _read_if_any(args: argparse.Namespace, model: "Recommender") -> "Ratings | None":
    """Return the new ratings or events, or None on a day that has none."""
    if args.ratings is None:
        return None
    try:
        ratings = read(args.ratings, args, model)
        len(ratings)  # a lazy source is found to be empty only once it is read
    except NoRatingsError:
        noun = "events" if is_of_events(model) else "ratings"
        has_features = any(options.features(args).values())
        outcome = "only the features are used" if has_features else "the model stays as it is"
        note(f"{args.ratings} has no {noun}, so {outcome}.")
        return None
    return ratings


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.write.writers import check_out

    if args.fold_in and args.history:
        raise InputError("--fold-in needs no --history. Leave one of them out.")
    features = options.features(args)
    has_features = any(features.values())
    if args.ratings is None and not has_features:
        raise InputError("Say what is new: give RATINGS, --item-features or --user-features.")
    check_out(args.out, [args.ratings, args.history, *features.values()])
    unused, skipped, refit_reason = 0, 0, None
    with editing(args) as model, connected(args):
        users_before, items_before = len(model.user_ids_), len(model.item_ids_)
        ratings, began = _read_if_any(args, model), time.perf_counter()
        has_news = ratings is not None or has_features
        if has_news and args.fold_in:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fold_in could not use")  # the results say so
                unused = model.fold_in(ratings, **features).unused_ratings_
        elif has_news:
            model.update(ratings, history=read_history(args, model), **features)
            refit_reason = model.last_update_.refit_reason
            skipped = model.last_update_.skipped_ratings
        results = {
            "model": args.out,
            "n_ratings": 0 if ratings is None else len(ratings),
            "unused_ratings": unused,
            "skipped_ratings": skipped,
            "new_users": len(model.user_ids_) - users_before,
            "new_items": len(model.item_ids_) - items_before,
            "refitted": refit_reason is not None,
            "refit_reason": refit_reason,
            "seconds": round(time.perf_counter() - began, 2),
        }
    show(results | input_results(model, args), args.json, events=is_of_events(model))
