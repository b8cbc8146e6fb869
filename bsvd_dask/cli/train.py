"""Train a model on ratings or events, and save it."""

import argparse
from typing import TYPE_CHECKING

from bsvd_dask.cli import fitting, options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import input_results, is_of_events, read
from bsvd_dask.cli.output import note, show
from bsvd_dask.errors import NoRatingsError

if TYPE_CHECKING:
    from bsvd_dask import Recommender


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ratings", metavar="RATINGS", help=options.SOURCE_HELP)
    add("--out", required=True, metavar="MODEL", help="the model file to write")
    add("--validation", metavar="RATINGS", help="keep the epoch that is best on these")
    options.add_features(parser)
    fitting.add_settings(parser)


def _features_taken(model: "Recommender") -> dict[str, dict[str, str]]:
    """Return how each column of the users' and the items' features was taken."""
    return {
        f"{side}_features": rows.groupby("column", sort=False).taken_as.agg(" and ".join).to_dict()
        for side, rows in model.feature_report_.groupby("side")
    }


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import Recommender
    from bsvd_dask.io.write.writers import check_out

    check_out(args.out, [args.ratings, args.validation, args.item_features, args.user_features])
    if args.by and args.test_size is None:
        raise ValueError("--by says which rows --test-size holds out. Give that too.")
    model = Recommender(**fitting.parameters(args))
    with connected(args):
        ratings = test = None
        try:
            ratings, test = fitting.hold_out(read(args.ratings, args), args)
        except NoRatingsError as error:
            if not args.item_features or args.test_size is not None:
                raise
            note(f"{error} Until an update brings some, the model goes by the features alone.")
        validation = read(args.validation, args) if args.validation else None
        results = fitting.fit(model, ratings, validation, **options.features(args))
        results |= _features_taken(model)
        results |= fitting.score_held_out(model, ratings, test)
        model.save(args.out)
    results = {"model": args.out} | results | input_results(model, args)
    show(results, args.json, test=True, events=is_of_events(model))
