"""Reports, in a real browser."""

import csv
import json
import shutil

import numpy as np
import pytest

from browser import CHROMIUM, browser_page
from featurestore import draw_tissue, open_store, write_slide
from featurestore.reports import report_cohort
from helpers import damage_tiles, random_levels, write_rows
from made_stores import store_of
from spoiled_cohort import write_spoiled_cohort

HOSTILE = "=<img src=x onerror=alert(1)>'\"$\\frac{{7*7}}-->"
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def shown(page):
    return page.locator(".cards article:not([hidden]):visible h3").all_text_contents()


def test_five_spoiled_slides_lead_with_their_reasons(data, ingest, tmp_path):
    spoiled = write_spoiled_cohort(tmp_path, 36, seed=1, tiles=(12, 14))
    ingest(tmp_path, tmp_path / "store", magnifications=[20])
    flagged = report_cohort(open_store(tmp_path / "store"), tmp_path / "report").flagged
    words = {
        "blurred": "Blurred",
        "inked": "ink",
        "nearly blank": "Little",
        "duplicate": "Duplicate",
        "wrong scale": "scale",
    }
    assert set(list(flagged)[:5]) == spoiled.keys()
    assert all(words[kind] in " ".join(flagged[slide]) for slide, kind in spoiled.items())


@pytest.fixture(scope="module")
def troubled(ingest, tmp_path_factory):
    """A store whose slide files are gone."""
    folder = tmp_path_factory.mktemp("troubled")
    for number, name in enumerate(["s1", "s2", "s10", HOSTILE, "torn", "lens", "forced"]):
        image = draw_tissue(1500 + 100 * number, 1200, number, foci=number % 2)
        write_slide(folder / f"slides/{name}.svs", image, objective_power=40 if name == "lens" else None)
    write_slide(folder / "slides/resaved.svs", draw_tissue(1500, 1200, 0), compression="jpeg")
    damage_tiles(folder / "slides/torn.svs", [19])
    (folder / "slides/broken.svs").write_text("no")
    table = write_rows(folder / "t.csv", ("slide", "mpp"), ("forced", 0.4))
    ingest(folder / "slides", folder / "store", slide_table=table)
    shutil.rmtree(folder / "slides")
    with (folder / "labels.csv").open("w") as file:
        names = ["s1", "s2", "s10", HOSTILE, "torn", "lens"]
        csv.writer(file).writerows(
            [("slide", "kind"), *((name, [HOSTILE, "b"][n % 2]) for n, name in enumerate(names))]
        )
    return folder


@needs_browser
def test_the_cohort_page_sorts_filters_and_keeps_text_as_text(fs, troubled, tmp_path):
    labels = ["--labels", troubled / "labels.csv", "--colour-by", "kind"]
    result = json.loads(fs("report", "--store", troubled / "store", "-o", tmp_path, *labels, "--json").stdout)
    reasons = {slide: " ".join(found) for slide, found in result["flagged"].items()}
    assert next(iter(reasons)) == "broken"
    for slide, words in {
        "torn": "Damaged tiles",
        "lens": "contradicts the 40×",
        "forced": "overridden",
        "resaved": "copy of s1",
    }.items():
        assert words in reasons[slide]
    assert f"'{HOSTILE}" in [row[0] for row in csv.reader((tmp_path / "slides.csv").open())]
    with browser_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        assert shown(page)[: len(reasons)] == list(reasons) and HOSTILE in shown(page)
        page.select_option("select", "name")
        assert [name for name in shown(page) if name[0] == "s"] == ["s1", "s2", "s10"]
        page.check("[name=reverse]")
        assert shown(page)[0] == "torn"
        page.check("[name=only]")
        assert set(shown(page)) == reasons.keys()
        page.fill("[type=search]", "OBJECTIVE")
        assert shown(page) == ["lens"]
        page.click("article:not([hidden])")
        page.wait_for_function("() => document.querySelector('dialog img').naturalWidth == 512")
        page.keyboard.press("Escape")
        page.click("nav button:text('scanner')")
        point = page.locator(".pane:visible svg a").first
        point.dispatch_event("click")
        assert page.locator("dialog form h3").text_content() == point.locator("title").text_content()


@needs_browser
def test_the_run_page_has_metrics_mistakes_and_heatmaps(fs, troubled, tmp_path):
    options = ["--labels", troubled / "labels.csv", "--target", "kind", "--folds", 2, "--epochs", 1]
    fs("train", "abmil", "paths", *options, "--store", troubled / "store", "--out", tmp_path / "runs")
    assert fs("report", tmp_path / "runs", "-o", tmp_path / "report").returncode == 0
    rows = list(csv.DictReader((tmp_path / "runs/abmil/predictions.csv").open()))
    with browser_page() as page:
        page.goto((tmp_path / "report/index.html").as_uri())
        page.click("nav button:has-text('abmil')")
        mean = json.loads((tmp_path / "runs/abmil/metrics.json").read_text())["mean"]
        assert f"AUC {mean:.3f}" in page.locator(".large:visible").text_content()
        assert len(shown(page)) == 6 and page.locator("article:visible").first.locator("img").count() == 5
        page.check("[name=only]:visible")
        assert set(shown(page)) == {
            row["patient"].lstrip("'") for row in rows if row["label"] != row["prediction"]
        }


def test_survival_runs_without_their_store_still_get_a_page(fs, planted, tmp_path):
    store, labels = planted
    options = ["--labels", labels, "--time", "months", "--event", "dead", "--store", store.location]
    fs("train", "linear", *options, "--out", tmp_path / "run")
    fs("report", tmp_path / "run", "-o", tmp_path, "--heatmaps", 2)
    assert len(list(tmp_path.glob("pictures/*"))) == 2 and "c-index" in (tmp_path / "index.html").read_text()
    fs("report", tmp_path / "run", "-o", tmp_path, "--store", tmp_path / "gone")
    assert not list(tmp_path.glob("pictures/*")) and "No heatmaps" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("count", [0, 1, 12])
def test_imported_features_get_a_report_that_replaces_no_other_file(fs, tmp_path, count):
    rng = np.random.default_rng(0)
    slides = {f"s{number}": random_levels(rng, 8, patches=40 if number else 1) for number in range(count)}
    for _, features in slides["s5"].values() if count > 5 else ():
        features += 5
    store = store_of(tmp_path / "store", slides, 8)
    flagged = report_cohort(store, tmp_path / "report").flagged
    assert "Outlier" in flagged["s5"][0] if count > 5 else not flagged
    (tmp_path / "index.html").write_text("mine")
    assert "not part of a report" in fs("report", "--store", store.location, "-o", tmp_path).stderr
