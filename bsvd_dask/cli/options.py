"""Options that several commands share."""

import argparse
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bsvd_dask.cli.flags import FLAGS, REPEATED, ROLES

SOURCE_HELP = "a file, folder, glob or URL"
TABLE_HELP = "write .csv, .parquet or .xlsx"

_COLUMNS = {
    "user": "users: a name, or a position from 0",
    "item": "items",
    "rating": "ratings or, with --events, of counts",
    "timestamp": "times; 'none' leaves times out",
    "event": "each event's type; 'none' counts all rows alike",
    "position": "numbers that only order each user's events",
}

# These options mean the same in every command that has them. The values are for `add_argument`.
_SHARED: dict[str, dict[str, Any]] = {
    "--at": {"metavar": "TIME", "help": "for a temporal model; default: its latest state"},
    "--by": {
        "choices": ["blend", "rating", "next"],
        "help": "next: for a user's very next event; default: blend, if the model has it",
    },
    "--diversity": {
        "type": float,
        "default": 0,
        "metavar": "X",
        "help": "from 0 to 1: make the items of a list less alike; default: 0",
    },
    "--history": {
        "metavar": "RATINGS",
        "help": "the training ratings or events, if the model does not keep them",
    },
    "--json": {"action": "store_true", "help": "print one JSON document"},
    "--popularity": {
        "type": float,
        "metavar": "X",
        "help": "from -1 (favour the long tail) to 1 (favour what many have); default: 0",
    },
    "--reasons": {
        "action": "store_true",
        "help": "add the column 'because': the user's own item that lifts a score most, if any",
    },
    "--titles": {"metavar": "FILE", "help": "a table of item ids and titles"},
}


def add_shared(parser: argparse.ArgumentParser, *flags: str) -> None:
    """Add the shared options that `flags` name, such as "--titles", in that order."""
    for flag in flags:
        parser.add_argument(flag, **_SHARED[flag])


def add_common(parser: argparse.ArgumentParser, *flags: str, gpus: bool = False) -> None:
    """Add the shared options `flags`, then `--json`, where to run and how to read."""
    add_shared(parser, *flags, "--json")
    add_place(parser, gpus=gpus)
    add_reading(parser)


def _column(text: str) -> str | int:
    """Parse a column's name or position."""
    return int(text) if text.isdecimal() else text


def _weight(text: str) -> tuple[str, float]:
    """Parse `--event-weight`."""
    name, equals, number = text.rpartition("=")
    with suppress(ValueError):
        if equals:
            return name, float(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a type and a number, such as view=1")


def share_or_count(text: str) -> float:
    """Parse `--test-size`: a number of ratings, or a share of them."""
    return int(text) if text.isdecimal() else float(text)


def add_split_order(parser: argparse.ArgumentParser) -> None:
    """Add the option that says which rows are held out."""
    about = "hold out the latest rows or any; default: time for events with times, else random"
    parser.add_argument("--by", choices=["time", "random"], help=about)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read a file."""
    group = parser.add_argument_group("reading")
    for role in ROLES:
        about = f"the column of {_COLUMNS[role]}"
        group.add_argument(
            FLAGS[role], dest=f"{role}_column", type=_column, metavar="COLUMN", help=about
        )
    about = "each row is a click, a play or a purchase, and has no rating"
    group.add_argument("--events", action="store_true", help=about)
    for name, kind, metavar, about in (
        ("event_weights", _weight, "TYPE=X", "the weight of a type of event, such as view=1"),
        ("seen_events", str, "TYPE", "a type after which an item counts as seen (default: all)"),
        ("missing_ids", str, "ID", "an id that means nobody or nothing"),
    ):
        about += "; may repeat"
        group.add_argument(
            FLAGS[name], dest=name, type=kind, action="append", metavar=metavar, help=about
        )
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
    options |= {role: False for role in ("timestamp", "event") if options[role] == "none"}
    for name in ("layout", "missing", "encoding", "skip_rows"):
        options[name] = getattr(args, name)
    options |= {name: getattr(args, name) for name in REPEATED}
    if args.events and args.rating_column is None:
        options["rating"] = False
    return options


def add_features(parser: argparse.ArgumentParser) -> None:
    """Add `--item-features` and `--user-features`."""
    for role in ("item", "user"):
        words = f"a table of {role} ids, and their numbers, categories, tags or text"
        parser.add_argument(f"--{role}-features", metavar="FILE", help=words)


def features(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_features` as keyword arguments."""
    return {"item_features": args.item_features, "user_features": args.user_features}


@dataclass(frozen=True)
class _File(os.PathLike[str]):
    """A file of ids. Unlike a `pathlib.Path`, it leaves a URL as it is."""

    name: str

    def __fspath__(self) -> str:
        return self.name


def _cap(text: str) -> tuple[str, int]:
    """Parse `--max-per`."""
    column, _, number = text.rpartition("=")
    if column and number.isdecimal():
        return column, int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a column and a number, such as brand=2")


def add_filters(parser: argparse.ArgumentParser, *, by_id: bool = True) -> None:
    """Add the options that say what a list may hold. Without `by_id`, there is no `--item`."""
    add = parser.add_argument_group(
        "what a list may hold (all but --min-ratings may repeat)"
    ).add_argument
    for flag, name, about in (
        ("--item", "items", "list only"),
        ("--exclude-item", "exclude_items", "never list"),
    ):
        if by_id or name != "items":
            add(flag, dest=name, action="append", metavar="ID", help=f"{about} this item")
        about += " the items of this file, which may have other columns"
        add(f"{flag}s", dest=name, action="append", type=_File, metavar="FILE", help=about)
    about = "list only items with at least N training ratings"
    add("--min-ratings", type=int, metavar="N", help=about)
    about = "list at most N items with one value of this column of the item features"
    add("--max-per", action="append", type=_cap, metavar="COLUMN=N", help=about)


def filters(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_filters` as keyword arguments."""
    named = {name: getattr(args, name) for name in ("items", "exclude_items", "min_ratings")}
    return named | {"max_per": args.max_per and dict(args.max_per)}


def add_lists(parser: argparse.ArgumentParser, *, by_id: bool = True) -> None:
    """Add the options that shape a ranked list. `by_id` is as for `add_filters`."""
    parser.add_argument("-n", type=int, default=10, help="the length of each list; default: 10")
    add_shared(parser, "--by", "--titles")
    add_filters(parser, by_id=by_id)


def add_list_metrics(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how lists are scored."""
    add = parser.add_argument
    add("-n", type=int, help="also score lists of this length; default for events: 10")
    about = (
        "with -n, the lowest rating that counts as a hit (default: the training mean), or a type "
        "of event that does, which may repeat (default: the heaviest)"
    )
    add("--liked", action="append", metavar="RATING|TYPE", help=about)
    add(
        "--include-seen", action="store_true", help="list seen items too, and count repeats as hits"
    )


def liked(args: argparse.Namespace, *, typed: bool) -> float | list[str] | None:
    """Return `--liked` as types of event if the events are `typed`, and otherwise as a number."""
    given: list[str] | None = args.liked
    if given is not None and not typed:
        with suppress(ValueError):
            return float(given[-1])
    return given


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
