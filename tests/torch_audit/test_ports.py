"""`audit_modules` on small ports. Those of real networks are in `slow`."""

import copy
import ctypes
import json
import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from benchmarks.ports import Attention, folded
from leantensor.torch import audit_modules
from tests.torch_audit.modules import Around, Doing, blamed, line_of, reproduce, rows

GUILTY = [("port", "block.0")]
WIDTH, HEADS = 32, 4


def causes(report):
    return sorted((x.module, x.cause) for x in report.culprits)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.dense = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        q, k, v = (
            y(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for y in (self.query, self.key, self.value)
        )
        scores = q @ k.transpose(2, 3) / math.sqrt(WIDTH // HEADS)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.norm(x + self.dense(mixed))


class Rewritten(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.mix = Attention([layer.query, layer.key, layer.value], layer.dense, WIDTH // HEADS)
        self.after = copy.deepcopy(layer.norm)

    def forward(self, x):
        return self.after(x + self.mix(x, torch.tensor(True)))


def transformer():
    torch.manual_seed(0)
    original = nn.Sequential(Layer(), Layer(), Layer()).eval()
    port = nn.Sequential(*map(Rewritten, original)).eval()
    return port, original, (torch.randn(2, 7, WIDTH),)


def convolutions():
    torch.manual_seed(0)
    layers = []
    for channels in (3, 16, 16):
        layers += [nn.Conv2d(channels, 16, 3, padding=1), norm := nn.BatchNorm2d(16), nn.ReLU()]
        norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_()
    return nn.Sequential(*layers).eval(), (torch.randn(2, 3, 8, 8),)


@pytest.mark.parametrize("backward", [False, True])
def test_a_sound_rewrite_is_clean_and_left_as_it_was(backward):
    port, original, args = transformer()
    state, random = copy.deepcopy(port.state_dict()), torch.get_rng_state()
    report = audit_modules(port, original, args, backward=backward)
    assert (report.verdict, report.evidence, report.notes) == ("clean", "taps", [])
    assert report.conversion.matched == report.conversion.total == len(report.nodes)
    assert (
        "gradient of 1.mix.qkv.weight (1.key.weight)" in [x.name for x in report.outputs]
    ) == backward
    assert all(torch.equal(x, state[name]) for name, x in port.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random)
    assert (port[0].after.weight.grad, args[0].requires_grad) == (None, False)
    assert audit_modules(original, port, args, backward=backward).verdict == "clean"


def test_a_culprit_has_its_place_on_both_sides(tmp_path):
    port, original, args = transformer()
    port[1].mix.scale *= 1.01
    report = audit_modules(port, original, args)
    (culprit,) = report.culprits
    assert (culprit.module, culprit.source) == ("1.mix", line_of(Attention.forward, "self.scale"))
    assert (culprit.original_module, culprit.original_source) == (
        "1",
        line_of(Layer.forward, "sqrt"),
    )
    assert json.loads(report.to_json())["culprits"][0]["cause"] == "code"
    assert culprit.original_source in report.to_html()
    result = reproduce(*report.write_reproducers(tmp_path))
    assert (result.returncode, result.stderr, "shows" in result.stdout) == (1, "", True)


def _set(weight, value):
    weight.data.copy_(value.clone())


KEYS = slice(WIDTH, 2 * WIDTH)
WEIGHT_FAULTS = {
    "transposed": (lambda x: _set(x[1].mix.out.weight, x[1].mix.out.weight.T), "1.mix.out"),
    "permuted": (lambda x: _set(x[1].mix.out.weight, x[1].mix.out.weight.roll(8, 1)), "1.mix.out"),
    "initial": (lambda x: x[1].mix.out.reset_parameters(), "1.mix.out"),
    "misplaced": (lambda x: _set(x[1].mix.out.weight, x[2].mix.out.weight), "1.mix.out"),
    "initial norm": (lambda x: x[1].after.reset_parameters(), "1.after"),
    "initial fused": (lambda x: x[1].mix.qkv.reset_parameters(), "1.mix.qkv"),
    "transposed part": (
        lambda x: _set(x[1].mix.qkv.weight[KEYS], x[1].mix.qkv.weight[KEYS].T),
        "1.mix.qkv",
    ),
    "misplaced part": (
        lambda x: _set(x[1].mix.qkv.weight[KEYS], x[0].mix.qkv.weight[KEYS]),
        "1.mix.qkv",
    ),
}


@pytest.mark.parametrize("fault", WEIGHT_FAULTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_weight_is_told_from_wrong_code(fault, dtype):
    port, original, args = transformer()
    plant, module = WEIGHT_FAULTS[fault]
    plant(port)
    report = audit_modules(port.to(dtype), original, args)
    assert causes(report) == [(module, f"weight_{fault.split()[0]}")]
    assert f"'{module}.weight'" in report.culprits[0].message


def test_a_wrong_part_of_the_originals_fused_weight():
    fused, plain, args = transformer()
    _set(plain[1].key.weight, plain[1].key.weight.T)
    assert causes(audit_modules(plain, fused, args)) == [("1.key", "weight_transposed")]


def test_all_faults_show_in_one_run():
    port, original, args = transformer()
    port[0].after.eps, port[2].mix.scale = 1e-3, 1.0
    port[1].mix.out.reset_parameters()
    expected = [("0.after", "code"), ("1.mix.out", "weight_initial"), ("2.mix", "code")]
    assert causes(audit_modules(port, original, args)) == expected


def test_a_row_that_the_inputs_do_not_reach():
    original = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))
    port = copy.deepcopy(original)
    port[0].weight.data[9] = 0
    assert causes(audit_modules(port, original, torch.arange(5))) == [("0", "weight")]


def test_folded_batch_norm():
    original, args = convolutions()
    port = folded(original)
    assert audit_modules(port, original, args).verdict == "clean"
    port[3].reset_parameters()
    assert causes(audit_modules(port, original, args)) == [("3", "weight_initial")]
    original[4].eps, wrong = 1e-2, folded(original)
    (culprit,) = audit_modules(wrong, original, args).culprits
    assert (culprit.module, culprit.original_module) == ("3", "4")


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize("backward", [False, True])
def test_a_layer_left_in_training_mode(layer, backward):
    training, ready = Around(layer()), Around(layer())
    training.block[0].train()
    for sides in ((training, ready), (ready, training)):
        (culprit,) = audit_modules(*sides, rows(), backward=backward).culprits
        place = culprit.module if sides[0] is training else culprit.original_module
        assert (place, culprit.cause) == ("block.0", "training_mode")
    assert not audit_modules(training, copy.deepcopy(training), rows()).culprits


def quantised_dynamically(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def on_levels(model, bits=8):
    model, top = copy.deepcopy(model), 2 ** (bits - 1) - 1
    for weight in (x.data for x in model.parameters() if x.ndim > 1):
        scale = weight.abs().amax(1, keepdim=True) / top
        weight.copy_((weight / scale).round() * scale)
    return model


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x)


NARROW = {
    "bfloat16": lambda x: copy.deepcopy(x).bfloat16(),
    "float16": lambda x: copy.deepcopy(x).half(),
    "rounded weights": lambda x: copy.deepcopy(x).bfloat16().float(),
    "autocast": Autocast,
    "dynamic int8": quantised_dynamically,
    "int8 weights": on_levels,
    "int4 weights": lambda x: on_levels(x, 4),
}


@pytest.mark.parametrize("narrow", NARROW)
def test_a_narrow_copy_has_losses_and_a_fault_in_it_is_still_named(narrow):
    port, original, args = transformer()
    report = audit_modules(NARROW[narrow](port), original, args)
    assert (report.verdict, report.culprits) == ("clean", [])
    impacts = [x.impact for x in report.conversion.losses if x.impact is not None]
    assert impacts == sorted(impacts, reverse=True) != []
    assert not audit_modules(NARROW[narrow](port), original, args, max_error=1e-5).ok
    _set(port[1].mix.out.weight, port[1].mix.out.weight.T)
    (culprit,) = audit_modules(NARROW[narrow](port), original, args).culprits
    assert culprit.module.endswith("1.mix.out")


def test_an_original_may_be_the_narrow_one():
    port, original, args = transformer()
    assert audit_modules(port, original.bfloat16(), args).verdict == "clean"


@pytest.mark.filterwarnings("ignore")
def test_static_quantisation():
    quantization, (original, args) = torch.ao.quantization, convolutions()

    def quantised(model):
        model = quantization.QuantWrapper(model)
        model.qconfig = quantization.get_default_qconfig("x86")
        quantization.prepare(model.eval(), inplace=True)(*args)
        return quantization.convert(model)

    report = audit_modules(quantised(port := folded(original)), original, args)
    assert (report.verdict, bool(report.conversion.losses)) == ("clean", True)
    port = folded(original)
    port[3].weight.data = port[3].weight.data.flip(2)
    assert blamed(audit_modules(quantised(port), original, args)) == [("port", "module.3")]


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sin()


def detached(x):
    y = x.sin()
    return y.detach()


def without_grad(x):
    with torch.no_grad():
        y = x.sin()
        return y + 0


def half_detached(x):
    y = x.detach()
    return x + y.sin()


@pytest.mark.parametrize(
    ("wrong", "right", "line", "cause"),
    [
        (detached, torch.sin, line_of(detached, "y.detach"), "gradient_cut"),
        (without_grad, torch.sin, line_of(without_grad, "sin"), "gradient_cut"),
        (half_detached, lambda x: x + x.sin(), line_of(half_detached, "x.detach"), "gradient_cut"),
        (WrongSlope.apply, torch.sin, line_of(WrongSlope.backward, "return"), "code"),
    ],
)
def test_a_fault_that_shows_only_in_gradients(wrong, right, line, cause):
    sides = Around(torch.cos, wrong, torch.exp), Around(torch.cos, right, torch.exp)
    assert audit_modules(*sides, rows()).verdict == "clean"
    (culprit,) = audit_modules(*sides, rows(), backward=True).culprits
    assert (culprit.module, culprit.source, culprit.cause) == ("block.1", line, cause)


def test_a_detach_that_changes_no_gradient_is_no_cut():
    def softmax(x):
        e = (x - x.amax(1, keepdim=True).detach()).exp()
        return e / e.sum(1, keepdim=True)

    sides = Around(softmax), Around(lambda x: x.softmax(1))
    assert audit_modules(*sides, rows(), backward=True).verdict == "clean"
    sides[0].last.requires_grad_(False)
    assert causes(audit_modules(*sides, rows(), backward=True)) == [("last", "gradient_cut")]


def through_numpy(function):
    return lambda x: torch.from_numpy(function(x.detach().numpy()))


def through_pointers(function):
    """As a Triton kernel is launched."""

    def launch(x):
        out = torch.empty_like(x := x.contiguous())
        a, b = ((ctypes.c_float * x.numel()).from_address(y.data_ptr()) for y in (x, out))
        np.asarray(b)[:] = function(np.asarray(a))
        return out

    return launch


@pytest.mark.parametrize("kernel", [through_numpy, through_pointers])
def test_a_kernel_that_pytorch_does_not_see(kernel):
    original = Around(torch.sin, torch.exp)
    assert audit_modules(Around(kernel(np.sin), torch.exp), original, rows()).verdict == "clean"
    assert blamed(audit_modules(Around(kernel(np.tanh), torch.exp), original, rows())) == GUILTY
    # Behind a fault it got wrong inputs, so nothing is known of it.
    report = audit_modules(Around(torch.cos, kernel(np.exp)), original, rows())
    assert blamed(report) == GUILTY
    assert "code outside PyTorch" in [x.op_type for x in report.unchecked]


def test_what_only_the_untouched_module_does_is_not_clean():
    def backend(graph, _):
        return lambda *inputs: [x * 1.01 for x in graph(*inputs)]

    port = torch.compile(Around(torch.sin), backend=backend)
    assert audit_modules(port, Around(torch.sin), rows()).verdict == "unexplained"


def test_a_port_that_fails_or_lacks_an_output():
    def broken(x):
        return x.view(5, -1, 7)

    (culprit,) = audit_modules(Around(broken), Around(torch.sin), rows()).culprits
    assert (culprit.module, culprit.source, culprit.cause) == (
        "block.0",
        line_of(broken, "view"),
        "failure",
    )
    both = Doing(lambda x: (x.sin(), x.cos()))
    (culprit,) = audit_modules(Doing(lambda x: (x.cos(),)), both, rows()).culprits
    assert (culprit.cause, "'output.0'" in culprit.message) == ("missing_output", True)
    assert audit_modules(both, Doing(torch.cos), rows()).verdict == "incomplete"


FUNCTIONS = [
    torch.sin,
    torch.exp,
    F.gelu,
    F.softplus,
    lambda x: x.softmax(1),
    lambda x: x.roll(1, 1),
]


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.sampled_from(FUNCTIONS)] * 2), min_size=1, max_size=4))
def test_exactly_the_blocks_that_differ_are_named(pairs):
    port, original = (Around(*side) for side in zip(*pairs, strict=True))
    expected = [("port", f"block.{at}") for at, (a, b) in enumerate(pairs) if a is not b]
    assert blamed(audit_modules(port, original, rows())) == expected


def test_bad_arguments():
    with pytest.raises(TypeError, match="original is a str"):
        audit_modules(Around(), "model", rows())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        audit_modules(Around(), Around(), torch.ones(2, 3))


def test_a_residual_branch_that_gives_zeros():
    port, original, args = transformer()
    port[1].mix.out.weight.data.zero_(), port[1].mix.out.bias.data.zero_()
    assert causes(audit_modules(port, original, args)) == [("1.mix.out", "weight_initial")]
    original[1].dense.load_state_dict(port[1].mix.out.state_dict())
    assert audit_modules(port, original, args).verdict == "clean"


class Caching(nn.Module):
    def __init__(self, name, slot):
        super().__init__()
        self.name, self.slot = name, slot
        self.register_buffer(name, torch.zeros(4, 6, 8))

    def forward(self, x):
        getattr(self, self.name)[self.slot] = y = x.sin()
        return y


@pytest.mark.parametrize("name", ["cache", "renamed"])
def test_state_that_only_later_calls_would_show(name):
    original = Around(Caching("cache", 1))
    assert audit_modules(Around(Caching(name, 1)), original, rows()).verdict == "clean"
    assert blamed(audit_modules(Around(Caching(name, 2)), original, rows())) == GUILTY
    assert audit_modules(Around(torch.sin), original, rows()).verdict == "incomplete"


def test_a_port_that_overwrites_its_argument():
    sides = (nn.Sequential(nn.ReLU(inplace), nn.Tanh()) for inplace in (True, False))
    assert blamed(audit_modules(*sides, rows())) == [("port", "0")]


@pytest.mark.parametrize(
    "plain", [lambda x: x.sum().item(), torch.Tensor.tolist, torch.Tensor.numpy]
)
def test_results_that_are_no_tensors(plain):
    right, wrong = (lambda x, f=f: (x * 2, plain(f(x))) for f in (torch.sin, torch.cos))
    assert audit_modules(right, right, rows()).verdict == "clean"
    assert audit_modules(wrong, right, rows()).verdict == "unexplained"


def test_pytorchs_own_layers_in_other_types():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    lstm, padding = nn.LSTM(8, 8).eval(), {"src_key_padding_mask": torch.arange(5).expand(2, 5) > 3}
    assert audit_modules(encoder, encoder, rows(2, 5), kwargs=padding).verdict == "clean"
    assert audit_modules(copy.deepcopy(encoder).bfloat16(), encoder, rows(2, 5), backward=True).ok
    assert audit_modules(copy.deepcopy(lstm).bfloat16(), lstm, rows(2, 5)).verdict == "clean"
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(wrapped := nn.Sequential(lstm))
    report = audit_modules(quantised, wrapped, rows(2, 5))
    assert (report.verdict, report.evidence) == ("incomplete", "outputs")
