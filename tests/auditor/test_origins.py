"""Where a culprit or a loss comes from: PyTorch's module and line, and the original's nodes."""

import inspect

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization

import leantensor as lt
from tests.auditor.planting import normal, replacing
from tests.graph.building import model, node, tensor

pytestmark = pytest.mark.filterwarnings("ignore")


class Wave(torch.nn.Module):
    def forward(self, x):
        return torch.sin(x)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        inner = torch.nn.Sequential(torch.nn.Linear(4, 4), Wave())
        self.blocks, self.act_1 = torch.nn.Sequential(inner), torch.nn.Tanh()

    def forward(self, x):
        return self.act_1(self.act_1(self.blocks(x)))


@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False, "verbose": True}])
def test_both_exporters_give_the_module_and_the_line(tmp_path, options):
    torch.onnx.export(Net().eval(), (torch.ones(2, 4),), path := tmp_path / "m.onnx", **options)
    line = f"{__file__}:{inspect.getsourcelines(Wave.forward)[1] + 1}"
    (culprit,) = lt.audit(path, backend=replacing("Sin", lambda _, x: [x[0] + 1])).culprits
    assert (culprit.module, culprit.source) == ("blocks.0.1", line)
    culprits = lt.audit(path, backend=replacing("Tanh", lambda _, x: [x[0] + 1])).culprits
    assert [x.module for x in culprits] == ["act_1", "act_1"]
    assert all(x.source.startswith(__file__) for x in culprits)

    copy = onnx.load(path)
    (sine,) = (x.name for x in copy.graph.node if x.op_type == "Sin")
    for at, each in enumerate(copy.graph.node):
        each.name, each.op_type = f"n{at}", each.op_type.replace("Sin", "Cos")
        each.ClearField("metadata_props")
        each.ClearField("doc_string")
    (culprit,) = lt.audit(copy, original=path, backend="numpy").culprits
    assert (culprit.module, culprit.source, culprit.original_nodes) == ("blocks.0.1", line, [sine])


def test_other_models_have_no_module():
    plain = model([node("Sin", ["x"], ["y"], name="layer/sin")], [tensor("x", [4])], ["y"])
    (culprit,) = lt.audit(plain, backend=replacing("Sin", lambda _, x: [x[0] + 1])).culprits
    assert (culprit.module, culprit.source) == (None, None)


@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
@pytest.mark.parametrize("outlier_in", ["x", "w"])
def test_a_loss_is_split_between_weights_and_activations(tmp_path, op_type, outlier_in):
    x, w = normal(16, 32), normal(32, 24, seed=1)
    {"x": x, "w": w}[outlier_in][0, 0] = 60
    feed, weight = (x, w) if op_type == "MatMul" else (x[..., None], w.T[..., None].copy())
    nodes = [node(op_type, ["x", "w"], ["y"], name="dense")]
    original = model(nodes, [tensor("x", feed.shape)], ["y"], {"w": weight})
    onnx.save(original, tmp_path / "m.onnx")
    quantization.quantize_dynamic(tmp_path / "m.onnx", path := tmp_path / "q.onnx")
    report = lt.audit(path, {"x": feed}, original=original, backend="numpy")

    w_step, x_step = np.abs(w).max() / 127, np.ptp(x) / 255
    coarse_w, coarse_x = np.rint(w / w_step) * w_step, np.rint(x / x_step) * x_step
    gaps = x @ (coarse_w - w), (coarse_x - x) @ coarse_w
    expected = [np.linalg.norm(gap) / np.linalg.norm(x @ w) for gap in gaps]
    (loss,) = report.conversion.losses
    assert [loss.weight_error, loss.activation_error] == pytest.approx(expected, rel=0.03)
    assert loss.original_nodes == ["dense"] != loss.nodes[:1]
