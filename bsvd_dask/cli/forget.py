"""Remove users or items from a model, with all their ratings, and fit it again."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import editing, is_of_events, read_history
from bsvd_dask.cli.output import show
from bsvd_dask.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--user", dest="users", action="append", metavar="ID", help="a user; may repeat")
    add("--item", dest="items", action="append", metavar="ID", help="an item; may repeat")
    add("--out", required=True, metavar="MODEL", help="the model file to write; may be the same")
    options.add_common(parser, "--history")


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.write.writers import check_out

    if not (args.users or args.items):
        raise InputError("Say what to forget, with --user or --item.")
    check_out(args.out, [args.history])
    with editing(args) as model, connected(args):
        users_before, items_before = len(model.user_ids_), len(model.item_ids_)
        report = model.forget(
            args.users, args.items, history=read_history(args, model)
        ).last_update_
    results = {
        "model": args.out,
        "removed_users": users_before - len(model.user_ids_),
        "removed_items": items_before - len(model.item_ids_),
        "removed_ratings": report.n_ratings,
        "refitted": report.refitted,
        "refit_reason": report.refit_reason,
    }
    show(results, args.json, events=is_of_events(model))
