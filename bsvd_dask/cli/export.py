"""Write a model's ids, factors and biases for other tools."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--out", required=True, metavar="FILE", help="write .parquet, .csv, .xlsx or .npz")
    add("--side", choices=["user", "item"], help="only the users or only the items")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from bsvd_dask.inference.export import as_arrays, as_table
    from bsvd_dask.io import writers
    from bsvd_dask.io.archive import replacing
    from bsvd_dask.model.storage import load_model

    model, sides = load_model(args.model).model, [args.side] if args.side else ["user", "item"]
    writers.check_out(args.out, [args.model], [*writers.WRITERS, ".npz"])
    if writers.suffix(args.out) == ".npz":
        with replacing(args.out) as stream:
            np.savez(stream, **as_arrays(model, sides))
    else:
        writers.write_table(as_table(model, sides), args.out)
