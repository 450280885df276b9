"""How work reaches the device and is shared among programs, watched in Triton's interpreter."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from triton.runtime.interpreter import interpreter_builder

from leantensor.kernels import masked_formulas as formulas
from leantensor.kernels import segment_modes as modes
from leantensor.kernels import update_rules as rules
from leantensor.kernels.gpu import compare, masked, segment, update
from leantensor.kernels.gpu.masked_tiles import plan_tiles
from leantensor.kernels.summary import Rule

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("interpreter"),
]


def tiling_of(shape, mask_shape, axes):
    x, mask = (torch.empty(each, device="meta").expand(shape) for each in (shape, mask_shape))
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    slots = torch.empty(kept, device="meta").expand(shape)
    strides = [x.stride(), (0,) * len(shape), mask.stride(), x.stride(), slots.stride()]
    return plan_tiles(shape, axes, range(len(shape)), strides, 4)


def share_of_busy_lanes(shape, mask_shape, axes):
    sides = tiling_of(shape, mask_shape, axes)[:2]
    assert math.prod(side.lanes for side in sides) == 2048
    return math.prod(shape) / math.prod(side.tiles * side.lanes for side in sides)


@pytest.mark.parametrize("mask_shape", [(256, 4096, 1), (256, 1, 3), (256, 4096, 3)])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 2), (0, 1, 2)])
def test_a_short_last_axis_leaves_tiles_full(mask_shape, axes):
    assert share_of_busy_lanes((256, 4096, 3), mask_shape, axes) >= 0.75


@given(st.lists(st.tuples(st.sampled_from([2, 3, 5, 8, 100]), *[st.booleans()] * 2), max_size=4))
def test_no_layout_of_a_large_tensor_leaves_tiles_nearly_empty(inner):
    for is_reduced in (False, True):
        sizes, masked_along, reduced = zip((2**16, True, is_reduced), *inner, strict=True)
        mask_shape = [size if x else 1 for size, x in zip(sizes, masked_along, strict=True)]
        axes = [axis for axis, x in enumerate(reduced) if x]
        assert share_of_busy_lanes(sizes, mask_shape, axes) >= 0.2


def sum_segments(table, indices, offsets):
    out, failed = table.new_empty(len(offsets) - 1, table.shape[1]), torch.zeros(1).int()
    entries = modes.DeviceEntries(indices, offsets, len(indices))
    segment.reduce_segments(out, table, entries, modes.SUM, failed)
    assert not failed
    return out


def zipf_backward(entries, rows, width):
    """A table's gradient has a segment for each row, as long as the row is popular."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor(np.random.default_rng(0).zipf(1.5, entries) % rows).sort().values
    bags = torch.randint(50, ids.shape, generator=generator)
    grad = torch.randn(50, width, generator=generator)
    expected = torch.zeros(rows, width).double().index_add_(0, ids, grad[bags].double())
    return (grad, bags, torch.searchsorted(ids, torch.arange(rows + 1))), expected.float()


def test_skewed_ids_keep_every_program_short(monkeypatch):
    turns, combine, launch = Counter(), segment._combine, segment.launch
    stages = []

    def counted_combine(*arguments):
        turns[stages[-1], interpreter_builder.grid_idx] += 1
        return combine(*arguments)

    def noted_launch(*arguments, **constants):
        stages.append(constants["STAGE"])
        launch(*arguments, **constants)

    monkeypatch.setattr(segment, "_combine", counted_combine)
    monkeypatch.setattr(segment, "launch", noted_launch)
    arguments, expected = zipf_backward(2500, 2500, 32)
    torch.testing.assert_close(sum_segments(*arguments), expected, rtol=1e-5, atol=1e-4)
    assert arguments[2].diff().max() > 900
    assert 0 < max(turns.values()) <= 32


@pytest.mark.parametrize("leftover", [-1, 1, 2, 2**40])
def test_sums_do_not_depend_on_what_scratch_memory_held(monkeypatch, leftover):
    arguments, _ = zipf_backward(700, 4, 2)
    expected = sum_segments(*arguments)
    monkeypatch.setattr(
        torch.Tensor,
        "new_empty",
        lambda x, *size, **options: x.new_zeros(*size, **options) + leftover,
    )
    assert torch.equal(sum_segments(*arguments), expected)


@pytest.mark.parametrize("size", [2**31 - 5, 2**31 + 5])
def test_the_last_tile_of_an_axis_near_the_end_of_32_bits(monkeypatch, size):
    launch = masked.launch

    def launch_last(kernel, programs, *arguments, **constants):
        def set_last(*_):
            interpreter_builder.grid_idx = (programs - 1, 0, 0)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_last)
        launch(kernel, 1, *arguments, **constants)

    monkeypatch.setattr(masked, "launch", launch_last)
    monkeypatch.setattr(masked, "_ENOUGH_PROGRAMS", size)
    out = torch.empty(size + 1, dtype=torch.float16)  # its other pages are never touched
    out[-6:] = 0
    x, mask = torch.full((1,), 7.0).half(), torch.ones(1, dtype=torch.bool)
    masked.sweep(formulas.COPY, (size,), (0,), mask, x, out=out[:size], work=torch.float32)
    assert out[-6:].tolist() == [7] * 5 + [0]


class RefuseHostData(TorchDispatchMode):
    """On a device, a tensor made from Python numbers is a copy that a graph cannot capture."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten.lift_fresh.default, "a tensor is made on the host"
        return function(*arguments, **options or {})


def descend(parameter, lr):
    gradient, coefficients = torch.ones_like(parameter), rules.Coefficients(lr=lr)
    return update.prepare_update(rules.SGD, coefficients, parameter, [], gradient, None, False)


def test_no_scalar_is_copied_from_the_host():
    x, mask, out = torch.ones(3), torch.tensor([True, False, True]), torch.empty(3)
    with RefuseHostData():
        with pytest.raises(AssertionError, match="made on the host"):
            out[0] = 1.0
        masked.sweep(formulas.AFFINE, (3,), (0,), mask, x, None, [0.5, 4, 1], out=out, fill=-2)
        descend(x, 0.25)()
        compare.summarise(x, out, Rule(0.1, 0.1), mismatches_only=False)
    assert (out.tolist(), x.tolist()) == ([3, -2, 3], [0.75] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lr", [0.1, -1 / 3, 0.0, 5e-324, 1e-40, 1e300, math.inf, math.nan])
def test_a_coefficient_arrives_with_every_bit(dtype, lr):
    descend(parameter := torch.zeros(1, dtype=dtype), lr)()
    expected = -torch.tensor([lr], dtype=torch.float64).to(dtype)
    torch.testing.assert_close(parameter, expected, rtol=0, atol=0, equal_nan=True)


def test_a_coefficient_in_a_tensor_is_read_at_each_launch():
    parameter, lr = torch.zeros(2), torch.tensor(0.5, dtype=torch.float64)
    step = descend(parameter, lr)
    step()
    lr.fill_(2)
    step()
    assert parameter.tolist() == [-2.5, -2.5]
