"""`rounding="stochastic"` gives a neighbour of the float32 result, and that result on average."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.dispatch.torch_front_end import TORCH
from leantensor.kernels.cpu.base.launch import events
from leantensor.kernels.stochastic_rounding import rounded
from leantensor.optim._operands import NUMPY
from leantensor.torch import nn, optim

DTYPES = [torch.bfloat16, torch.float16]


@settings(max_examples=100)
@given(st.floats(width=32), st.sampled_from([ml_dtypes.bfloat16, np.float16]))
def test_over_all_noise_the_mean_is_the_value(value, dtype):
    noise = (np.arange(2**16, dtype=np.uint32) << 16).view(np.int32)
    with np.errstate(all="ignore"):
        found = rounded(np.full(2**16, value, np.float32), noise, np.dtype(dtype).name, NUMPY.bits)
        if not abs(value) <= float(ml_dtypes.finfo(dtype).max):
            assert not (abs(found) < float(ml_dtypes.finfo(dtype).max)).any()
            assert (np.isnan(found) == np.isnan(value)).all()
            return
    low, high = found.min(), found.max()
    assert np.isin(found, [low, high]).all()
    assert np.nextafter(dtype(low), dtype(high)).astype(np.float32) == high
    assert abs(found.mean(dtype=np.float64) - value) <= (
        float(high) - float(low)
    ) / 2**13 + 2**-38 * (dtype is np.float16)
    assert (np.signbit(found) == np.signbit(value)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("walk", ["dense", "all rows", "given rows"])
def test_small_steps_add_up_in_every_column(engine, dtype, walk):
    height, steps = 64 if engine == "kernel" else 8, 16
    table = torch.ones(height, 16 + 4 + 3, dtype=dtype)  # a vector, a short one and single lanes
    table[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    rate = torch.finfo(dtype).eps / 16  # an eighth of the way to the number below 1
    decay = 1e-30 * (walk == "all rows")
    optimiser = optim.SGD([table], rate, weight_decay=decay, rounding="stochastic")
    table.grad = torch.ones_like(table)
    table.grad[:2] = 0
    table.grad = table.grad if walk == "dense" else table.grad.to_sparse(1)
    events.clear()
    for _ in range(steps):
        optimiser.step()
    assert events["update_rows", walk] == steps * (engine == "kernel")
    assert table[0, 0].isnan()
    assert (table[1] == 1).all()
    moves = (1 - table[2:].double()) / (8 * rate)  # binomial, if the noise is independent
    mean, variance = steps / 8, steps / 8 * 7 / 8
    assert abs(moves.mean() - mean) < 4 * (variance / moves.numel()) ** 0.5
    assert (abs(moves.mean(0) - mean) < 4.5 * (variance / len(moves)) ** 0.5).all()
    assert 0.6 < moves.var() / variance < 1.4


def run(name, steps, state=None, start=None, **options):
    torch.manual_seed(0)
    tables = [torch.randn(3000, 48).bfloat16() for _ in range(2)] if start is None else start
    optimiser = getattr(optim, name)(tables, **options)
    if state:
        optimiser.load_state_dict(state)
    for step in steps:
        gradient = torch.randn(3000, 48, generator=torch.manual_seed(step)).bfloat16()
        gradient = gradient.to(tables[0].dtype)
        tables[0].grad = gradient
        tables[1].grad = TORCH.sparse_rows(torch.arange(3000), gradient, gradient.shape)
        optimiser.step()
    return tables, optimiser.state_dict()


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.5, "dampening": 0.5}), ("AdamW", {})]
)
def test_same_bits_on_any_threads_and_after_resuming(name, options, threads):
    threads(1)
    expected, _ = run(name, range(4), rounding="stochastic", **options)
    threads(2)
    events.clear()
    tables, state = run(name, range(2), rounding="stochastic", **options)
    assert events["update_rows", "serial"] == 0
    assert state["leantensor_format"] == 2
    tables, _ = run(name, range(2, 4), copy.deepcopy(state), tables)
    assert all(map(torch.equal, tables, expected))
    exact, _ = run(name, range(1), start=[x.float() for x in run(name, [])[0]], **options)
    once, _ = run(name, range(1), rounding="stochastic", **options)
    lt.assert_close([x.float() for x in once], exact, rtol=2**-7, atol=1e-30)


def test_parameters_differ_but_ndarrays_and_pieces_do_not():
    many = nn.EmbeddingBagCollection([30, 20], 8, dtype=torch.bfloat16).requires_grad_(False)
    tensors = [many.stacks[0].weight.fill_(1), *torch.ones(2, 50, 8).bfloat16()]
    array, gradient = np.ones((50, 8), ml_dtypes.bfloat16), torch.ones(50, 8).bfloat16()
    for tensor in tensors:
        tensor.grad = gradient.to_sparse(1)
    optim.SGD(tensors[1:], rounding="stochastic").step()
    cut = {"params": tensors[:1], "table_options": {1: {"lazy": True}}}
    optim.SGD([cut], rounding="stochastic").step()
    slices = lt.IndexedSlices(np.ones_like(array), np.arange(50), (50, 8))
    lt.optim.SGD([array], rounding="stochastic").step([slices])
    assert tensors[0].tolist() == tensors[1].tolist() == array.tolist() != tensors[2].tolist()


@pytest.mark.parametrize("shape", [(), (70,), (5, 7, 9)])
def test_any_rank_and_strides(shape):
    """Reversed axes with rows fit no kernel, so the last shape goes through NumPy's operations."""
    arrays = [np.ones(shape[::-1], x).T for x in (np.float16, np.float32)]
    for array in arrays:
        lt.optim.RowwiseAdagrad([array], 0.01, rounding="stochastic").step([np.ones(shape, "f2")])
    assert (abs(arrays[0] - arrays[1]) < 2**-11).all()
    assert len(np.unique(arrays[0])) == min(2, arrays[0].size)


def test_wider_parameters_are_untouched_and_other_words_are_refused():
    table = torch.ones(40)
    table.grad = torch.ones(40)
    (optimiser := optim.SGD([table], 2**-20, rounding="stochastic")).step()
    assert (table == 1 - 2**-20).all()
    assert not optimiser.state
    for call in (
        lambda: optim.Adam([table], rounding="up"),
        lambda: optim.Adam([{"params": [table], "rounding": "up"}]),
        lambda: lt.optim.Adam([np.ones(2)], rounding="up"),
    ):
        with pytest.raises(ValueError, match="rounding is 'up'; it must be 'nearest' or"):
            call()


def test_a_bfloat16_table_learns_as_float32_does():
    losses = []
    for dtype, rounding in [
        (torch.float32, "nearest"),
        *((DTYPES[0], x) for x in ("stochastic", "nearest")),
    ]:
        torch.manual_seed(0)
        start, target = torch.randn(2, 200, 32).bfloat16()
        table = nn.Embedding.from_pretrained(start.to(dtype), freeze=False, sparse=True)
        optimiser = optim.AdamW(table.parameters(), lazy=True, rounding=rounding)
        for _ in range(300):
            optimiser.zero_grad()
            (loss := (table(torch.arange(200)).float() - target).square().mean()).backward()
            optimiser.step()
        losses.append(loss.item())
    assert abs(losses[1] / losses[0] - 1) < 0.01
    assert losses[2] / losses[0] > 1.1
