"""The page, in a real browser."""

import math
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

import leantensor as lt
from leantensor.auditor.report.data import Loss, NodeResult
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.page import render_notebook, render_page
from leantensor.auditor.report.page.histogram import histogram_of
from tests.graph.building import dense_layer, model, node, tensor

HOSTILE = "</script><script>document.title='ran'</script>\"'><img src=x><!--{{ 7*7 }}"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1200,900"
)


@pytest.fixture(scope="module")
def browser():
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the page's tests need chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and gives a function that finds elements. The console must stay empty."""

    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    yield open_page
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def report():
    def build(op_type):
        nodes = [
            node("Neg", ["x"], ["a"], name="first"),
            node(op_type, ["a"], ["b"], name=HOSTILE),
            node("Abs", ["b"], [HOSTILE], name="last"),
        ]
        return model(nodes, [tensor("x", [64])], [HOSTILE])

    found = lt.audit(build("Sin"), original=build("Cos"), backend="numpy")
    return replace(found, notes=[HOSTILE], model=HOSTILE)


def test_a_hostile_name_stays_text(browser, show, report):
    find = show(render_page(report))
    assert browser.title != "ran"
    assert (len(find("script")), find("img")) == (2, [])
    assert find(".culprit h2 code")[0].text == find(".note")[0].text == HOSTILE
    assert find("#nodes td.name")[1].text.startswith(HOSTILE)
    assert (len(find(".graph g")), len(find(".graph .member"))) == (3, 1)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_plot_and_the_graph_lead_to_the_node(browser, show, report):
    find = show(render_page(report))
    ActionChains(browser).move_to_element(find("#plot .blamed")[0]).perform()
    assert HOSTILE in find("#readout")[0].get_attribute("textContent")
    ActionChains(browser).click().perform()
    assert HOSTILE in find(".chosen")[0].text
    find("#search")[0].send_keys("first")
    find("#plot")[0].send_keys(Keys.END, Keys.ENTER)
    assert "last" in browser.switch_to.active_element.text
    find(".graph g")[0].send_keys(Keys.ENTER)
    assert "first" in find(".chosen")[0].text


def test_six_thousand_nodes_sort_filter_and_page(browser, show, report):
    errors = {10: math.inf, 20: None, 30: 0.0, 4000: 0.5}
    nodes = [
        NodeResult(
            name=f"n{i}",
            op_type="Add" if i % 1000 else "Softmax",
            status="unchecked" if i == 20 else "ok",
            error=errors.get(i, 1e-9 * (i + 1)),
            accumulated_error=errors.get(i, 1e-7),
        )
        for i in range(6000)
    ]
    find = show(render_page(replace(report, nodes=nodes)))

    def names():
        return [cell.text for cell in find("#nodes tr:nth-child(-n+2) td.name")]

    assert len(find("*")) < 1500
    assert not any("NaN" in (x.get_attribute("d") or "") for x in find("#plot path"))
    find("#next")[0].click()
    assert names() == ["n50", "n51"]
    by_error = find("#nodes th button")[4]
    by_error.click()
    assert names() == ["n10", "n4000"]
    by_error.send_keys(Keys.ENTER)
    assert names() == ["n30", "n0"]
    timed = "const t = performance.now(); arguments[0].click(); return performance.now() - t"
    assert browser.execute_script(timed, find("#nodes th button")[1]) < 1000
    find("#status option[value=unchecked]")[0].click()
    assert names() == ["n20"]
    find("#search")[0].send_keys("softmax")
    assert find("#range")[0].text == "No node matches."
    find("#status option")[0].click()
    assert find("#range")[0].text == "1–6 of 6"


@pytest.mark.parametrize("verdict", ["clean", "unexplained", "incomplete"])
@pytest.mark.parametrize("count", [0, 3])
def test_reports_without_a_culprit(show, verdict, count):
    clean = lt.audit(dense_layer(), backend="exact")
    find = show(render_page(replace(clean, verdict=verdict, nodes=clean.nodes[:count])))
    assert find("h1 .badge")[0].text.lower() == verdict
    assert len(find("#nodes tbody tr")) == count


def test_a_conversion_shows_its_losses_and_their_impact(show, report):
    losses = [Loss(nodes=["last", HOSTILE], error=0.002, impact=0.75)]
    find = show(render_page(replace(report, conversion=replace(report.conversion, losses=losses))))
    assert [cell.text for cell in find("#conversion td.number")] == ["0.002", "75%"]
    find("#conversion .link")[0].click()
    assert "2.0e-3" in find(".chosen")[0].text


def test_the_notebook_form_keeps_to_its_frame(browser, show, report):
    find = show(f"<!doctype html><meta charset=utf-8>{render_notebook(report)}")
    assert find("style, script, img") == []
    browser.switch_to.frame(find("iframe")[0])
    assert len(find("#nodes tbody tr")) == 3
    browser.switch_to.default_content()


def test_histograms():
    def of(got, expected):
        return histogram_of(Evidence(None, {}, {"y": expected}, got and {"y": got[0]}, "numpy"))

    bars = of([np.array([1, 1.5, 1.25, np.nan, 1e30])], np.ones(5))
    assert [bar.elements for bar in bars if bar.elements] == [1, 2, 1, 1]
    assert len(bars) <= 11
    assert "float64 [3] where float64 [2] is right" in of([np.ones(3)], np.ones(2))
    assert "1 of 1" in of([np.array(["a"], object)], np.array(["b"], object))
    assert "no result" in of(None, np.ones(2))
