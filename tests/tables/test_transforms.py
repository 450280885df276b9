"""`torch.func` and forward mode give what a loop of ordinary backward passes gives."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch.func import functional_call, grad, vmap

import leantensor as lt
from leantensor.dispatch import sparsity_warning
from leantensor.torch import nn
from tests.masked.test_torch import FUNCTIONS, leaves, with_gradients

OFFSETS = torch.tensor([0, 2, 2, 5])


class Model(torch.nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.rows = nn.Embedding(9, 4, padding_idx=0, sparse=sparse)
        self.bags = torch.nn.ModuleList(
            nn.EmbeddingBag(9, 4, mode=x, sparse=sparse) for x in ("sum", "sqrt_n", "max")
        )
        self.many = nn.EmbeddingBagCollection([9, 12, 9], [4, 2, 4], sparse=sparse)
        self.shared = nn.EmbeddingBagCollection([9], 4, features={"a": 0, "b": 0})
        self.norms = torch.nn.ModuleList(
            [
                nn.MaskedBatchNorm1d(4, track_running_stats=False),
                nn.MaskedBatchNorm1d(4).eval(),
                nn.MaskedGroupNorm(2, 4),
                nn.MaskedInstanceNorm1d(4, affine=True),
                nn.MaskedAvgPool1d(),
                nn.MaskedMaxPool1d(),
            ]
        )

    def forward(self, ids, lengths, offsets=OFFSETS):
        steps = self.rows(ids).transpose(1, 2)
        parts = [norm(steps, lengths=lengths) for norm in self.norms]
        parts += [self.bags[0](ids, None, ids.double()), self.many(ids.expand(3, -1, -1))]
        parts += self.shared({"a": ids, "b": ids.flip(0)}).values()
        parts += [bag(ids.reshape(-1), offsets) for bag in self.bags]
        return sum((x + 0.3).sin().sum() for x in parts)


def prepared(sparse=False):
    torch.manual_seed(0)
    model = Model(sparse).double()
    weights = {name: x.detach() for name, x in model.named_parameters()}
    batch = torch.randint(9, (3, 2, 4)), torch.tensor([[4, 2], [0, 3], [3, 4]])
    return model, weights, grad(lambda x, *given: functional_call(model, x, given)), batch


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_for_each_sample(sparse):
    sparsity_warning._warned.clear()
    model, weights, gradient, batch = prepared(sparse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        together = vmap(gradient, (None, 0, 0))(weights, *batch)
        alone = gradient(weights, batch[0][2], batch[1][2])
    assert [str(x.message)[:39] for x in caught if x.category is UserWarning] == sparse * [
        "sparse=True is ignored under torch.func"
    ]
    for number, item in enumerate(zip(*batch, strict=True)):
        model.zero_grad()
        model(*item).backward()
        expected = {name: x.grad.to_dense() for name, x in model.named_parameters()}
        lt.assert_close({name: x[number] for name, x in together.items()}, expected)
    lt.assert_close(alone, expected)


def test_vmap_alone_keeps_gradients_sparse():
    model, _, _, batch = prepared(sparse=True)
    mapped = vmap(model)(*batch)
    lt.assert_close(mapped, torch.stack(list(map(model, *batch))))
    mapped.sum().backward()
    assert model.rows.weight.grad.is_sparse


def test_bad_values_are_still_refused():
    _, weights, gradient, (ids, lengths) = prepared()
    each = vmap(gradient, (None, 0, 0, None))
    with pytest.raises(ValueError, match=r"offsets\[2\] is 1"):
        each(weights, ids, lengths, torch.tensor([0, 2, 1]))
    with pytest.raises(ValueError, match=r"lengths\[0, 0\] is 5"):
        each(weights, ids, lengths + 1, OFFSETS)
    ids[2, 1, 3] = -1
    with pytest.raises(IndexError, match="is -1"):
        each(weights, ids, lengths, OFFSETS)


def test_compiled_transforms():
    bag, ids = nn.EmbeddingBag(9, 4, sparse=True), torch.randint(9, (3, 2, 4))
    each = vmap(grad(lambda x, i: functional_call(bag, {"weight": x}, i).sin().sum()), (None, 0))
    compiled = torch.compile(each, backend="aot_eager", fullgraph=True)
    expected = [torch.autograd.grad(bag(x).sin().sum(), bag.weight)[0].to_dense() for x in ids]
    lt.assert_close(compiled(bag.weight.detach(), ids), torch.stack(expected))


def test_the_modules_do_not_import_the_compiler():
    script = "import sys, leantensor.torch.nn; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_masked_functions_backward_and_forward(name):
    x, w = leaves()
    _, *expected = with_gradients(FUNCTIONS[name], x, w)
    for derivative in (grad, torch.func.jacfwd):
        found = derivative(lambda *given: FUNCTIONS[name](*given).sin().sum(), (0, 1))(x, w)
        lt.assert_close(found, expected)
