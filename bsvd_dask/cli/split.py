"""Write ratings or events as a training file and a test file."""

import argparse
from typing import TYPE_CHECKING

from bsvd_dask.cli import options
from bsvd_dask.cli.files import check_distinct, read_data
from bsvd_dask.cli.flags import FLAGS
from bsvd_dask.cli.output import note, show

if TYPE_CHECKING:
    import pyarrow as pa

    from bsvd_dask import Ratings

_NOT_IN_A_PART = ("event_weights", "seen_events", "position")  # options that a table cannot hold


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help=f"ratings or events: {options.SOURCE_HELP}")
    add("--train", required=True, metavar="FILE", help=options.TABLE_HELP)
    add("--test", required=True, metavar="FILE", help="likewise")
    add(
        "--test-size",
        type=options.share_or_count,
        default=0.2,
        metavar="SHARE",
        help="default: 0.2",
    )
    options.add_split_order(parser)
    add("--at", metavar="TIME", help="hold out everything from this time on, such as 2024-11-01")
    about = "hold out N items of each user who has more, with their ratings or all their events"
    add("--per-user", type=int, metavar="N", help=about)
    add("--seed", type=int, default=0, help="default: 0")
    options.add_shared(parser, "--json")
    options.add_reading(parser)


def _as_table(part: "Ratings", args: argparse.Namespace) -> "pa.Table":
    """Return a part as a table that reads the same with the source's column options, or none."""
    import pyarrow as pa

    from bsvd_dask.io.options import ALL_ROLES
    from bsvd_dask.io.roles import EVENT_COUNT

    table = part.to_arrow()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    chosen = {role: getattr(args, f"{role}_column") for role in columns}
    if part.events and any(choice is not None for choice in chosen.values()):
        columns.setdefault("rating", pa.repeat(1, len(table)))
    # A column that was chosen by its position stays there.
    placed = {choice: role for role, choice in chosen.items() if isinstance(choice, int)}
    others = (role for role in ALL_ROLES if role in columns and role not in placed.values())
    width = max(len(columns), max(placed, default=0) + 1)
    order = [placed.get(n) or next(others, f"unused_{n}") for n in range(width)]
    names = [EVENT_COUNT if part.events and name == "rating" else name for name in order]
    return pa.table([columns.get(name, pa.nulls(len(table), pa.int8())) for name in order], names)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io.write import writers

    for out in (args.train, args.test):
        writers.check_out(out, [args.ratings], writers.WRITERS)
    check_distinct(args.train, args.test, "--train and --test")
    parts = read_data(args).split(
        args.test_size, by=args.by, per_user=args.per_user, random_state=args.seed, at=args.at
    )
    for part, out in zip(parts, (args.train, args.test), strict=True):
        writers.write_table(_as_table(part, args), out)
    if report := parts[0].report:
        report.warn()
    if needed := [
        FLAGS[name] for name in _NOT_IN_A_PART if options.reading(args)[name] is not None
    ]:
        note(f"Give train the same {' and '.join(needed)}. The model then remembers them.")
    sizes = {"train_ratings": len(parts[0]), "test_ratings": len(parts[1])}
    show(sizes, args.json, events=parts[0].events)
