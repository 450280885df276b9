"""The page, in a real browser."""

import itertools
import math
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import leantensor as lt
from leantensor.auditor.report import phrases
from leantensor.auditor.report.data import Loss, NodeResult
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.page import render_notebook, render_page
from leantensor.auditor.report.page.histogram import histogram_of
from tests.auditor.test_advice import CASES
from tests.auditor.test_gate import FEEDS, coarse_and_original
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
    parts = {"weight_error": 1e-3, "activation_error": 3e-3, "original_nodes": [HOSTILE]}
    losses = [Loss(nodes=["last", HOSTILE], error=0.002, impact=0.75, **parts)]
    find = show(render_page(replace(report, conversion=replace(report.conversion, losses=losses))))
    assert [cell.text for cell in find("#conversion td.number")] == ["0.002", "75%", "10%", "90%"]
    assert find("#conversion small code")[0].text == HOSTILE
    find("#conversion .link")[0].click()
    assert "0.002" in find(".chosen")[0].text


@pytest.fixture(scope="module")
def int8(report):
    """900 nodes with long names, 180 losses, and some errors that are next to nothing."""
    rng = np.random.default_rng(0)
    nodes = [
        NodeResult(
            name=f"/encoder/block.0/layer.0/SelfAttention/relative_attention_bias/n{i}",
            op_type="MatMul",
            status="ok" if i % 400 else "unchecked",
            error=float(rng.choice([0, 1e-40, 3e-8])) if i % 400 else None,
            accumulated_error=1e-7,
        )
        for i in range(900)
    ]
    losses = [
        Loss(nodes=[x.name for x in nodes[i : i + 4]], error=10 ** rng.uniform(-3, -1))
        for i in range(1, 900, 5)
    ]
    conversion = replace(report.conversion, losses=losses)
    fields = {"verdict": "incomplete", "culprits": [], "notes": [], "model": "int8.onnx"}
    return replace(report, nodes=nodes, conversion=conversion, **fields)


CLICK_EACH_DOT = """
const plot = document.getElementById("plot");
const dots = plot.querySelector(arguments[0]).getAttribute("d").matchAll(/M(\\S+) (\\S+?)h0/g);
return [...dots].map(([, left, top]) => {
  const box = plot.getBoundingClientRect();
  const at = { clientX: Math.round(box.left + +left), clientY: Math.round(box.top + +top) };
  plot.dispatchEvent(new PointerEvent("pointermove", at));
  plot.dispatchEvent(new MouseEvent("click", at));
  const texts = [".chosen td", "#readout .figures"].map((x) => document.querySelector(x));
  return texts.map((x) => x.textContent);
});
"""


def test_each_dot_opens_its_own_node_and_is_read_out(browser, show, int8):
    find = show(render_page(int8))
    opened = browser.execute_script(CLICK_EACH_DOT, ".loss")
    assert [int(row) - 1 for row, _ in opened] == list(range(1, 900, 5))
    for (_, readout), loss in zip(opened, int8.conversion.losses, strict=True):
        assert readout.endswith(f"conversion loss {phrases.number(loss.error)}")
    opened = browser.execute_script(CLICK_EACH_DOT, ".unchecked")
    assert [(row, text.split()[0]) for row, text in opened] == [
        (row, "unchecked") for row in ("1", "401", "801")
    ]
    ticks = [x.text for x in find("#plot .tick")]
    assert (ticks[:4], ticks[-1]) == (["inf", "0", "unchecked", "0.1"], "≤1e-9")


def test_one_figure_has_one_name_and_one_form(browser, show, int8):
    find = show(render_page(int8))
    find("#plot")[0].send_keys(Keys.HOME, Keys.RIGHT)
    for name in ("local error", "accumulated error", "conversion loss"):
        assert name in find("#readout")[0].text
        assert name in [x.text for x in find(".legend span")]
        assert name.capitalize() in [x.text for x in find("#nodes th")]
    assert find("#conversion th")[1].text == "Conversion loss"
    values = [0, 1e-40, 2.34e-7, 9.96e-4, 0.002, 0.35, 1, 120.4, 996, 3.1e4]
    written = browser.execute_script("return arguments[0].map(formatNumber)", values)
    assert written == list(map(phrases.number, values))


def test_next_starts_at_the_top_and_back_applies_the_filter(browser, show, int8, tmp_path):
    find = show(render_page(int8))
    find("#next")[0].click()
    top = "return document.querySelector('#nodes tbody tr').getBoundingClientRect().top"
    assert 0 < browser.execute_script(top) < 300
    find("#status option[value=unchecked]")[0].click()
    browser.execute_script("addEventListener('unload', () => {})")  # so that it is loaded anew
    (tmp_path / "other.html").write_text("<!doctype html>")
    browser.get((tmp_path / "other.html").as_uri())
    browser.back()
    WebDriverWait(browser, 10, 0.05).until(lambda _: find("#range")[0].text == "1–3 of 3")
    assert find("#status")[0].get_attribute("value") == "unchecked"


def test_a_narrow_screen_keeps_the_figures(browser, show, int8):
    size = {"width": 400, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        find = show(render_page(int8))
        find("#plot")[0].send_keys(Keys.HOME, Keys.RIGHT)
        assert "conversion loss" in find("#readout")[0].text
        spare = "return arguments[0].clientWidth - arguments[0].scrollWidth"
        for part in ("html", "#readout", "#outputs .scroll"):
            assert browser.execute_script(spare, find(part)[0]) == 0, part
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_leads_with_the_distance_and_the_gate(show):
    copy, original = coarse_and_original()
    find = show(
        render_page(lt.audit(copy, FEEDS, original=original, backend="numpy", max_error=0.1))
    )
    assert re.fullmatch(r"FAILED Output y is 3\d% off the original; .*", find("h1")[0].text)
    assert "the limit is 0.1" in find(".failure")[0].text
    assert find(".card")[0].get_attribute("id") == "outputs"
    assert find("#outputs th")[1].text == "Error against the original"
    assert find("#outputs .far")[0].text.startswith("0.3")


def test_a_fusion_names_the_safe_level_and_explains_the_plot(show):
    case = CASES / "ort_layernorm_keepdims0"
    fused = lt.audit(case / "model.onnx", case / "inputs.npz")
    (culprit,) = fused.culprits
    safe = f"onnxruntime:optimize={culprit.safe_optimization_level}"
    assert lt.audit(case / "model.onnx", case / "inputs.npz", backend=safe).ok
    placed = replace(culprit, module=HOSTILE, source="net.py:12")
    find = show(render_page(replace(fused, culprits=[placed])))
    assert f"Run with optimize={culprit.safe_optimization_level}, " in find(".advice")[0].text
    for text in ("accumulated error can miss this", HOSTILE, "net.py:12"):
        assert text in find(".culprit")[0].text


def test_the_notebook_form_keeps_to_its_frame(browser, show, report):
    find = show(f"<!doctype html><meta charset=utf-8>{render_notebook(report)}")
    assert find("style, script, img") == []
    browser.switch_to.frame(find("iframe")[0])
    assert len(find("#nodes tbody tr")) == 3
    browser.switch_to.default_content()


def test_histograms():
    def of(got, expected):
        return histogram_of(Evidence({"y": expected}, got and {"y": got[0]}))

    bars = of([np.array([1, 1.5, 1.25, np.nan, 1e30])], np.ones(5))
    assert [bar.elements for bar in bars if bar.elements] == [1, 2, 1, 1]
    assert len(bars) <= 11
    assert "float64 [3] where float64 [2] is right" in of([np.ones(3)], np.ones(2))
    assert "1 of 1" in of([np.array(["a"], object)], np.array(["b"], object))
    assert "no result" in of(None, np.ones(2))


@pytest.fixture
def sized(browser):
    def resize(width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    yield resize
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """A page for each way in which an audit or a repair can end badly."""
    from tests.auditor.test_tasks import COPY, ORIGINAL, SETS
    from tests.cli.test_for_ci import chain

    given, output = {"original": ORIGINAL, "backend": "numpy"}, tmp_path_factory.mktemp("x") / "m"
    name = "/encoder/block.{}/attention/Sin"
    mended = lt.repair(COPY, SETS[:2], output=output, max_error=0.01, **given)
    return {
        "faulty": lt.audit(
            chain("Sin " * 13, name), original=chain("Cos " * 13, name), backend="numpy"
        ),
        "failed": lt.audit(COPY, SETS[:2], min_agreement=1, **given),
        "partial": lt.audit(COPY, SETS, time_limit=1e-3, **given),
        "not mended": lt.repair(COPY, SETS[0], output=output, metric=lambda *_: False, **given),
        "mended": mended,
    }


@pytest.mark.parametrize("ending", ["faulty", "failed", "partial", "not mended", "mended"])
def test_the_first_screen_says_what_to_do_and_no_labels_collide(
    browser, show, sized, endings, ending
):
    sized(1280, 800)
    find, report = show(endings[ending].to_html()), endings[ending]
    assert ending in find("h1 .badge")[0].text.lower()
    lead = find("#lead")[0]
    assert "Next" in lead.text
    assert lead.rect["y"] + lead.rect["height"] < 800
    if ending in ("faulty", "failed"):
        assert "Starts at" in lead.text
        assert find("#command")[0].text == report.command
    sized(400, 800)
    find = show(report.to_html())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 400
    boxes = browser.execute_script(
        "return [...document.querySelectorAll('svg text')].filter(x => x.checkVisibility())"
        ".map(x => [x.textContent, x.getBoundingClientRect()])"
    )
    for (one, a), (other, b) in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert across <= 0 or min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) <= 3, (
            one,
            other,
        )
    if ending == "mended":
        assert {"chosen", "the original"} <= {x.text for x in find(".trade text")}


def test_alike_culprits_fold_and_search_takes_modules_and_words(browser, show, endings):
    find = show(endings["faulty"].to_html())
    assert [x.is_displayed() for x in find(".culprit summary")] == [True] + [False] * 12
    assert find(".alike > summary")[0].text == "12 more with the same cause"
    find("#search")[0].send_keys("sin encoder.block.11")
    assert [x.text.split()[0] for x in find("#nodes td.name")] == [
        "/encoder/block.11/attention/Sin"
    ]
    find("#nodes td.status .link")[0].click()
    assert browser.switch_to.active_element.is_displayed()
    assert find("#nodes th")[0].value_of_css_property("position") == "sticky"
