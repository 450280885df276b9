"""The runtimes' faults that `make test` has no time for. `make check-repairs` runs these."""

import onnx
import pytest

import leantensor as lt
from tests.repairer.models import by_onnxruntime, by_openvino, by_reference, case, error


def right_outputs(model, feeds, name):
    if name == "ort_scatternd_race":
        return by_reference(model, feeds)
    if name == "ov_softplus_underflow":
        model = onnx.load(model)
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
        return by_reference(model, {key: x.astype("f8") for key, x in feeds.items()})
    model = onnx.load(model)
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return by_onnxruntime(model, feeds, optimised=False)


@pytest.mark.parametrize(
    "name",
    [
        "ort_matmulnbits_outlier",
        "ort_scatternd_race",
        "ov_hardmax_ties",
        "ov_lstm_dynamic_lengths",
        "ov_softmax_keepdims0",
        "ov_softplus_underflow",
    ],
)
def test_a_case_is_right_in_every_run(name, tmp_path):
    model, feeds, backend = case(name)
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx", backend=backend)
    assert report.ok
    assert report.changes
    run, runs = (by_openvino, 1) if name[:2] == "ov" else (by_onnxruntime, 50)
    expected = right_outputs(model, feeds, name)
    assert max(error(run(tmp_path / "out.onnx", feeds), expected) for _ in range(runs)) < 1e-5
