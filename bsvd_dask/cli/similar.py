"""List the items that are most like an item, or the users most like a user."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.files import finisher, load
from bsvd_dask.cli.output import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--item", dest="items", action="append", metavar="ID", help="may repeat")
    add("--user", dest="users", action="append", metavar="ID", help="may repeat")
    add("--all-items", action="store_true", help="the neighbours of every item")
    options.add_lists(parser)
    parser.add_argument("--out", metavar="FILE", help="write .csv, .parquet or .xlsx")
    options.add_json(parser)
    options.add_place(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.inference.queries import make_query
    from bsvd_dask.inference.recommend import similar
    from bsvd_dask.io import writers

    if args.users and (args.titles or args.exclude_items):
        raise ValueError("--titles and --exclude-item are about items. Leave them out with --user.")
    model, axis = load(args)._fitted(), int(not args.users)
    if args.out:
        writers.check_out(args.out, [args.model, args.titles], writers.WRITERS)
    filters = None, args.exclude_items, args.min_ratings
    query, finish = (
        make_query(model, args.n, args.by, *filters, axis=axis),
        finisher(args, model, "neighbor"),
    )
    with options.connected(args), options.runner(args) as runner:
        table = finish(similar(model, axis, args.users or args.items, query, runner).to_arrow())
    if args.out:
        writers.write_table(table, args.out)
    else:
        print_table(table, args.json)
