import re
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


@pytest.mark.parametrize(("paper", "n_rows"), [("bhavana", 3), ("ma", 6)])
def test_the_papers_scripts(paper, n_rows, train, tmp_path):
    train[:3000].to_csv(tmp_path / "ml-10m.csv", index=False)
    table = run(f"papers/{paper}.py", tmp_path, "--out", tmp_path, "--repeats", "1")
    assert len(re.findall(r"MovieLens 10M \| \w+ \| [01]\.\d{4}", table)) >= n_rows
    assert (tmp_path / f"{paper}-ml-10m.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_python_in_the_docs_runs(page, ratings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ratings.to_csv("ratings.csv", index=False)
    snippets = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / page).read_text("utf-8"), re.S)
    exec("\n".join(snippets), {})
    assert (tmp_path / "model.bsvd").exists()
