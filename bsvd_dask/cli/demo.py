"""Train on generated ratings or on a file, compare with baselines, and recommend."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.files import read_data
from bsvd_dask.cli.fitting import fit
from bsvd_dask.cli.output import note, print_aligned, records, show

_SCORES = (
    "rmse",
    "mae",
    "baseline_rmse",
    "ndcg",
    "baseline_ndcg",
    "recent_baseline_ndcg",
    "n_ratings",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", nargs="?", metavar="RATINGS", help="default: generated ratings")
    options.add_shared(parser, "--titles", "--json")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa

    from bsvd_dask import Recommender, datasets, read_ratings

    if args.ratings is None:
        note("Generating a million synthetic ratings.")
    ratings = read_data(args) if args.ratings else read_ratings(datasets.make_ratings())
    by, rows = ratings.split_order(None), "events" if ratings.events else "ratings"
    fifth = "the latest" if by == "time" else "a random"
    note(f"Testing on {fifth} fifth of {len(ratings):,} {rows}, and training on the rest.")
    train, test = ratings.split(0.2, by=by)
    model = Recommender(keep_ratings=True, verbose=True)
    results = fit(model, train)
    scores = model.evaluate(test, n=10)
    results |= {name: scores[name] for name in _SCORES if name in scores}  # events have no errors
    pieces: list[pa.Table] = []
    model.recommend(model.user_ids_[:2], 5, titles=args.titles, out=pieces.append)
    table = pa.concat_tables(pieces)
    if args.json:
        show(results | {"recommendations": records(table)}, as_json=True)
    else:
        show(results, as_json=False, test=True, events=ratings.events)
        print("\nRecommendations for the first users:")
        print_aligned(table)
