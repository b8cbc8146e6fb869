"""Train on generated ratings or on a file, compare with baselines, and recommend."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.files import finisher, read
from bsvd_dask.cli.output import aligned, note, records, show
from bsvd_dask.cli.train import fit

_SCORES = "rmse", "mae", "baseline_rmse", "ndcg", "baseline_ndcg", "n_ratings"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", nargs="?", metavar="RATINGS", help="default: generated ratings")
    options.add_titles(parser)
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import datasets, read_ratings
    from bsvd_dask.engine.runner import Threads
    from bsvd_dask.inference.queries import make_query
    from bsvd_dask.inference.recommend import Recommendations
    from bsvd_dask.recommender import Recommender

    if args.ratings is None:
        note("Generating a million synthetic ratings.")
    ratings = read(args.ratings, args) if args.ratings else read_ratings(datasets.make_ratings())
    note(f"Training on four fifths of {len(ratings):,} ratings, and testing on the rest.")
    (train, test), estimator = ratings.split(0.2), Recommender(keep_ratings=True, verbose=True)
    results, scores = fit(estimator, train), estimator.evaluate(test, n=10)
    results |= {name: scores[name] for name in _SCORES}
    model = estimator._fitted()
    with Threads() as runner:
        users, query = model.users.labels[:2], make_query(model, 5, None)
        lists = Recommendations(model, users, query, True, None, runner).collect()
    table = finisher(args, model, "item")(lists.to_arrow())
    if args.json:
        show(results | {"recommendations": records(table)}, as_json=True)
    else:
        show(results, as_json=False, test=True)
        print(f"\nRecommendations for the first users:\n{aligned(table)}")
