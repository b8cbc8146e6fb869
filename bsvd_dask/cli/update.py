"""Take new and changed ratings into a model."""

import argparse
import time
import warnings

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import input_results, load, read, read_history
from bsvd_dask.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    add("--out", required=True, metavar="MODEL", help="the model file to write; may be the same")
    add("--fold-in", action="store_true", help="only add new users and items; change no others")
    options.add_history(parser)
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.writers import check_out

    if args.fold_in and args.history:
        raise ValueError("--fold-in needs no --history. Leave one of them out.")
    check_out(args.out, [args.ratings, args.history])
    model = load(args)
    users_before, items_before = len(model.user_ids_), len(model.item_ids_)
    with connected(args):
        ratings, began = read(args.ratings, args, model), time.perf_counter()
        if args.fold_in:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fold_in could not use")  # the results say so
                model.fold_in(ratings)
        else:
            model.update(ratings, history=read_history(args, model))
        results = {
            "model": args.out,
            "n_ratings": len(ratings),
            "unused_ratings": model.unused_ratings_ if args.fold_in else 0,
            "new_users": len(model.user_ids_) - users_before,
            "new_items": len(model.item_ids_) - items_before,
            "seconds": round(time.perf_counter() - began, 2),
        }
        model.save(args.out)
    show(results | input_results(model, args), args.json)
