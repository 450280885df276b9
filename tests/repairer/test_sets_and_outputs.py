"""Which outputs a repair compares, and which inputs it learns from."""

import numpy as np
import pytest

import leantensor as lt
from tests.auditor.planting import replacing
from tests.repairer.models import normal, parse


@pytest.mark.parametrize("outputs", ["extra, float[8] z", "z, float[8] extra"])
def test_an_exact_copy_with_one_more_output_and_its_own_renamed(outputs, tmp_path):
    original = parse("g (float[8] x) => (float[8] y) { y = Tanh(x) }")
    copy = parse(f"g (float[8] x) => (float[8] {outputs}) {{ extra = Exp(x) z = Tanh(x) }}")
    report = lt.repair(
        copy, {"x": normal(8)}, output=tmp_path / "m.onnx", original=original, backend="numpy"
    )
    assert (report.changes, report.before.error < 1e-6, report.after.error < 1e-6) == ([], 1, 1)


def test_the_search_never_sees_the_last_set_and_the_audit_does(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { [square] s = Mul(x, x) y = Sqrt(s) }")
    sets = [{"x": normal(8)}, {"x": normal(8, seed=1)}, {"x": normal(8, scale=900)}]

    def repaired(inputs):
        return lt.repair(model, inputs, output=tmp_path / "m.onnx", to="float16", backend="numpy")

    report = repaired(sets)
    assert (report.ok, report.block_list, report.after.held_out_error) == (False, [], np.inf)
    assert report.audit.input_sets == ["inputs[0]", "inputs[1]", "inputs[2]"]
    assert "(on inputs[2])" in report.audit.culprits[0].message
    assert "square" in repaired(sets[::-1]).block_list


def test_a_runtimes_fault_on_the_last_set_is_reported_and_not_mended(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { y = Softplus(x) }")
    backend = replacing("Softplus", lambda xs, _: [np.log1p(np.exp(np.minimum(xs[0], 9)))])
    sets = [{"x": normal(8)}, {"x": normal(8, scale=20)}]
    report = lt.repair(model, sets, output=tmp_path / "m.onnx", backend=backend)
    assert (report.ok, report.changes) == (False, [])
    assert lt.repair(model, sets[::-1], output=tmp_path / "m.onnx", backend=backend).ok
