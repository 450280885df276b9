"""What the audit spares itself, and that no fault gets through for that."""

import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import leantensor as lt
from leantensor.auditor import driver
from leantensor.auditor.align.original import Original
from leantensor.auditor.checks import fusions, nodes, replay, suite
from leantensor.auditor.numerics import envelope
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.auditor.walk import outputs_of
from leantensor.backends.runner import Runner
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.loader import load_graph
from tests.cli.conftest import command  # noqa: F401
from tests.graph.building import dense_layer, save
from tests.repairer.models import normal, parse


def tower(layers):
    body = (
        f"[p{n}] a{n} = MatMul(h{n}, w) [t{n}] b{n} = Tanh(a{n}) [s{n}] h{n + 1} = Add(b{n}, h{n})"
        for n in range(layers)
    )
    text = f"g (float[64, 64] h0) => (float[64, 64] h{layers}) {{ {' '.join(body)} }}"
    return parse(text, w=normal(64, 64) / 8), {"h0": normal(64, 64, seed=1)}


def scaling_its_end(factor, fused):
    """Only where the runtime has all of `fused`, and no tensor between them is an output."""

    def run(path, feeds):
        graph = load_graph(path)
        got = dict(Runner("numpy").run(graph, feeds))
        is_fused = {*fused} <= {x.name for x in graph.nodes} and len(got) == 1
        return {name: x * np.float32(factor if is_fused else 1) for name, x in got.items()}

    return run


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 1e-6, "clean"), (1 + 1e-3, "faulty")])
def test_noise_in_the_last_nodes_explains_only_what_rounding_does(factor, verdict, monkeypatch):
    lengths = []

    class Counted(envelope.Noise):
        def __init__(self, subject, *rest):
            lengths.append(len(subject.nodes))
            super().__init__(subject, *rest)

    monkeypatch.setattr(nodes, "_LARGE_BYTES", 0)
    monkeypatch.setattr(nodes, "_TAIL_SHARE", 2)
    monkeypatch.setattr(envelope, "Noise", Counted)
    report = lt.audit(*tower(8), backend=scaling_its_end(factor, ["t7", "s7"]))
    assert report.verdict == verdict, str(report)
    if verdict == "clean":
        assert (set(lengths), report.outputs[0].status) == ({12}, "rounding")
    else:
        assert sorted(report.culprits[0].nodes) == ["s7", "t7"]


def test_noise_in_the_last_nodes_is_soon_given_up(monkeypatch):
    model, feeds = tower(2)
    runner, runs, real = Runner("numpy"), [], envelope.Noise
    subject = OnnxSubject(load_graph(model), feeds, Reference(runner, runner), runner)
    right = outputs_of(subject)
    got = {"h2": right["h2"].copy()}
    got["h2"][5, 5] += 2e-4
    monkeypatch.setattr(envelope, "Noise", lambda *given: runs.append(given[1]) or real(*given))
    for most, made in ((envelope.BRIEF, 1), (envelope.QUICK, envelope.THOROUGH)):
        runs.clear()
        found = envelope.judge_outputs(subject, got, right, envelope.Leeway(), most)
        assert (found["h2"].status, len(runs)) == ("differs", made)


def test_a_hasty_search_skips_only_short_windows_whose_like_it_has_tried():
    model, feeds = tower(30)
    runner = Runner("numpy")
    subject = OnnxSubject(load_graph(model), feeds, Reference(runner, runner), runner)

    def windows(is_hasty):
        survey, tried = nodes.survey_nodes(subject), []
        survey.shapes["t20"] = "others"
        search = fusions.FusionSearch(subject, survey, bool, print, is_hasty=is_hasty)
        search.attempt = lambda some, _: tried.append([x.name for x in some])
        assert not list(search.groups(64))
        return tried

    every, some = windows(False), windows(True)
    assert len(some) < len(every) - 4
    assert [x for x in every if len(x) > 16] == [x for x in some if len(x) > 16]
    assert any({"s19", "p20", "t20", "s20", "p21"} <= {*x} and len(x) <= 16 for x in some)


def test_the_command_follows_the_drift_only_for_a_file(command, tmp_path, monkeypatch):  # noqa: F811
    made, real = [], replay.Drift
    monkeypatch.setattr(replay, "Drift", lambda x: made.append(x) or real(x))
    path = save(dense_layer(), tmp_path / "model.onnx")
    assert (command("audit", path)[0], made) == (0, [])
    assert command("audit", path, "--json", "r.json")[0] == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert all(x["accumulated_error"] is not None for x in report["nodes"])


def test_a_tensor_with_a_huge_element_finds_its_partner_and_not_its_past():
    huge = np.zeros((64, 64), np.float32)
    huge[0, 0] = 1e4
    model = parse("g (float[64, 64] x) => (float[64, 64] y) { a = Neg(x) y = Add(a, h) }", h=huge)
    runner, x = Runner("numpy"), normal(64, 64)
    subject = OnnxSubject(load_graph(model), {"x": x}, Reference(runner, runner), runner)
    subject.has_names = False
    original, noisy = Original(subject), huge - x + normal(64, 64, seed=1) / 2
    assert not original.nearest(noisy, 0.3)
    assert list(original.nearest_by_outliers(noisy, 0.3)) == ["y"]
    assert not original.nearest_by_outliers(noisy - huge, 0.3)


def test_the_reference_goes_on_while_the_worker_runs_and_the_report_is_the_same(
    monkeypatch, tmp_path
):
    threads, real = defaultdict(set), OnnxSubject.start

    def start(subject, *arguments):
        threads[subject.graph.path.name if subject.graph.path else ""].add(threading.get_ident())
        return real(subject, *arguments)

    def report_of(folder):
        model, feeds = tower(12)
        original = save(model, folder / "original.onnx")
        model.graph.node[16].op_type = "Sin"
        found = lt.audit(save(model, folder / "copy.onnx"), feeds, original=original)
        return found.nodes, found.culprits, found.outputs

    monkeypatch.setattr(replay, "_WINDOW_NODES", 5)
    monkeypatch.setattr(OnnxSubject, "start", start)
    overlapped = report_of(tmp_path)
    assert len(threads["copy.onnx"]) == 2
    threads.clear()
    monkeypatch.setattr(Runner, "width", 0)
    assert report_of(tmp_path) == overlapped
    assert len(threads["copy.onnx"]) == 1
    assert [x.nodes for x in overlapped[1]] == [["t5"]]


def test_noise_never_overwrites_a_tensor_that_is_passed_on():
    model = parse("g (float[99, 99] x) => (float[99, 99] y) { s = Sum(x) y = Sub(s, x) }")
    runner, x = Runner("numpy"), normal(99, 99)
    subject = OnnxSubject(load_graph(model), {"x": x}, Reference(runner, runner), runner)
    assert outputs_of(subject, envelope.Noise(subject, 0))["y"].any()
    assert np.array_equal(x, normal(99, 99))


def test_nor_one_that_an_operator_keeps():
    model = parse("g (float[99, 99] x) => (float[99, 99] y) { y = Exp(x) }")
    runner, kept = Runner("numpy"), normal(99, 99, seed=1)
    subject = OnnxSubject(load_graph(model), {"x": kept * 0}, Reference(runner, runner), runner)
    operator = subject.reference.operator(subject.graph, subject.nodes[0])
    operator.run, operator.keeps_results = lambda _: [kept], True
    assert not np.array_equal(outputs_of(subject, envelope.Noise(subject, 0))["y"], kept)
    assert np.array_equal(kept, normal(99, 99, seed=1))


def test_an_audit_that_ends_between_two_findings_leaves_no_helper_at_work(monkeypatch):
    ended = threading.Event()

    def endless(*_):
        try:
            while True:
                end_if_abandoned()
                time.sleep(0.01)
        finally:
            ended.set()

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(suite, "align_with", endless)
    monkeypatch.setattr(driver, "end_if_abandoned", lambda: time.sleep(0.1) or interrupt())
    model, feeds = tower(2)
    with pytest.raises(KeyboardInterrupt) as caught:
        lt.audit(model, feeds, original=model)
    assert (ended.is_set(), caught.value.report.partial) == (True, True)


def test_a_busy_worker_is_not_handed_to_another_level():
    def graph_of(op_type):
        return load_graph(
            parse(f"g (float[999, 999] x) => (float[999, 999] y) {{ y = {op_type}(x) }}")
        )

    feeds = {"x": normal(999, 999)}
    with Runner("onnxruntime") as runner, ThreadPoolExecutor(1) as pool:
        negated = [pool.submit(runner.run, graph_of("Neg"), feeds) for _ in range(6)]
        negated[0].result()
        for _, other in islice(runner.levels(), 2):
            assert np.array_equal(other.run(graph_of("Abs"), feeds)["y"], abs(feeds["x"]))
        assert all(np.array_equal(x.result()["y"], -feeds["x"]) for x in negated)
