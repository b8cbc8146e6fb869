"""Every call from Python, on every shape, beside the fastest peer or a stated bound."""

import argparse
import tempfile
import warnings
from pathlib import Path

import calls_lists
import calls_ratings
import libmf_peer
import numpy as np
from common import header, in_child, row, seconds
from dask.system import CPU_COUNT
from shapes import SHAPES, numbered, shape

_LIBMF_EPOCHS = 4  # timed, and scaled up to 20


def parts(ratings):
    tested = np.random.default_rng(7).random(len(ratings)) < 0.1
    return ratings[~tested], ratings[tested].sample(frac=1, random_state=7)


def timings(ratings, k, libmf, folder):
    """For each call: its name, our seconds, those of the peer or the bound, and what that is."""
    train, test = parts(ratings)
    yield from calls_ratings.reading(ratings, folder)
    model, refit = yield from calls_ratings.fits(train, k, libmf)
    peer, seen = yield from calls_ratings.serving(model, test)
    yield from calls_lists.steering(model, peer, seen)
    yield from calls_lists.requests(model, train)
    yield from calls_ratings.learning(model, train, test, refit, peer, seen)
    yield from calls_ratings.files(model, test, folder)
    del model, peer
    yield from calls_lists.events(train, test, seen)
    yield from calls_lists.typed_events(train, folder)
    yield from calls_lists.features(train, k, refit)


def time_libmf(name):
    """Apart from the other peers, since it hangs in a process that has used OpenMP."""
    ratings, k = shape(name)
    train = numbered(parts(ratings)[0])
    if len(train) < 10**6:
        return libmf_peer.fit(train, None, k, 20, CPU_COUNT)[0]
    one, more = (libmf_peer.fit(train, None, k, n, CPU_COUNT)[0] for n in (1, _LIBMF_EPOCHS))
    return one + 19 * (more - one) / (_LIBMF_EPOCHS - 1)


def measure(name, libmf):
    warnings.simplefilter("ignore")
    ratings, k = shape(name)
    with tempfile.TemporaryDirectory() as folder:
        list(timings(shape("small")[0][:5000], k, libmf, Path(folder)))  # load the kernels
        return list(timings(ratings, k, libmf, Path(folder)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    names = parser.parse_args().shapes
    results = {name: in_child(measure, name, time_libmf(name), start="spawn") for name in names}
    for some in (names[n : n + 5] for n in range(0, len(names), 5)):
        header("Call", "Against", *some)
        for cells in zip(*(results[name] for name in some), strict=True):
            figures = (f"{seconds(ours)} ({ours / peer:.2g})" for _, ours, peer, _ in cells)
            row(cells[0][0], cells[0][3], *figures)


if __name__ == "__main__":
    main()
