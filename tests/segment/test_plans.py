"""A call that follows a plan must behave as the first one did, whatever has changed since."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import leantensor as lt
from leantensor.kernels.cpu import addresses
from leantensor.kernels.cpu.base.launch import events
from leantensor.segment import bags, plans
from leantensor.torch import nn, optim

F = torch.nn.functional


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})


def drawn(count=12, width=4, rows=9):
    torch.manual_seed(count)
    table = torch.randn(rows, width, requires_grad=True)
    return torch.randint(rows, (count,)), table, torch.tensor([0, count // 3, count // 2])


def planned(**options):
    arguments = drawn()
    lt.embedding_bag(*arguments, **options).sum().backward()
    return drawn()


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.detach().numpy()])
def test_the_validator_runs_once_for_calls_of_any_length(monkeypatch, convert):
    seen = []
    monkeypatch.setattr(bags, "check_data", lambda *given: seen.append(given))
    for count, rows in ((12, 9), (1, 3), (5000, 70), (70_000, 2)):
        arguments = drawn(count, rows=rows)
        got = lt.embedding_bag(*map(convert, arguments))
        expected = F.embedding_bag(arguments[0], arguments[1].double(), arguments[2])
        torch.testing.assert_close(torch.as_tensor(got), expected.float())
    assert len(seen) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda ids, table, offsets: (ids.int(), table, offsets.int()),
        lambda ids, table, offsets: (ids.repeat_interleave(2)[::2], table, offsets),
        lambda ids, table, offsets: (ids, table.double(), offsets),
        lambda ids, table, offsets: (ids, table[:, :3], offsets),
        lambda ids, table, offsets: (ids, table.T.contiguous().T, offsets),
        lambda ids, table, offsets: (ids, torch._neg_view(table), offsets),
        lambda ids, table, offsets: (ids, table.detach(), offsets),
        lambda ids, table, offsets: (ids[:0], table, offsets * 0),
        lambda ids, table, offsets: (ids[5:], table.repeat(2, 1)[9:], offsets),
        lambda ids, table, offsets: (offsets, table, offsets * 0),
    ],
)
def test_other_arrays_do_not_take_the_plan_for_theirs(change):
    arguments = change(*planned())
    got = lt.embedding_bag(*arguments)
    expected = F.embedding_bag(arguments[0], arguments[1].clone(), arguments[2])
    torch.testing.assert_close(got, expected)
    assert got.requires_grad == expected.requires_grad


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("left", [0, 8])
def test_a_freed_or_shrunk_tensor_is_refused(position, left):
    arguments = planned()
    arguments[position].untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="freed or shrunk"):
        lt.embedding_bag(*arguments)


def test_a_shrunk_upstream_gradient_is_refused():
    out, upstream = lt.embedding_bag(*planned()), torch.ones(3, 4)
    upstream.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="freed or shrunk"):
        out.grad_fn.apply(upstream)


def test_bad_values_and_lengths_still_get_their_errors():
    ids, table, offsets = planned(padding_idx=1, per_sample_weights=torch.ones(12))

    def call(ids=ids, offsets=offsets, padding=1, count=12):
        weights = torch.ones(count)
        lt.embedding_bag(ids, table, offsets, padding_idx=padding, per_sample_weights=weights)

    for bad, text in (
        ({"ids": ids + 9}, r"input\[0\] is"),
        ({"offsets": offsets + 1}, r"offsets\[0\] is 1"),
        ({"offsets": offsets * 9}, r"offsets\[1\] is 36"),
        ({"padding": 9}, "padding_idx is 9"),
        ({"padding": 2**70}, "padding_idx is"),
        ({"padding": 1.0}, "padding_idx"),
        ({"count": 11}, "per_sample_weights has shape"),
    ):
        with pytest.raises((ValueError, IndexError, TypeError), match=text):
            call(**bad)
    values, segments = torch.ones(5), torch.arange(5)
    lt.segment_sum(values, segments, 5)
    with pytest.raises(ValueError, match="they must match"):
        lt.segment_sum(values, segments[:4], 5)
    with pytest.raises(ValueError, match=r"segment_ids\[4\] is 4"):
        lt.segment_sum(values, segments, 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", [planned, drawn])
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda f, given: make_fx(f)(*given),
        lambda f, given: make_fx(f, pre_dispatch=True)(*given),
    ],
)
def test_a_trace_sees_a_call_with_or_without_a_plan(trace, start):
    ids, table, offsets = start()
    traced = trace(lambda *given: lt.embedding_bag(*given), (ids, table, offsets))
    other = (8 - ids, table * 2, offsets)
    torch.testing.assert_close(traced(*other), F.embedding_bag(*other))


def test_transforms_and_default_devices_with_a_plan():
    ids, table, offsets = planned()
    expected = F.embedding_bag(ids, table, offsets)
    scaled = torch.vmap(lambda x: x * lt.embedding_bag(ids, table, offsets))(torch.ones(2))
    torch.testing.assert_close(scaled[1], expected)
    with torch.device("meta"):
        got = lt.embedding_bag(ids, table, offsets, sparse=True)
        (gradient,) = torch.autograd.grad(got.sum(), table)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradient.to_dense(), torch.autograd.grad(expected.sum(), table)[0])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("count", "width"), [(12, 4), (4096, 4), (4097, 4), (3000, 200)])
def test_gradients_sorted_early_or_late_alone_or_on_threads(sparse, count, width):
    ids, table, _ = drawn(count, width, rows=500)
    offsets, upstream = torch.arange(0, count, 2), torch.randn((count + 1) // 2, width)
    (expected,) = torch.autograd.grad(F.embedding_bag(ids, table, offsets), table, upstream)
    events.clear()
    out = lt.embedding_bag(ids, table, offsets, sparse=sparse)
    for _ in range(2):
        (got,) = torch.autograd.grad(out, table, upstream, retain_graph=True)
        torch.testing.assert_close(got.to_dense(), expected)
    assert events["_transpose", "serial"] == 2 * (count > 4096)
    assert events["_reduce", "serial"] == 3 * (width == 4)
    (with_history,) = torch.autograd.grad(out, table, upstream, create_graph=True)
    torch.testing.assert_close(with_history.to_dense(), expected)


def test_changing_the_ids_afterwards_does_not_change_the_gradient():
    ids, table, offsets = planned()
    out, expected = lt.embedding_bag(ids, table, offsets), F.embedding_bag(ids, table, offsets)
    expected = torch.autograd.grad(expected.sum(), table)
    ids.fill_(10**9)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), table), expected)


@given(
    st.sampled_from([1, 3, 15, 16, 17, 100]),
    st.sampled_from([(1,), (33,), (2, 3, 5), (90, 100)]),
    st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_a_lookup_copies_every_bit(width, shape, dtype):
    module = nn.Embedding(50, width, dtype=dtype).requires_grad_(False)
    module.weight[:2] = torch.tensor([[-0.0], [torch.nan]])
    ids = torch.randint(50, shape)
    events.clear()
    assert torch.equal(module(ids).view(torch.int16), module.weight[ids].view(torch.int16))
    assert {name for name, way in events if way not in ("compiled", "loaded")} <= {
        "_copy_rows", "_locate",
    }  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int8])
def test_a_frozen_table_may_have_any_dtype(dtype):
    table, ids = torch.eye(5).to(dtype), torch.tensor([[1, 2], [3, 0]])
    got = nn.Embedding.from_pretrained(table)(ids)
    assert torch.equal(got.view(torch.uint8), table.view(torch.uint8)[ids])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_checkpoint_may_be_recomputed_on_another_path(kind):
    module, ids = kind(5, 4), torch.tensor([[1, 2], [3, 0]])
    expected = torch.autograd.grad(module(ids).sin().sum(), module.weight)
    out = checkpoint(lambda x: module(x).sin(), ids, use_reentrant=False)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.autograd.grad(out.sum(), module.weight), expected)


def test_errors_that_come_before_reshaping_or_allocating():
    with pytest.raises(TypeError, match="grad must be a plain dense tensor"):
        lt.embedding_bag(*planned()).backward(torch.ones(3, 4).to_sparse())
    with pytest.raises(ValueError, match=r"segment_ids\[0\] is -1"):
        lt.segment_sum(torch.ones(4, 3), torch.tensor([-1, 0, 1, 2**39]))


def test_autocast_and_inference_mode_get_plans_of_their_own():
    ids, table, offsets = planned()
    expected = F.embedding_bag(ids, table, offsets)
    with torch.autocast("cpu"):
        assert torch.allclose(lt.embedding_bag(ids, table, offsets), expected)
    with torch.inference_mode():
        got = lt.embedding_bag(ids, table, offsets)
    assert got.is_inference()
    assert torch.allclose(got, expected)


def test_training_without_torchs_c_interface(monkeypatch):
    def trained():
        torch.manual_seed(0)
        module = nn.EmbeddingBag(9, 4, sparse=True)
        optimiser = optim.Adagrad(module.parameters())
        for _ in range(3):
            optimiser.zero_grad()
            module(torch.randint(9, (3, 2))).sum().backward()
            optimiser.step()
        return module.weight.detach().numpy()

    assert addresses.tensor_reader() is not None
    expected = trained()
    for module in (addresses, plans):
        monkeypatch.setattr(module, "tensor_reader", lambda: None)
    plans._plans.clear()
    np.testing.assert_array_equal(trained(), expected)
    assert not plans._plans
