"""Agreement, cosine, `metric`, `gate_on` and `deep`."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import leantensor as lt
from leantensor.auditor import tasks
from leantensor.program.nodes import Program
from leantensor.torch import audit_compile, audit_modules
from tests.repairer.models import by_onnxruntime, normal, parse

W, OFFSET = normal(16, 10), np.float32([-9.4])
STEP, ZERO = np.float32(0.8), np.int8(0)
SETS = [{"x": normal(6, 16, seed=at)} for at in range(12)]
BODY = "[product] p = MatMul({0}, w) [offset] logits = Add(p, offset) [tanh] embedding = Tanh({0})"
ENDS = "(float[n, 16] x) => (float[n, 10] logits, float[n, 16] embedding, float[n, 16] present)"


def classifier(is_coarse):
    """Its logits have a large mean, and its cache is further off than anything."""
    start = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)" * is_coarse
    name = "d" if is_coarse else "x"
    text = f"m {ENDS} {{ {start} {BODY.format(name)} [cache] present = Sin({name}) }}"
    return parse(text, w=W, offset=OFFSET, **({"step": STEP, "zero": ZERO} if is_coarse else {}))


COPY, ORIGINAL = classifier(True), classifier(False)


def audit(inputs=SETS[:2], **options):
    return lt.audit(COPY, inputs, original=ORIGINAL, backend="numpy", **options)


def independently(sets):
    feeds = {"x": np.concatenate([x["x"] for x in sets])}
    got, right = (by_onnxruntime(x, feeds, False) for x in (COPY, ORIGINAL))
    cosines = torch.cosine_similarity(torch.tensor(got[1]), torch.tensor(right[1]))
    return int((got[0].argmax(1) == right[0].argmax(1)).sum()), float(cosines.min())


@pytest.mark.parametrize("deep", [None, 2])
def test_the_figures_are_over_all_samples(deep):
    report, (agreeing, cosine) = audit(SETS, deep=deep), independently(SETS)
    logits, embedding, cache = report.outputs
    assert [x.role for x in report.outputs] == ["scores", "embeddings", "cache"]
    assert (logits.agreement, logits.samples, logits.cosine) == (agreeing / 72, 72, None)
    wilson = stats.binomtest(agreeing, 72).proportion_ci(method="wilson")
    assert logits.agreement_interval == pytest.approx(list(wilson))
    assert (embedding.cosine, embedding.agreement) == (pytest.approx(cosine, abs=1e-6), None)
    assert (1 - embedding.cosine_tail) ** 72 == pytest.approx(0.05)
    assert (cache.agreement, cache.cosine) == (None, None)
    first = f"CLEAN: output logits picks another class than the original on {1 - agreeing / 72:.0%}"
    assert str(report).startswith(first)
    assert json.loads(report.to_json())["outputs"][0]["agreement"] == logits.agreement


def test_each_limit_gates_just_at_its_value():
    agreeing, cosine = independently(SETS[:2])
    assert audit(min_agreement=agreeing / 12, min_cosine=cosine - 1e-4).ok
    (low,) = audit(min_agreement=agreeing / 12 + 0.01).failures
    assert "'logits' has an agreement of" in low
    (low,) = audit(min_cosine=cosine + 1e-4).failures
    assert "'embedding' has a worst cosine of" in low


def test_a_figure_that_is_not_known_does_not_pass():
    model = parse("m (float[2, 3, 4, 4] x) => (float[2, 3, 4, 4] y) { y = Neg(x) }")
    (failure,) = lt.audit(model, backend="numpy", min_agreement=0.5).failures
    assert "agreement is not known" in failure
    named = lt.audit(model, backend="numpy", min_agreement=0.5, gate_on="y")
    assert (named.ok, named.outputs[0].samples) == (True, 32)


def test_gate_on_chooses_the_outputs_and_a_cache_never_leads():
    errors = {x.name: x.error_to_original for x in audit().outputs}
    assert errors["present"] > errors["embedding"] > errors["logits"]
    limit = 1.01 * errors["logits"]
    assert len(audit(max_error=limit).failures) == 2
    assert audit(max_error=limit, gate_on=["logits"]).ok
    assert "present" not in str(audit()).splitlines()[0]
    assert "output present is" in str(audit(gate_on="present")).splitlines()[0]


def test_a_metric_passes_or_stands_in_for_the_error():
    def gap(got, right):
        assert list(got) == list(right) == ["logits"]
        return np.abs(got["logits"] - right["logits"]).max()

    sides = [[by_onnxruntime(x, feeds, False)[0] for x in (COPY, ORIGINAL)] for feeds in SETS[:2]]
    worst = max(np.abs(a - b).max() for a, b in sides)
    report = audit(metric=gap, gate_on="logits", max_error=worst * 1.01)
    assert (report.ok, report.metric) == (True, pytest.approx(worst, rel=1e-4))
    assert not audit(metric=gap, gate_on="logits", max_error=worst * 0.99).ok
    assert not audit(metric=lambda *x: gap(*x) < worst * 0.99, gate_on="logits").ok
    assert audit(metric=lambda *x: gap(*x) < worst * 1.01, gate_on="logits").ok
    assert not audit(metric=lambda *_: math.nan, max_error=1e9).ok
    assert not audit(metric=lambda *_: 0.0).ok


def test_no_output_is_let_off_because_another_has_the_figure():
    text = (
        "m (float[n, 16] x) => (float[n, 16] logits, float[n, 16] out, int64[n, 1] label) {{ {} }}"
    )
    rest = "logits = Neg(x)  out = Neg({0})  label = ArgMax<axis=1>({0})"
    pair = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) "
    copy = parse(text.format(pair + rest.format("d")), step=2 * STEP, zero=ZERO)
    options = {"original": parse(text.format(rest.format("x"))), "backend": "numpy"}
    failures = lt.audit(copy, SETS[0], min_agreement=0.99, **options).failures
    assert [x.split()[1] for x in failures] == ["'out'", "'label'"]
    (failure,) = lt.audit(copy, SETS[0], min_cosine=0, gate_on=["out", "label"], **options).failures
    assert "'label' has no cosine" in failure


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_agreement": 85}, "min_agreement is 85; it must be a share from 0 to 1"),
        ({"min_cosine": "high"}, "min_cosine is 'high'"),
        ({"gate_on": "logit"}, "did you mean 'logits'"),
        ({"gate_on": []}, "one or more outputs"),
        ({"deep": 0}, "deep is 0"),
        ({"deep": 1.5}, "whole number"),
        ({"metric": 3}, "metric is 3"),
        ({"metric": lambda *_: "good"}, "metric returned 'good'"),
    ],
)
def test_bad_limits_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        audit(**options)


@pytest.mark.parametrize("original", [None, ORIGINAL])
def test_deep_finds_the_one_set_on_which_a_node_is_wrong(original):
    sets = [dict(x) for x in SETS]
    sets[7]["x"] = np.where(np.eye(6, 16), 50, sets[7]["x"]).astype(np.float32)

    def clamps(path, feeds):
        import onnx

        model = onnx.load(path)
        outputs = dict(
            zip((x.name for x in model.graph.output), by_onnxruntime(model, feeds), strict=True)
        )
        products = {x.output[0] for x in model.graph.node if x.op_type in ("MatMul", "Add")}
        return {n: x.clip(-40, 40) if n in products else x for n, x in outputs.items()}

    report = lt.audit(ORIGINAL, sets, original=original, backend=clamps, deep=1)
    assert (report.deep_sets, len(report.input_sets)) == (["inputs[7]"], 12)
    assert "product" in [x.nodes[0] for x in report.culprits]


def test_a_set_that_does_not_run_is_never_passed_over():
    def refuses(path, feeds):
        if any(x.shape == (5, 16) for x in feeds.values()):
            raise RuntimeError("five rows")
        model = __import__("onnx").load(path)
        return dict(
            zip((x.name for x in model.graph.output), by_onnxruntime(model, feeds), strict=True)
        )

    five = {"x": normal(5, 16)}
    report = lt.audit(ORIGINAL, [*SETS[:2], five, five], backend=refuses, deep=1)
    assert (report.ok, report.deep_sets) == (False, ["inputs[2]"])
    assert any("No outputs could be compared on 'inputs[3]'" in x for x in report.notes)


def test_losses_are_ranked_on_one_set_only(monkeypatch):
    from leantensor.auditor.checks import original

    calls, real = [], original.impacts
    monkeypatch.setattr(original, "impacts", lambda *x: calls.append(1) or real(*x))
    assert audit(SETS[:3]).conversion.losses[0].impact > 0.5
    assert len(calls) == 1


def test_modules_get_the_same_figures():
    torch.manual_seed(0)
    wide = torch.nn.Linear(16, 10)

    def narrow(x):
        return torch.nn.functional.linear(
            x.bfloat16(), wide.weight.bfloat16(), wide.bias.bfloat16()
        ).float()

    sets = [(torch.randn(50, 16),) for _ in range(4)]
    share = np.mean([(narrow(x).argmax(1) == wide(x).argmax(1)).float().mean() for (x,) in sets])
    report = audit_modules(narrow, wide, sets[0], inputs=sets, deep=1, min_agreement=0.5)
    assert (report.ok, report.outputs[0].agreement) == (True, pytest.approx(share))
    assert audit_compile(wide, sets[0], backend="eager", min_agreement=1).ok


def test_an_empty_cache_leaves_an_audit_clean():
    text = """m (float[1, n, 4] x, float[1, p, 4] {0}) => (float[1, t, 4] y, float[1, p, 4] z) {{
        z = Neg({0})  y = Concat<axis=1>(z, x) }}"""
    for name, verdict in (("past_key_values_0", "clean"), ("rows", "incomplete")):
        feeds = {"x": normal(1, 3, 4), name: normal(1, 0, 4)}
        assert lt.audit(parse(text.format(name)), feeds, backend="numpy").verdict == verdict


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(2, 9), st.integers(0, 99))
def test_the_figures_agree_with_plain_loops(rows, classes, seed):
    right, got = (np.round(normal(rows, classes, seed=seed + at)) for at in (0, 1))
    found = tasks.tally("y", got, right, Program())
    assert found.agreeing == sum(b[a.argmax()] == b.max() for a, b in zip(got, right, strict=True))
    right, got = right - 5, got + 2
    p, q = (torch.tensor(x).double().softmax(1).numpy() for x in (right, got))
    assert tasks.divergences(got, right) == pytest.approx(stats.entropy(p, q, axis=1), abs=1e-9)
    assert tasks.divergences(q, p) == pytest.approx(stats.entropy(p, q, axis=1), abs=1e-9)
    assert tasks.tally("y", got * np.nan, right, Program())[3:5] == (0, -1)
