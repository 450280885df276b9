"""Every kind of audit gives the same verdicts, and has all that the driver offers."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import leantensor as lt
from leantensor.torch import audit_compile, audit_export, audit_modules
from tests.auditor.planting import replacing
from tests.torch_audit import test_compile
from tests.torch_audit.modules import Around, Doing, blamed, exported, rows
from tests.torch_audit.test_export import traced_as


def on_a_runtime(wrong, build, args, folder, **options):
    def kernel(operands, _):
        return [wrong(torch.tensor(operands[0])).numpy()]

    file = exported(build(torch.exp), args, folder / "m.onnx", input_names=["x"])
    inputs = [{"x": x} for (x,) in options.pop("inputs", [args])]
    return lt.audit(file, inputs, backend=replacing("Exp", kernel), **options)


def converted(wrong, build, args, folder, **options):
    copy, original = (
        exported(build(x), args, folder / f"{at}.onnx", input_names=["x"])
        for at, x in enumerate((wrong, torch.exp))
    )
    inputs = [{"x": x} for (x,) in options.pop("inputs", [args])]
    return lt.audit(copy, inputs, original=original, backend="numpy", **options)


def as_export(wrong, build, args, _, **options):
    module = build(traced_as(wrong, torch.exp))
    return audit_export(module, args, backend="numpy", dynamo=False, **options)


def compiled(wrong, build, args, _, **options):
    backend = test_compile.replacing({torch.exp: lambda x: wrong(x)})
    return audit_compile(build(torch.exp), args, backend=backend, **options)


def ported(wrong, build, args, _, **options):
    return audit_modules(build(wrong), build(torch.exp), args, **options)


KINDS = pytest.mark.parametrize("audit", [on_a_runtime, converted, as_export, compiled, ported])
# What is computed in the place of exp(x), and whether that is a fault.
PLANTED = {
    "the same": (torch.exp, False),
    "rounded otherwise": (lambda x: (x / 2).exp().square(), False),
    "a scale": (lambda x: x.exp() * 1.001, True),
    "another function": (torch.cos, True),
    "one element": (lambda x: x.exp() + F.pad(torch.ones(1, 1), (3, 4, 2, 3)) / 100, True),
    "rows in another order": (lambda x: x.exp().flip(0), True),
    "cut short": (lambda x: x.exp().clamp(max=1.5), True),
    "NaN": (lambda x: x.exp() + x.sqrt() * 0, True),
}


@KINDS
@pytest.mark.parametrize("fault", PLANTED)
def test_planted_faults(audit, fault, tmp_path):
    wrong, is_fault = PLANTED[fault]
    report = audit(wrong, lambda x: Around(torch.sin, x, torch.sigmoid), rows(), tmp_path)
    assert report.verdict == ("faulty" if is_fault else "clean")
    assert [x.module for x in report.culprits] == ["block.1"] * is_fault


@KINDS
@pytest.mark.parametrize("hide", [lambda x: x.argmax(1), lambda x: x > 0, lambda x: x * 0])
def test_a_fault_that_the_outputs_hide(audit, hide, tmp_path):
    def build(function):
        return nn.Sequential(Doing(function), Doing(hide))

    report = audit(lambda x: (x * 1.0002).exp(), build, rows(), tmp_path)
    assert [x.module for x in report.culprits] == ["0"]
    # A port may leave out a scale that no choice depends on. Then it is unchecked, and never right.
    report = audit(lambda x: (x + 1).exp(), build, rows(), tmp_path)
    assert report.verdict in ("faulty", "incomplete")


@KINDS
def test_several_sets_and_the_gate(audit, tmp_path):
    def build(function):
        return nn.Sequential(Doing(function), Doing(torch.sin))

    def run(**options):
        return audit(lambda x: x.clamp(max=5).exp(), build, sets[0], tmp_path, **options)

    sets = [rows(), (rows()[0] + 4,)]
    assert run(inputs=sets[:1]).ok
    report = run(inputs=sets, max_error=0.01)
    assert (report.input_sets, bool(report.failures)) == (["inputs[0]", "inputs[1]"], True)
    assert "(on inputs[1])" in report.culprits[0].message
    assert len(report.write_reproducers(tmp_path / "scripts")) == 1

    name, right = report.outputs[0].name, sets[0][0].exp().sin()
    assert run(expected={name: right}).ok
    assert "expected" in run(expected={name: right * 1.01}).failures[0]


@KINDS
def test_the_search_finds_inputs_that_show_a_fault(audit, tmp_path):
    def run(**options):
        def wrong(x):
            return x.exp() + (x == 0)

        return audit(
            wrong, lambda x: nn.Sequential(Doing(x), Doing(torch.sin)), rows(), tmp_path, **options
        )

    assert run().ok
    report = run(explore=2).save_inputs(tmp_path)
    assert [(x.module, "zeros" in x.found_on) for x in report.culprits] == [("0", True)]
    (saved,) = report.exploration.failing
    assert (np.array([*np.load(saved.file).values()]) == 0).sum() == 1


@KINDS
def test_the_time_limit_gives_a_partial_report(audit, tmp_path):
    report = audit(torch.exp, Around, rows(), tmp_path, time_limit=1e-6, strict=True)
    assert (report.partial, report.verdict, report.ok) == (True, "incomplete", False)


def test_the_time_limit_ends_a_slow_module():
    def slow(x):
        for _ in range(600):
            time.sleep(0.1)
            x = x + 0
        return x

    report = audit_export(Around(slow), rows(), backend="numpy", dynamo=False, time_limit=0.5)
    assert report.partial


def test_an_export_that_is_abandoned_does_not_swallow_the_report(capfd):
    def slow(x):
        time.sleep(4 * torch.jit.is_tracing())
        return x

    report = audit_export(Around(slow), rows(), backend="numpy", dynamo=False, time_limit=1)
    print(report)
    assert "partial" in capfd.readouterr().out
    time.sleep(2.5)  # The exporter cannot be entered twice.


def test_a_file_that_lacks_an_output_of_its_module(tmp_path):
    module = Doing(lambda x: (x.sin(), x.cos()))
    for lost in (0, 1):
        proto = onnx.load(exported(module, rows(), tmp_path / "m.onnx"))
        del proto.graph.output[lost]
        (culprit,) = audit_export(module, rows(), proto, backend="numpy").culprits
        assert (culprit.kind, culprit.cause) == ("export", "missing_output")
        assert f"'output.{lost}'" in culprit.message


def one_by_one(x):
    return torch.as_tensor(np.add.accumulate(x.numpy(), -1, np.float32)[..., -1])


SUMS = {
    torch.sum: (lambda x: torch.sum(x, -1), lambda x, _: one_by_one(x)),
    torch.mean: (lambda x: torch.mean(x, -1), lambda x, _: one_by_one(x) / x.shape[-1]),
    torch.dot: (lambda x: torch.dot(x[0], x[0]), lambda a, b: one_by_one(a * b)),
    torch.mm: (lambda x: torch.mm(x, x.T), lambda a, b: one_by_one(a * b.T)[:, None]),
    torch.softmax: (
        lambda x: torch.softmax(x.clamp(max=0) + (x.cumsum(-1) < 0.15), -1),
        lambda x, _: (e := (x - x.max()).exp()) / one_by_one(e),
    ),
    torch.cumsum: (
        lambda x: torch.cumsum(x, -1),
        lambda x, _: torch.as_tensor(np.cumsum(x.numpy(), -1, np.float32)),
    ),
}


@pytest.mark.parametrize("target", SUMS, ids=lambda x: x.__name__)
def test_a_compiler_may_add_terms_one_after_another(target):
    (function, plain), x = SUMS[target], torch.full((1, 200_000), 0.1)
    report = audit_compile(function, x, backend=test_compile.replacing({target: plain}))
    assert (report.verdict, report.outputs[0].error > 1e-4) == ("clean", True)
    off = test_compile.replacing({target: lambda *xs: plain(*xs) * 1.03})
    assert blamed(audit_compile(function, x, backend=off)) == [("compile", None)]


def test_a_module_is_audited_without_onnx():
    script = """if True:
        import sys; sys.modules["onnx"] = sys.modules["onnx_ir"] = None
        import torch; from leantensor.torch import audit_compile, audit_modules
        x = torch.ones(3)
        print(audit_compile(lambda x: x.sin(), x, backend="eager").verdict)
        print("faulty" in audit_modules(lambda x: x.sin(), lambda x: x.cos(), x).to_html())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "clean\nTrue\n"


def test_the_search_varies_a_complex_argument_and_its_saved_set_replays(tmp_path):
    class Sizes(torch.nn.Module):
        def __init__(self, longest):
            super().__init__()
            self.longest = longest

        def forward(self, z):
            return z.abs() * (1 if len(z) <= self.longest else 2)

    audit = partial(audit_modules, Sizes(8), Sizes(10**6), (torch.randn(6, dtype=torch.cfloat),))
    assert audit().verdict == "clean"
    (failing,) = audit(explore=12).save_inputs(tmp_path).exploration.failing
    assert failing.label == "z as [9, 2]"
    assert audit(inputs=failing.file).verdict == "faulty"
