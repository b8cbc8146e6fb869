"""List the items that are most like an item, or the users most like a user."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import check_table, load
from bsvd_dask.cli.output import out_or_printer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--item", dest="of_items", action="append", metavar="ID", help="may repeat")
    add("--user", dest="users", action="append", metavar="ID", help="may repeat")
    add("--all-items", action="store_true", help="the neighbours of every item")
    options.add_lists(parser, by_id=False)
    parser.add_argument("--out", metavar="FILE", help=options.TABLE_HELP)
    options.add_shared(parser, "--json")
    options.add_place(parser)


def run(args: argparse.Namespace) -> None:
    if args.users and (args.titles or args.items or args.exclude_items or args.max_per):
        raise ValueError(
            "--titles, --items, --exclude-item and --max-per are about items. Leave them out with "
            "--user."
        )
    model = load(args)
    check_table(args.out, [args.model, args.titles])
    with connected(args), out_or_printer(args.out, args.json) as out:
        if args.users:
            model.similar_users(
                args.users, args.n, by=args.by, min_ratings=args.min_ratings, out=out
            )
        else:
            filters = options.filters(args)
            filters["among"] = filters.pop("items")
            model.similar_items(
                args.of_items, args.n, by=args.by, titles=args.titles, out=out, **filters
            )
