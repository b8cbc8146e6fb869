"""Options that several commands share."""

import argparse
from typing import Any

from bsvd_dask.cli.flags import FLAGS, ROLES


def _column(text: str) -> str | int:
    """Parse a column's name or position."""
    return int(text) if text.isdecimal() else text


def share_or_count(text: str) -> float:
    """Parse `--test-size`: a number of ratings, or a share of them."""
    return int(text) if text.isdecimal() else float(text)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read a file."""
    group = parser.add_argument_group("reading")
    for role in ROLES:
        about = f"the {role}'s column: a name, or a position from 0"
        if role == "timestamp":
            about += "; 'none' leaves times out"
        group.add_argument(
            FLAGS[role], dest=f"{role}_column", type=_column, metavar="COLUMN", help=about
        )
    about = "each row is a click, a play or a purchase, and has no rating"
    group.add_argument("--events", action="store_true", help=about)
    group.add_argument(
        "--layout", choices=["auto", "long", "wide"], default="auto", help="wide: a column per item"
    )
    group.add_argument(
        "--missing",
        action="append",
        metavar="VALUE",
        help="a number or a word that means 'not rated'; may repeat",
    )
    group.add_argument("--skip-rows", type=int, metavar="N", help="the lines above the table")
    group.add_argument("--encoding", help="of text files, such as cp1252")


def reading(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_reading` as keyword arguments for `read_ratings`."""
    options = {role: getattr(args, f"{role}_column") for role in ROLES}
    options |= {
        name: getattr(args, name) for name in ("layout", "missing", "encoding", "skip_rows")
    }
    if args.events and args.rating_column is None:
        options["rating"] = False
    return options | {"timestamp": False} if args.timestamp_column == "none" else options


def add_history(parser: argparse.ArgumentParser) -> None:
    """Add `--history`."""
    about = "the training ratings or events, if the model does not keep them"
    parser.add_argument("--history", metavar="RATINGS", help=about)


def add_features(parser: argparse.ArgumentParser) -> None:
    """Add `--item-features` and `--user-features`."""
    for role in ("item", "user"):
        words = f"a table of {role} ids, and their numbers, categories, tags or text"
        parser.add_argument(f"--{role}-features", metavar="FILE", help=words)


def features(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_features` as keyword arguments."""
    return {"item_features": args.item_features, "user_features": args.user_features}


def add_titles(parser: argparse.ArgumentParser) -> None:
    """Add `--titles`."""
    parser.add_argument("--titles", metavar="FILE", help="a table of item ids and titles")


def add_lists(parser: argparse.ArgumentParser) -> None:
    """Add the options that shape a ranked list."""
    add = parser.add_argument
    add("-n", type=int, default=10, help="the length of each list; default: 10")
    add_by(parser)
    add(
        "--exclude-item",
        dest="exclude_items",
        action="append",
        metavar="ID",
        help="never list this item; may repeat",
    )
    add(
        "--min-ratings",
        type=int,
        metavar="N",
        help="list only items with at least N training ratings",
    )
    add_titles(parser)


def add_by(parser: argparse.ArgumentParser) -> None:
    """Add `--by`, the score that a list is ranked by."""
    about = "default: blend, if the model has it"
    parser.add_argument("--by", choices=["blend", "rating"], help=about)


def add_at(parser: argparse.ArgumentParser) -> None:
    """Add `--at`, the time for which a list is made."""
    about = "for a temporal model; default: its latest state"
    parser.add_argument("--at", metavar="TIME", help=about)


def add_diversity(parser: argparse.ArgumentParser) -> None:
    """Add `--diversity`."""
    about = "from 0 to 1: make the items of a list less alike; default: 0"
    parser.add_argument("--diversity", type=float, default=0, metavar="X", help=about)


def add_popularity(parser: argparse.ArgumentParser) -> None:
    """Add `--popularity`."""
    about = "from -1 (favour the long tail) to 1 (favour what many have); default: 0"
    parser.add_argument("--popularity", type=float, metavar="X", help=about)


def add_reasons(parser: argparse.ArgumentParser) -> None:
    """Add `--reasons`."""
    about = "add the column 'because': the user's own item that adds most to each score"
    parser.add_argument("--reasons", action="store_true", help=about)


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_place(parser: argparse.ArgumentParser, *, gpus: bool = False) -> None:
    """Add the options that choose threads, local workers or a cluster."""
    group = parser.add_argument_group("where to run (default: threads on every core)")
    place = group.add_mutually_exclusive_group()
    place.add_argument("--jobs", type=int, metavar="N", help="on N threads")
    place.add_argument("--workers", type=int, metavar="N", help="on N local worker processes")
    place.add_argument("--scheduler", metavar="ADDRESS", help="on a running Dask cluster")
    parser.set_defaults(gpus=None)
    if gpus:
        place.add_argument("--gpus", type=int, metavar="N", help="on N local GPUs, a worker each")
