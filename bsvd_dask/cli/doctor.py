"""Report versions and hardware, and test each device."""

import argparse
from typing import Any

from bsvd_dask.cli import options
from bsvd_dask.cli.output import plain, show


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    options.add_place(parser, gpus=True)


def run(args: argparse.Namespace) -> int:
    from bsvd_dask.doctor import examine
    from bsvd_dask.engine.workers import Workers

    reports: dict[str, Any] = {"this process": examine()}
    with options.connected(args) as client:
        if client is not None:
            Workers(client).refresh()  # no workers, or another version, is an error
            reports |= client.run(examine)
    if args.json:
        show(reports, as_json=True)
    for place, report in [] if args.json else reports.items():
        print(f"== {plain(place)}")
        show(report, as_json=False)
    return int(not all(report["passed"] for report in reports.values()))
