"""The report in a real browser, the plots, and the notebook display."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import clicks, with_tastes
from playwright.sync_api import sync_playwright

from bsvd_dask import BlockSVD, plots, read_ratings, write_report
from bsvd_dask.experiments.verdict import verdict

HOSTILE = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program,
            args=["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"],
        )


def open_page(browser, path, width=1000):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_is_whole_and_shows_ids_and_titles_as_text(
    browser, train, held_out, tmp_path, width
):
    parts = map(with_tastes, (train, held_out))
    train, test = (part.assign(user=HOSTILE + part.user.astype(str)) for part in parts)
    titles = train[["item"]].drop_duplicates().assign(title="</td>" + HOSTILE)
    titles.to_csv(tmp_path / "titles.csv", index=False)
    model = BlockSVD(n_epochs=3).fit(train, validation=test)
    write_report(model, tmp_path / "r.html", test, titles=tmp_path / "titles.csv")
    page = open_page(browser, tmp_path / "r.html", width)
    assert page.title() == "Model report"
    assert (page.locator("img").count(), page.locator("script").count()) == (6, 0)
    assert page.locator("section h3 bdi").first.inner_text().startswith(HOSTILE)
    assert page.locator("section td").first.inner_text() == "</td>" + HOSTILE
    assert page.locator("section td small bdi").first.inner_text() == "</td>" + HOSTILE
    assert (
        f"NDCG@10 is {model.evaluate(test, n=10)['ndcg']:.3f}"
        in page.locator(".finding").first.inner_text()
    )
    assert f"{model.evaluate(test)['rmse']:.4f}" in page.locator("table").first.inner_text()


@pytest.mark.parametrize(("options", "n_images"), [("", 1), ("r.csv", 3), ("--history r.csv", 5)])
def test_a_model_without_its_ratings(browser, bsvd, fitted, tmp_path, options, n_images):
    fitted.save("lean.bsvd", keep_ratings=False)
    bsvd(f"report lean.bsvd {options}")
    assert open_page(browser, tmp_path / "report.html").locator("img").count() == n_images


@pytest.mark.parametrize(
    ("spell", "dates"),
    [
        (
            lambda days: pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "2024-02-10 to 2024-02-19",
        ),
        (lambda days: (1_704_067_200 + 86_400 * days) * 1000, "2024-02-10 to 2024-02-19"),
        (lambda days: days, "time 40 to time 49"),
    ],
)
def test_a_shops_page_names_its_test_and_explains_its_scores(browser, tmp_path, spell, dates):
    log = clicks(100, 60, 10).sample(2000, replace=True, random_state=0)
    log = log.assign(timestamp=spell(np.arange(2000) // 40), event=["view", "buy"] * 1000)
    train, test = read_ratings(log, event_weights={"view": 1, "buy": 3}).split()
    model = BlockSVD(8).fit(train)
    write_report(model, tmp_path / "r.html", test)
    text = open_page(browser, tmp_path / "r.html").locator("body").inner_text()
    assert f"Tested on 400 events from {dates}." in text
    assert "NDCG@10 says how well" in text
    assert "A hit is an event of the type buy." in text
    assert f"{model.evaluate(test)['recall']:.1%}" in text
    assert "With repeats allowed" in text
    assert f"{model.evaluate(test, exclude_seen=False)['repeat_baseline_ndcg']:#.4g}" in text


@pytest.mark.parametrize("method", ["temporal", "avgb"])
def test_a_model_of_one_rating(tmp_path, method):
    write_report(BlockSVD(method=method).fit([("a", "x", 4, 10**9)]), tmp_path / "r.html")
    assert "Nothing is left to recommend" in (tmp_path / "r.html").read_text("utf-8")


def test_the_plots_show_the_models_own_numbers(fitted, train, held_out):
    curve = plots.learning_curves(fitted).axes[0].lines[0]
    assert list(curve.get_ydata()) == fitted.history_.train_rmse.tolist()
    assert plots.block_balance(fitted).axes[0].images[0].get_array().sum() == len(train)
    assert plots.residuals(fitted, held_out)._repr_png_().startswith(b"\x89PNG")
    busy = held_out[held_out.user.map(train.user.value_counts()).between(30, 99)]
    bars = plots.error_by_activity(fitted, busy).axes[0].patches
    scores = fitted.evaluate(busy)
    assert [bar.get_height() for bar in bars] == pytest.approx(
        [scores["rmse"], scores["baseline_rmse"]]
    )


def test_the_plots_of_lists_show_the_models_own_numbers(fitted, train, held_out):
    head = train.item.value_counts().index[:3]  # of 300 items
    bars = [bar.get_height() for bar in plots.head_and_tail(fitted).axes[0].patches]
    assert bars[0] == pytest.approx(fitted.recommend().item.isin(head).mean())
    assert bars[5] == pytest.approx(train.item.isin(head).mean())
    assert sum(bars) == pytest.approx(2)
    coverage, ndcg = plots.accuracy_and_coverage(fitted, held_out).axes[0].lines[0].get_data()
    scores = [fitted.evaluate(held_out, n=10, popularity=p) for p in (-1, -0.5, 0, 0.5, 1)]
    assert coverage.tolist() == [score["coverage"] for score in scores]
    assert ndcg.tolist() == [score["ndcg"] for score in scores]


@pytest.mark.parametrize(
    ("changes", "outcome", "words"),
    [
        ({}, "better", "50% better than listing the most popular"),
        ({"ndcg": 0.5}, "better", "2.5 times as good"),
        ({"recent_baseline_ndcg": 0.4}, "worse", "25% worse than listing what was popular lately"),
        ({"repeat_baseline_ndcg": 0.25}, "better", "20% better than listing each user's own"),
        ({"ndcg_gain_error": 0.06}, "unclear", "not clearly different"),
        ({"ranked_users": 5}, "unclear", "not clearly different"),
    ],
)
def test_the_verdict_goes_by_the_best_baseline_and_the_noise(changes, outcome, words):
    scores = {"ndcg": 0.3, "baseline_ndcg": 0.2, "ndcg_gain_error": 0.01, "ranked_users": 500}
    (finding,) = verdict(scores | changes, 10)
    assert finding.outcome == outcome
    assert words in finding.headline


def test_a_notebook_shows_what_was_fitted(fitted):
    assert "20,000" in fitted._repr_mimebundle_()["text/html"]
    assert "Training RMSE" not in BlockSVD()._repr_html_()
