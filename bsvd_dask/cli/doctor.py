"""Report versions and hardware, and test each device."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.output import plain, show


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_shared(parser, "--json")
    options.add_place(parser, gpus=True)


def run(args: argparse.Namespace) -> int:
    from bsvd_dask.doctor import examine, examine_workers

    reports = {"this process": examine()}
    with connected(args) as client:
        if client is not None:
            reports |= examine_workers(client)
    if args.json:
        show(reports, as_json=True)
    else:
        for process, report in reports.items():
            print(f"== {plain(process)}")
            show(report, as_json=False)
    return 0 if all(report["passed"] for report in reports.values()) else 1
