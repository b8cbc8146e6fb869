"""List the best items for users."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.files import finisher, load, read_history
from bsvd_dask.cli.output import note, print_table, show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add(
        "--user", dest="users", action="append", metavar="ID", help="may repeat; default: all users"
    )
    options.add_lists(parser)
    add("--item", dest="items", action="append", metavar="ID", help="list only these; may repeat")
    add("--include-seen", action="store_true", help="also list what a user has rated")
    add("--at", metavar="TIME", help="for a temporal model; default: its latest state")
    add("--out", metavar="FILE", help="write .csv, .parquet or .xlsx, or else a Parquet folder")
    options.add_history(parser)
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask.inference.queries import make_query
    from bsvd_dask.inference.recommend import Recommendations
    from bsvd_dask.io import writers
    from bsvd_dask.io.ids import TEXT, integers_if_plain

    model = load(args)._fitted()
    if args.out and not writers.is_folder(args.out):
        writers.check_out(args.out, [args.model, args.history, args.titles], writers.WRITERS)
    users = args.users and pa.array(args.users, TEXT)
    users = integers_if_plain(users) if users and model.users.ids.numeric else users
    filters = args.items, args.exclude_items, args.min_ratings
    query, finish = (
        make_query(model, args.n, args.by, *filters, at=args.at),
        finisher(args, model, "item"),
    )
    with options.connected(args), options.runner(args) as runner:
        lists = Recommendations(
            model, users, query, not args.include_seen, read_history(args), runner
        )
        if unknown := int((lists.selection.rows < 0).sum()):
            note(f"The model has not seen {unknown:,} of the users. Their rows have known = false.")
        if args.out:
            lists.write(args.out, finish)
            if args.json:
                show({"out": args.out, "users": len(lists.selection)}, as_json=True)
        else:
            print_table(finish(lists.collect().to_arrow()), args.json)
