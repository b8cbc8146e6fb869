import subprocess
import sys
from pathlib import Path

import pytest

from bsvd_dask.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *args):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *args], text=True)


@pytest.mark.parametrize("name", ["quickstart.py", "local_cluster.py"])
def test_training_examples(name):
    assert "'rmse': 0.7" in run(name)


def test_nearest_items(fitted, tmp_path):
    fitted.save(tmp_path / "m")
    assert (
        main(
            ["export", str(tmp_path / "m"), "--side", "item", "--out", str(tmp_path / "i.parquet")]
        )
        == 0
    )
    lines = run("nearest_items.py", tmp_path / "i.parquet", str(fitted.item_ids_[0])).splitlines()
    assert len(lines) == 5
    assert all(int(line.split()[0]) in fitted.item_ids_[1:] for line in lines)
