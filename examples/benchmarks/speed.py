"""BlockSVD against LIBMF, taking turns in one run, on synthetic ratings with a tenth held out."""

import argparse
from statistics import median

import libmf_peer
from common import header, ratios, row, synthetic, timed
from dask.system import CPU_COUNT
from shapes import SHAPES, numbered, shape

from bsvd_dask import BlockSVD, datasets

SHORT = 2


def ours(train, k, epochs, threads):
    options = {"ranking": False, "keep_ratings": False, "device": "cpu", "verbose": False}
    return timed(BlockSVD(k, n_epochs=epochs, n_jobs=threads, **options).fit, train)


def update_rates(train, k, threads, repeats):
    """An epoch's time is the difference between a long and a short fit, on both sides."""
    extra = max(round(1.2e10 / (len(train) * max(k, 48))), 4)
    extra = min(extra, 400 if len(train) < 10**6 else 30)
    # A first fit also compiles, and pays for fresh memory.
    ours(train, k, 1, threads)
    rates = []
    for _ in range(repeats):
        pair = []
        for fit in (ours, lambda data, *settings: libmf_peer.fit(data, None, *settings)):
            short, long = (fit(train, k, n, threads)[0] for n in (SHORT, SHORT + extra))
            pair.append(extra * len(train) / (long - short) / 1e6)
        rates.append(pair)
    us, peer = (f"{median(side):.0f}" for side in zip(*rates, strict=True))
    return us, peer, ratios([us / peer for us, peer in rates])


def by_threads(name, train, args):
    """A row for each power of two below the number of cores, and for that number."""
    powers = [2**n for n in range((args.threads - 1).bit_length())]
    for threads in [*powers, args.threads]:
        rates = update_rates(train, 64, threads, args.repeats)
        row(name, threads, *rates, f"{ours(train, 64, 20, threads)[0]:.1f} s")


def time_to_accuracy(name, train, test, args):
    """Each side with the fewest epochs that reach LIBMF's best RMSE; LIBMF may fall 0.1% short."""
    trials = {
        (epochs, penalty): libmf_peer.fit(train, test, 64, epochs, args.threads, penalty)[1]
        for penalty in args.penalties
        for epochs in args.epochs
    }
    best = min(trials.values())
    epochs, penalty = min(setting for setting, rmse in trials.items() if rmse <= best * 1.001)
    for needed in range(3, 31):
        if (rmse := ours(train, 64, needed, args.threads)[1].evaluate(test)["rmse"]) <= best:
            break
    turns = [
        (
            ours(train, 64, needed, args.threads)[0],
            libmf_peer.fit(train, None, 64, epochs, args.threads, penalty)[0],
        )
        for _ in range(args.repeats)
    ]
    us, peer = (median(side) for side in zip(*turns, strict=True))
    reached = f"{us:.2f} s ({needed}, {rmse:.4f})"
    row(
        name,
        f"{best:.4f}",
        reached,
        f"{peer:.2f} s ({epochs}, {penalty})",
        ratios([theirs / mine for mine, theirs in turns]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["updates", "threads", "accuracy"])
    parser.add_argument("--sets", nargs="*", choices=datasets.SHAPES, default=["S10M", "S100M"])
    parser.add_argument(
        "--shapes", nargs="*", choices=SHAPES, default=[s for s in SHAPES if s != "S10M"]
    )
    parser.add_argument("--factors", nargs="*", type=int, default=[32, 64, 128])
    parser.add_argument("--threads", type=int, default=CPU_COUNT)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--penalties", nargs="*", type=float, default=[0.02, 0.035])
    parser.add_argument("--epochs", nargs="+", type=int, default=[8, 12], help="tried for LIBMF")
    args = parser.parse_args()
    if args.what == "updates":
        header("Set", "k", "bsvd-dask, M updates/s", "LIBMF", "Median ratio (range)")
    elif args.what == "threads":
        header("Set", "Threads", "bsvd-dask, M updates/s", "LIBMF", "Ratio", "Our fit of 20 epochs")
    else:
        header(
            "Set",
            "LIBMF's best RMSE",
            "bsvd-dask (epochs, RMSE)",
            "LIBMF (epochs, penalty)",
            "Ratio",
        )
    for name in args.sets:
        ratings = synthetic(name)
        train, test = ratings[len(ratings) // 10 :], ratings[: len(ratings) // 10]
        if args.what == "accuracy":
            time_to_accuracy(name, train, test, args)
        if args.what == "threads":
            by_threads(name, train, args)
        for k in args.factors if args.what == "updates" else []:
            row(name, k, *update_rates(train, k, args.threads, args.repeats))
    for name in args.shapes if args.what == "updates" else []:
        ratings, k = shape(name)
        row(name, k, *update_rates(numbered(ratings), k, args.threads, args.repeats))


if __name__ == "__main__":
    main()
