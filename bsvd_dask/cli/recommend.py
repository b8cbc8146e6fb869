"""List the best items for users, or the likeliest users for items."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import check_table, load, read_history
from bsvd_dask.cli.output import note, out_or_printer, show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add(
        "--user", dest="users", action="append", metavar="ID", help="may repeat; default: all users"
    )
    about = "list users instead: those who are likeliest to take this item; may repeat"
    add("--for-item", dest="for_items", action="append", metavar="ID", help=about)
    about = "with one --user: an item of theirs since the model learnt; may repeat, latest last"
    add("--session", action="append", metavar="ID", help=about)
    options.add_lists(parser)
    options.add_shared(parser, "--popularity", "--diversity", "--reasons")
    add("--include-seen", action="store_true", help="also list what a user has rated")
    options.add_shared(parser, "--at")
    add("--out", metavar="FILE", help=f"{options.TABLE_HELP}, or else a Parquet folder")
    options.add_common(parser, "--history")


def _list_audiences(args: argparse.Namespace) -> None:
    shaping = args.users, args.by, args.popularity, args.diversity, args.reasons, args.include_seen
    if any((*shaping, args.session, args.at, *options.filters(args).values())):
        raise ValueError(
            "--for-item lists users, so it goes only with -n, --history, --titles and --out. Leave "
            "out the options that shape lists of items."
        )
    model = load(args)
    check_table(args.out, [args.model, args.history, args.titles])
    with connected(args), out_or_printer(args.out, args.json) as out:
        history = read_history(args, model)
        model.recommend_users(args.for_items, args.n, history=history, titles=args.titles, out=out)
    if args.out and args.json:
        show({"out": args.out, "items": len(set(args.for_items))}, as_json=True)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask.io.ids import TEXT, integers_if_plain

    if args.for_items:
        _list_audiences(args)
        return
    model = load(args)
    check_table(args.out, [args.model, args.history, args.titles], or_folder=True)
    users = args.users
    if users and model.user_ids_.dtype.kind in "iu":  # print the ids as the model holds them
        users = integers_if_plain(pa.array(users, TEXT))
    if users and (n_unknown := model.count_unknown(users=users)):
        note(f"The model has not seen {n_unknown:,} of the users. Their rows have known = false.")
    if args.session and (n_unknown := model.count_unknown(items=args.session)):
        note(f"The model has not seen {n_unknown:,} of the session's items. They are left out.")
    with connected(args), out_or_printer(args.out, args.json) as out:
        model.recommend(
            users,
            args.n,
            session=args.session,
            by=args.by,
            popularity=args.popularity,
            diversity=args.diversity,
            reasons=args.reasons,
            exclude_seen=not args.include_seen,
            history=read_history(args, model),
            at=args.at,
            titles=args.titles,
            out=out,
            **options.filters(args),
        )
    if args.out and args.json:
        n_users = len(set(args.users)) if args.users else len(model.user_ids_)
        show({"out": args.out, "users": n_users}, as_json=True)
