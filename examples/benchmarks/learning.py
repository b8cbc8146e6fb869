"""What `tune` and, on a cut by time, time terms do to the test RMSE."""

import pandas as pd
from common import data_folder, header, real_sets, row, seconds, timed

from bsvd_dask import BlockSVD, read_ratings, tune


def fit(method, train):
    return BlockSVD(method=method, verbose=False).fit(train)


if __name__ == "__main__":
    sets = {name: parts for name, *parts in real_sets(data_folder(__doc__))}
    header(
        "Set", "`tune`", "Its RMSE less the default's", "Cut by time: `temporal` less `compound`"
    )
    for name, (train, test) in sets.items():
        took, (model, _) = timed(tune, BlockSVD(verbose=False), train)
        gain, by_time = fit("biased", train).score(test) - model.score(test), "no times"
        if "timestamp" in train:
            early, late = read_ratings(pd.concat([train, test])).split(by="time")
            by_time = (
                f"{fit('compound', early).score(late) - fit('temporal', early).score(late):+.4f}"
            )
        row(name, seconds(took), f"{gain:+.4f}", by_time)
