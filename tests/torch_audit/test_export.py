import copy
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from leantensor.torch import audit_export
from tests.auditor.planting import replacing
from tests.torch_audit.modules import (
    CASES,
    Around,
    Doing,
    blamed,
    exported,
    line_of,
    load_case,
    rows,
)

OPEN_ROWS = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
GUILTY = [("export", "block.0")]


def audit(module, args=None, *file, **options):
    """With the quicker exporter and backend."""
    options = options if file else {"dynamo": False, **options}
    return audit_export(module, args or rows(), *file, backend="numpy", **options)


def traced_as(wrong, right=torch.relu):
    return lambda x: wrong(x) if torch.jit.is_tracing() else right(x)


@pytest.mark.parametrize("path", sorted(CASES.glob("export_ts_*.py")), ids=lambda x: x.stem)
def test_known_faults_of_the_tracing_exporter(path):
    case = load_case(path)
    report = audit_export(*case["build"](), dynamo=False)
    (culprit,) = report.culprits
    assert (culprit.kind, culprit.module) == ("export", case["GUILTY_MODULE"])
    assert case["GUILTY"] in culprit.message
    file, _, line = culprit.source.rpartition(":")
    operation = case["GUILTY"].split(".")[1]
    assert (file, operation in path.read_text().splitlines()[int(line) - 1]) == (str(path), True)
    assert report.outputs[0].error_to_original > 0.01
    assert json.loads(report.to_json())["culprits"][0]["source"] == culprit.source
    assert case["GUILTY_MODULE"] in report.to_html()


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (torch.sigmoid, torch.relu),
        (lambda x: x, torch.relu),
        (torch.relu, lambda x: x),
        (lambda x: F.gelu(x, approximate="tanh"), F.gelu),
        (lambda x: F.layer_norm(x, (8,), eps=1e-3), lambda x: F.layer_norm(x, (8,))),
        (lambda x: x.softmax(0), lambda x: x.softmax(1)),
        (lambda x: x.flip(0), lambda x: x.flip(1)),
        (lambda x: x[:4], lambda x: x[:5]),
        (torch.zeros_like, torch.sin),
        (lambda x: (x * 2).exp().sin(), lambda x: (x * 2).exp().cos().abs().sqrt() + x),
    ],
)
def test_each_fault_shows_in_one_run_and_none_downstream(wrong, right):
    model = Around(traced_as(wrong, right), torch.sin, traced_as(torch.cos))
    report = audit(model)
    assert blamed(report) == [("export", "block.0"), ("export", "block.2")]


def test_one_fault_right_after_another():
    pair = nn.Sequential(Doing(traced_as(torch.cos)), Doing(traced_as(torch.exp, torch.sin)))
    assert blamed(audit(Around(pair))) == [("export", "block.0.0"), ("export", "block.0.1")]


def test_a_file_without_names_from_another_checkpoint(tmp_path):
    model = Around(nn.Linear(8, 8), nn.LayerNorm(8))
    proto = onnx.load(exported(model, rows(), tmp_path / "m.onnx"))
    for at, node in enumerate(proto.graph.node):
        node.name = f"n{at}"
    assert audit(model, rows(), proto).verdict == "clean"
    model.block[0].weight.data[2, 3] += 0.01
    assert blamed(audit(model, rows(), proto)) == GUILTY


def test_layers_that_share_their_weights_are_told_apart(tmp_path):
    model = Around(nn.Linear(8, 8), nn.LayerNorm(8))
    model.block[0].load_state_dict(model.between[1].state_dict())
    file = exported(model, rows(), tmp_path / "m.onnx")
    model.block[0].weight.data[2, 3] += 0.01
    assert blamed(audit(model, rows(), file)) == GUILTY


def branch(x):
    if x.sum() > 0:
        return x * 2
    return x - 1


def one_sided_branch(x):
    if x.sum() > 0:
        x = x * 2
    return x


def peak(x):
    largest = x.abs().max().item()
    return torch.sin(x) / largest


def through_numpy(x):
    return x * torch.tensor(x.detach().numpy().std())


@pytest.mark.parametrize(
    ("function", "text"),
    [(branch, "if"), (one_sided_branch, "if"), (peak, "item"), (through_numpy, "numpy()")],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_that_python_reads_is_varied(function, text, sign):
    model = nn.Sequential(Doing(function), nn.Linear(8, 3)).eval()
    report = audit(model, (sign * rows()[0],))
    assert blamed(report) == [("export", "0")]
    assert report.culprits[0].source == line_of(function, f" {text}".strip() + " " * (text == "if"))


def test_a_check_that_python_makes_is_no_fault():
    def checked(x):
        assert not x.isnan().any()
        return x * 2

    report = audit(Around(checked))
    assert report.verdict == "clean"
    assert line_of(checked, "assert") in report.notes[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x.reshape(len(x), 2, 4).flip(1).flatten(1),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: x[: len(x) - 1],
        lambda x: torch.stack([row * 2 for row in x]),
        lambda x: x * 2 if x.shape[0] > 10 else x.sin(),
    ],
)
def test_a_length_that_became_a_constant_shows_at_other_sizes(function):
    assert audit(Around(function)).verdict == "clean"
    report = audit(Around(function), **OPEN_ROWS)
    assert blamed(report) == GUILTY
    assert "x as [13, 8]" in report.culprits[0].message


def test_a_length_that_stays_open_is_clean():
    report = audit(Around(lambda x: x / x.shape[0]), **OPEN_ROWS)
    assert (report.verdict, report.input_sets[1:]) == ("clean", ["x as [13, 8]", "x as [3, 8]"])


@pytest.mark.parametrize("vendor", ["executorch", "litert"])
def test_a_phones_runtime_that_is_missing_says_what_to_install(vendor):
    with pytest.raises(ImportError, match=rf"pip install 'leantensor\[{vendor}\]'"):
        audit_export(Around(), rows(), backend=vendor)


def test_a_wrong_custom_symbolic():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * torch.sigmoid(1.702 * x)

        @staticmethod
        def symbolic(g, x):
            return g.op("Mul", x, g.op("Sigmoid", x))

    report = audit(Around(Swish.apply))
    assert blamed(report) == GUILTY
    assert report.culprits[0].source == line_of(Swish.forward, "return")


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize("trains", ["module", "file", "both"])
def test_a_layer_left_in_training_mode(layer, trains, tmp_path):
    model = Around(layer())
    mode = torch.onnx.TrainingMode.EVAL if trains == "module" else torch.onnx.TrainingMode.TRAINING
    options = {"training": mode, "do_constant_folding": False}
    file = exported(copy.deepcopy(model), rows(), tmp_path / "m.onnx", **options)
    model.train(trains != "file")
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = audit(model, rows(), file)
    assert blamed(report) == GUILTY
    assert "training mode" in report.culprits[0].message
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random)
    assert model.block[0].training == (trains != "file")


def test_what_both_draw_at_random_is_unchecked_and_hides_nothing():
    def noisy(x):
        return x + torch.randn_like(x)

    assert audit(Around(noisy)).verdict == "incomplete"
    assert blamed(audit(Around(noisy, traced_as(torch.cos)))) == [("export", "block.1")]


class Nested(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner = Doing(function)

    def forward(self, pair, unused=None, *, scale, shift):
        a, b = pair
        return {"sum": a + b * scale, "more": [self.inner(a - shift), (b > 0, a.argmax(1))]}


def test_keywords_and_nested_values():
    a, b, shift, unused = torch.randn(4, 6, 8)
    args, kwargs = ((a, b), unused), {"shift": shift, "scale": torch.tensor(3.0)}

    report = audit(Nested(torch.relu), args, kwargs=kwargs)
    assert (report.verdict, len(report.outputs)) == ("clean", 4)
    assert blamed(audit(Nested(traced_as(torch.cos)), args, kwargs=kwargs)) == [("export", "inner")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_folded_and_decomposed_layers_are_clean(dtype):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    norm = nn.BatchNorm1d(4)
    norm.running_var.uniform_(0.5, 2)
    model = nn.Sequential(nn.Conv1d(5, 4, 1), norm, nn.ReLU(inplace=True), layer).eval().to(dtype)
    report = audit(model, (rows(2, 5)[0].to(dtype),))
    assert report.verdict == "clean"
    assert report.conversion.matched == report.conversion.total


def test_a_failing_export_names_its_line():
    def unsupported(x):
        y = x * 2
        return torch.cummax(y, 0).values

    report = audit(Around(unsupported))
    assert blamed(report) == GUILTY
    assert report.culprits[0].source == line_of(unsupported, "cummax")
    assert "cummax" in report.to_html()


def test_bad_arguments(tmp_path):
    file = exported(Around(), rows(), tmp_path / "m.onnx")
    with pytest.raises(TypeError, match="module is a function"):
        audit_export(branch, rows())
    with pytest.raises(TypeError, match="args is a dict"):
        audit_export(Around(), {"x": 1})
    with pytest.raises(TypeError, match="did you mean 'dynamo'"):
        audit_export(Around(), rows(), dynamoo=False)
    with pytest.raises(ValueError, match="cannot be given with onnx"):
        audit_export(Around(), rows(), file, dynamo=False)
    with pytest.raises(ValueError, match="fits none of the module's arguments"):
        audit(Around(), rows(2, 6), file)


def test_the_auditor_is_imported_on_first_use():
    script = "import sys, leantensor.torch; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_modules_treatment_of_nan_is_the_right_one():
    module, (x,) = Doing(torch.relu), rows()
    x[0, 0] = torch.nan
    assert audit_export(module, x, backend="numpy", dynamo=False).verdict == "clean"
    drops = replacing("Relu", lambda xs, _: [np.fmax(xs[0], 0)])
    (culprit,) = audit_export(module, x, backend=drops, dynamo=False).culprits
    assert (culprit.kind, culprit.op_types) == ("op", ["Relu"])
    assert culprit.message == "gives 0 for nan at [0, 0]"


class Masked(nn.Module):
    def forward(self, input_ids, attention_mask, token_type_ids):
        hidden = (input_ids + 2 * token_type_ids).float().sin() * attention_mask
        return {"hidden": hidden, "pooled": hidden.sum(1)}


TOKENS = {
    "input_ids": torch.tensor([[3, 5, 7]]),
    "token_type_ids": torch.tensor([[0, 0, 1]]),
    "attention_mask": torch.tensor([[1, 1, 0]]),
}


def test_swapped_input_names_are_the_one_culprit(tmp_path):
    kept = tmp_path / "kept.onnx"
    report = audit_export(
        Masked(), (), kwargs=TOKENS, input_names=list(TOKENS), f=kept, dynamo=False
    )
    for each in (report, audit_export(Masked(), (), kept, kwargs=TOKENS)):
        (culprit,) = each.culprits
        assert culprit.cause == "swapped_inputs"
        assert "'token_type_ids' is used as attention_mask" in culprit.message
        assert "PyTorch" not in culprit.advice
    assert [x.name for x in onnx.load(kept).graph.output] == ["hidden", "pooled"]


def test_outputs_keep_the_exporters_names_if_expected_uses_them(tmp_path):
    torch.onnx.export(Masked(), (), tmp_path / "m.onnx", kwargs=TOKENS, dynamo=False)
    names = [x.name for x in onnx.load(tmp_path / "m.onnx").graph.output]
    values = Masked()(**TOKENS)
    for expected in (dict(zip(names, values.values(), strict=True)), values):
        report = audit_export(Masked(), (), kwargs=TOKENS, expected=expected, dynamo=False)
        assert (report.ok, [x.name for x in report.outputs]) == (True, list(expected))


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_cache_object_gets_advice_that_fits_and_no_dump(dynamo, capfd):
    class DynamicCache:
        def __init__(self, keys):
            self.keys = keys

    class Decoder(nn.Module):
        def forward(self, x, use_cache=True):
            return (x + 1, DynamicCache(x * 2)) if use_cache else x + 1

    (culprit,) = audit_export(Decoder(), torch.ones(2), dynamo=dynamo).culprits
    assert "use_cache=False" in culprit.advice
    assert capfd.readouterr() == ("", "")
    assert audit_export(Decoder(), torch.ones(2), kwargs={"use_cache": False}, dynamo=dynamo).ok


def test_a_failed_export_prints_nothing(capfd):
    assert not audit(Doing(lambda x: torch.linalg.eigvalsh(x @ x.T)), (torch.randn(3, 3),)).ok
    assert capfd.readouterr() == ("", "")
