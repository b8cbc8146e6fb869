import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import snippets

import bsvd_dask
from bsvd_dask import cli
from bsvd_dask.cli import main
from bsvd_dask.recommender import Recommender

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


PAGES = [EXAMPLES.parent / "README.md", *sorted(EXAMPLES.parent.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(snippets.snippets, PAGES)), ids=lambda page: page.name)
def test_the_snippets_of_the_docs_run(page, ratings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    ratings.to_csv("ratings.csv", index=False)
    snippets.run(page)


def test_the_links_of_the_docs_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name_and_parameter():
    reference = (EXAMPLES.parent / "docs" / "reference.md").read_text("utf-8")
    methods = [name for name in dir(Recommender) if not name.startswith("_")]
    assert {"fit", "recommend", "update"} <= set(methods)
    calls = [getattr(Recommender, name) for name in methods]
    parameters = [
        name
        for call in calls
        if inspect.isfunction(call)
        for name, parameter in inspect.signature(call).parameters.items()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    for name in {*bsvd_dask.__all__, *methods, *parameters, *cli._COMMANDS} - {"self"}:
        assert re.search(rf"\b{name}\b", reference), name
