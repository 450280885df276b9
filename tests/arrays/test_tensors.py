"""Every way into a kernel, with tensors whose memory is not what their shape says."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.torch import nn, optim

IDS, MASK = torch.tensor([[0, 63], [5, 5]]), torch.arange(64)[:, None] % 3 > 0


def stepped(gradient=None, parameter=None):
    parameter = torch.ones(64, 8) if parameter is None else parameter
    parameter.grad = torch.ones(64, 8) if gradient is None else gradient
    optim.Adagrad([parameter], initial_accumulator_value=1).step()
    return parameter


READERS = {
    "compare": lambda x: lt.compare(x, torch.ones(64, 8)).max_abs_diff,
    "assert_close": lambda x: lt.assert_close(x, x),
    "embedding_bag": lambda x: lt.embedding_bag(IDS, x),
    "weights": lambda x: lt.embedding_bag(
        IDS.repeat(32, 4), torch.ones(64, 2), mode="sum", per_sample_weights=x
    ),
    "segment_max": lambda x: lt.segment_max(x, torch.arange(64) // 8),
    "Embedding": lambda x: nn.Embedding.from_pretrained(x)(IDS),
    "masked data": lambda x: lt.masked.softmax(x, MASK, 0),
    "mask": lambda x: lt.masked.sum(torch.ones(64, 8), x),
    "operator": lambda x: (
        lt.masked.sum(torch.ones(1), None),
        torch.ops.leantensor.masked_reduce(x, MASK, [0], "sum"),
    ),
    "gradient": stepped,
    "sparse operand": lambda x: lt.SparseTensor([[0, 63]], np.float32([2]), (1, 64)) @ x,
}
WRITERS = {
    "parameter": lambda x: stepped(parameter=x),
    "out": lambda x: lt.masked.apply(torch.ones(64, 8), MASK, out=x),
}
USERS = READERS | WRITERS


@pytest.fixture(params=["cpu", "portable"])
def route(request, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_route", request.param)


@pytest.mark.parametrize("use", USERS)
@pytest.mark.parametrize(
    ("view", "left"),
    [
        (lambda x: x[:64, :8].clone(), 0),
        (lambda x: x[:64, :8].clone(), 64 * 8 * 4 - 1),
        (lambda x: x.view(-1)[8 : 8 + 64 * 8].view(64, 8), 64 * 8 * 4),
        (lambda x: x[:64, ::2], 64 * 8 * 4),
    ],
    ids=["freed", "a byte short", "offset", "strided"],
)
def test_a_freed_or_shrunk_tensor_is_refused(use, view, left, route):
    tensor = view(torch.ones(65, 16))
    tensor.untyped_storage().resize_(left)
    error = TypeError if use == "assert_close" else ValueError  # whatever it cannot compare
    with pytest.raises(error, match=f"freed or shrunk to {left}"):
        USERS[use](tensor)


def test_freed_ids_states_and_sparse_values_are_refused(route):
    def freed(tensor):
        tensor.untyped_storage().resize_(0)
        return tensor

    parameter = torch.ones(64, 8)
    parameter.grad = torch.ones(64, 8)
    optimiser = optim.Adagrad([parameter])
    optimiser.step()
    optimiser.state[parameter]["sum"] = freed(torch.ones(64, 8))
    rows = torch.ones(64, 8).to_sparse(1)
    freed(rows._values())
    for call in (
        lambda: lt.embedding_bag(freed(IDS.clone()), torch.ones(64, 8)),
        lambda: nn.Embedding(64, 8, max_norm=1)(freed(IDS.clone())),
        lambda: nn.MaskedAvgPool1d()(torch.ones(2, 2, 2), lengths=freed(torch.ones(2).int())),
        optimiser.step,
        lambda: stepped(rows),
        lambda: lt.IndexedSlices.from_torch(rows),
        lambda: lt.compare(rows, rows),
    ):
        with pytest.raises(ValueError, match="freed or shrunk"):
            call()


@pytest.mark.parametrize("use", READERS)
def test_zero_and_functional_tensors_are_read_as_their_values(use, route):
    read, values = READERS[use], torch.rand(64, 8, generator=torch.Generator().manual_seed(0))
    lt.assert_close(read(torch._efficientzerotensor(64, 8)), read(torch.zeros(64, 8)))
    lt.assert_close(read(torch._to_functional_tensor(values)), read(values))


def test_a_functional_view_is_read_after_its_base_has_changed():
    def check(x):
        view = x[1:]
        x.add_(1)
        assert lt.compare(view, np.float32([2, 2]))
        return x

    torch.func.functionalize(check)(torch.ones(3))


@pytest.mark.parametrize("use", ["compare", "gradient", "sparse operand", "parameter"])
def test_a_wrapper_subclass_is_refused(use, route):
    with pytest.raises(TypeError, match="is a TwoTensor, which has no memory of its own"):
        USERS[use](TwoTensor(torch.ones(64, 8), torch.ones(64, 8)))


@pytest.mark.parametrize("use", USERS)
def test_a_tensor_stays_resizable(use, route):
    tensor = torch.ones(64, 8)
    USERS[use](tensor)
    assert tensor.untyped_storage().resizable()


def test_ids_and_sparse_tensors_stay_resizable():
    ids, table = IDS.clone(), nn.EmbeddingBag(64, 8, sparse=True, max_norm=1)
    table(ids).sum().backward()
    optim.Adam(table.parameters()).step()
    rows = torch.ones(64, 8).to_sparse(1)
    lt.compare(rows, rows)
    stepped(rows)
    for tensor in (ids, table.weight, rows._values(), rows._indices()):
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize(
    "share",
    [
        lambda x: lt.IndexedSlices(x, [0, 1], (4, 2), copy=False).values,
        lambda x: lt.ops.real(x),
        lambda x: lt.optim.clip_grad_norm([x], 100)[0][0],
    ],
)
def test_a_result_that_shares_a_tensors_memory_keeps_it_alive(share):
    tensor = torch.ones(2, 2)
    shared = share(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    tensor.set_(torch.zeros(3))
    assert shared.tolist() == [[1, 1], [1, 1]]


def test_assert_close_inside_function_transforms(route):
    def loss(x):
        lt.assert_close(x * 2, x + x)
        lt.assert_close(x[0], torch.tensor(1.0))
        with pytest.raises(AssertionError, match="Mismatched elements: 3 / 3"):
            lt.assert_close(x * 2, x)
        return x.square().sum()

    assert torch.func.grad(loss)(torch.ones(3)).tolist() == [2, 2, 2]
    assert torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(torch.ones(3))[0] == 2
    with pytest.raises(TypeError, match="inside vmap"):
        torch.vmap(lambda x: lt.compare(x, x))(torch.ones(2, 3))
