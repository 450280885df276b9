"""What is trained with our modules must leave through each of torch's doors."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

import leantensor as lt
from leantensor import masked
from leantensor.torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
RELEASED = Path(__file__).parents[1] / "data" / "formats" / "exported-program-1.pt2"


class Modules(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(9, 4, padding_idx=0, sparse=True)
        self.sums = nn.EmbeddingBag(9, 4, mode="sum", sparse=True)
        self.means = nn.EmbeddingBag(9, 4, padding_idx=1)
        self.largest = nn.EmbeddingBag(9, 4, mode="max", include_last_offset=True, sparse=True)
        self.many = nn.EmbeddingBagCollection([9, 12, 9], [4, 2, 4], sparse=True)
        self.norm, self.pool = nn.MaskedBatchNorm1d(4), nn.MaskedAvgPool1d()
        self.norm.running_mean.normal_()

    def forward(self, ids, lengths, flat, offsets, weights):
        steps = self.norm(self.rows(ids).transpose(1, 2), lengths=lengths)
        return (
            self.pool(steps, ids != 0),
            self.sums(flat, offsets, weights),
            self.means(ids),
            self.largest(flat, offsets),
            self.many(flat, offsets),
            self.many(torch.stack([ids, ids + 3, ids])),
        )


class Functions(torch.nn.Module):
    def forward(self, x, mask, ids, weights):
        table, w = x[0], x[0, 0]
        return (
            *(
                getattr(masked, name)(x, mask, 1)
                for name in ("sum", "mean", "max", "min", "softmax")
            ),
            *masked.moments(x, mask, (0, 1), correction=1),
            masked.apply(x, mask, 2.0),
            masked.apply(x, mask, out=torch.empty_like(x)),
            masked.non_neg(table),
            masked.batch_norm(x, mask, None, None, w, w, axis=2, training=True),
            masked.reduce_loss(x, mask, 0.5, "mean_with_sample_weight"),
            *masked.confusion_counts(x > 1, x, [0.0, 0.5], mask=mask),
            lt.segment_sum(weights, ids),
            lt.segment_mean(table, ids, 7, weights=weights),
            lt.sparse_segment_sqrt_n(table, ids, ids // 2, 7),
            lt.sparse_segment_min(table, ids, ids // 2, 7),
            lt.sparse_segment_grad(table, table, ids, ids // 2, mode="mean"),
            lt.sparse_segment_weights_grad(table, table, ids, ids // 2, weights, mode="sqrt_n"),
        )


def inputs_for(model, batch, length):
    """With empty bags, empty slices, and NaN where it is masked."""
    if isinstance(model, Functions):
        x, mask = torch.randn(batch, length, 4), torch.rand(batch, length, 1) > 0.3
        mask[0], mask[-1] = True, False
        return x.where(mask, torch.nan), mask, torch.randint(length, (length,)), torch.rand(length)
    sizes = torch.arange(3 * batch) % length
    offsets, count = torch.cat([sizes[:1], sizes.cumsum(0)]), int(sizes.sum())
    ids, flat = torch.randint(9, (batch, length)), torch.randint(9, (count,))
    return ids, torch.arange(batch) % length, flat, offsets, torch.rand(count)


@pytest.fixture(scope="module", params=[Modules, Functions])
def shipped(request):
    """A model, inputs to export with, other inputs, and its exported program."""
    torch.manual_seed(0)
    model = request.param().eval()
    example = inputs_for(model, 3, 5)
    if isinstance(model, Functions):  # tracing so many with free sizes takes most of a minute
        return model, example, inputs_for(model, 3, 5), torch.export.export(model, example)
    free = [dict.fromkeys(range(x.ndim), torch.export.Dim.DYNAMIC) for x in example]
    program = torch.export.export(model, example, dynamic_shapes=free)
    return model, example, inputs_for(model, 4, 6), program


def test_an_exported_program_holds_only_torchs_operators(shipped):
    (model, _, other, program), saved = shipped, io.BytesIO()
    torch.export.save(program, saved)
    loaded = torch.export.load(saved)
    assert {x.target.namespace for x in loaded.graph.nodes if hasattr(x.target, "namespace")} == {
        "aten"
    }
    lt.assert_close(loaded.module()(*other), model(*other))


def test_strict_export():
    model = Modules().eval()
    example = inputs_for(model, 3, 5)
    program = torch.export.export(model, example, strict=True)
    assert "torch.ops.leantensor" not in program.graph_module.code
    lt.assert_close(program.module()(*example), model(*example))


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_onnx_exports_are_standard_right_and_pass_the_audit(shipped, exporter, tmp_path):
    (model, example, other, program), path = shipped, tmp_path / "model.onnx"
    names = [f"input{n}" for n in range(len(example))]
    if exporter == "dynamo":
        torch.onnx.export(program, (), path, input_names=names, verbose=False)
    else:
        free = {name: list(range(min(x.ndim, 2))) for name, x in zip(names, example, strict=True)}
        torch.onnx.export(model, example, path, dynamo=False, input_names=names, dynamic_axes=free)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    feeds = {name: x.numpy() for name, x in zip(names, other, strict=True)}
    got = onnxruntime.InferenceSession(path).run(None, feeds)
    lt.assert_close(got, model(*other), check_type=False)
    report = lt.audit(path, feeds)
    assert report.verdict == "clean", report


def test_a_training_program_keeps_its_gradients_and_statistics():
    torch.manual_seed(0)
    model = Modules()
    example = inputs_for(model, 3, 5)
    exported = torch.export.export(copy.deepcopy(model), example).module()
    for each in (model, exported):
        sum(out.sin().sum() for out in each(*example)).backward()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    lt.assert_close(dict(exported.state_dict()), tensors, check_type=False)
    lt.assert_close(
        *({name: x.grad for name, x in each.named_parameters()} for each in (exported, model)),
        sparse_by_value=True,
    )


def test_symbolic_trace_follows_train_and_eval():
    torch.manual_seed(0)
    model = Modules()
    traced, given = torch.fx.symbolic_trace(copy.deepcopy(model)), inputs_for(model, 3, 5)
    for training in (True, False):
        lt.assert_close(traced.train(training)(*given), model.train(training)(*given))
    lt.assert_close(traced.norm.running_var, model.norm.running_var)
    ids, x = given[0], torch.randn(3, 4, 5)
    for module, arguments in [
        (model.rows, [ids]),
        (nn.EmbeddingBag(9, 4, max_norm=0.5), [ids]),
        (model.many, given[2:4]),
        (model.norm, [x]),
        (model.norm, [x, ids > 2]),
        (model.pool, [x, ids > 2]),
    ]:
        lt.assert_close(torch.fx.symbolic_trace(module)(*arguments), module(*arguments))


def test_to_torch_can_be_scripted_and_quantised():
    torch.manual_seed(0)
    model = Modules()
    given, plain = inputs_for(model, 4, 6), nn.to_torch(model, keep_masks=True)
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(plain), saved)
    scripted = torch.jit.load(io.BytesIO(saved.getvalue()))
    for training in (True, False):
        lt.assert_close(scripted.train(training)(*given), model.train(training)(*given))

    quantisation = torch.ao.quantization
    config = {torch.nn.EmbeddingBag: quantisation.float_qparams_weight_only_qconfig}
    many = nn.EmbeddingBagCollection([9, 12, 9], [4, 2, 4], mode="sum")
    quantised = quantisation.quantize_dynamic(nn.to_torch(many), config)
    assert not list(quantised.parameters())
    lt.assert_close(quantised(*given[2:4]), many(*given[2:4]), rtol=0, atol=0.1)


def test_to_torch_gives_torchs_own_classes_and_leaves_the_model_alone():
    model = torch.nn.Sequential(nn.Embedding(2, 2), nn.EmbeddingBag(2, 2), nn.MaskedBatchNorm2d(2))
    plain = nn.to_torch(model)
    assert [type(x) for x in plain] == [
        torch.nn.Embedding,
        torch.nn.EmbeddingBag,
        torch.nn.BatchNorm2d,
    ]
    assert type(model[0]) is nn.Embedding
    lt.assert_close(plain.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="has mode 'min'"):
        nn.to_torch(nn.EmbeddingBag(2, 2, mode="min"))


def test_a_program_that_the_first_release_exported_loads():
    """It is masked.mean(bag(ids), mask), with the table `arange(12).view(6, 2)` summed."""
    script = f"""
import torch, leantensor.torch
program = torch.export.load({str(RELEASED)!r})
assert "leantensor.segment_reduce" in program.graph_module.code
print(program.module()(torch.tensor([[0, 1], [2, 5]]), torch.tensor([[False], [True]])).item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "15.0\n"
