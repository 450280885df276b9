"""MatMulNBits on weights that are large enough for the compiled kernel."""

import numpy as np
import pytest

from leantensor.kernels.cpu.base.launch import events
from leantensor.program.error_models import Call
from leantensor.program.manner import Manner, computing
from tests.graph.operators.microsoft.checking import check, fused, judged
from tests.graph.operators.nodes import normal

N = 301


def launches():
    return sum(count for (name, _), count in events.items() if name == "_dequantize")


def packed(levels, bits):
    levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
    fields = levels.reshape(len(levels), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


def product(rows, depth, block_size, bits, has_zeros):
    rng, blocks = np.random.default_rng(0), -(-depth // block_size)
    levels = rng.integers(0, 2**bits, (N, blocks * block_size))
    zeros = rng.integers(0, 2**bits, (N, blocks)) if has_zeros else 2 ** (bits - 1)
    scales = normal(N, blocks) / 2**bits
    weights = (levels.reshape(N, blocks, -1) - np.expand_dims(zeros, -1)) * scales[..., None]
    a = normal(rows, depth)
    inputs = [a, packed(levels, bits).reshape(N, blocks, -1), scales]
    inputs += [packed(zeros, bits)] if has_zeros else []
    attributes = {"K": depth, "N": N, "block_size": block_size, "bits": bits}
    return inputs, a @ weights.reshape(N, -1)[:, :depth].T, attributes


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("depth", "block_size", "bits"), [(240, 16, 4), (300, 64, 4), (224, 32, 2), (96, 32, 8)]
)
def test_the_kernel_gives_the_product_of_the_unpacked_weights(
    rows, depth, block_size, bits, has_zeros
):
    inputs, expected, attributes = product(rows, depth, block_size, bits, has_zeros)
    before = launches()
    check("MatMulNBits", inputs, [expected], **attributes)
    assert launches() > before


def test_one_row_is_still_summed_in_the_manner_asked_for():
    inputs, expected, attributes = product(1, 240, 16, 4, has_zeros=True)
    operator = fused("MatMulNBits", inputs, **attributes)
    for manner in (Manner(plainly_in=np.dtype("f2")), Manner(factors=lambda x: np.round(x, 2))):
        with computing(manner):
            assert 1e-3 < np.abs(operator.run(inputs)[0] - expected).max() < 1


def test_too_few_zero_points_are_an_error_and_never_read_past():
    inputs, _, attributes = product(1, 240, 16, 4, has_zeros=True)
    inputs[3] = inputs[3][:, :2].copy()
    with pytest.raises(IndexError):
        fused("MatMulNBits", inputs, **attributes).run(inputs)


@pytest.mark.parametrize(("outlier", "is_right"), [(1, True), (300, False)])
def test_a_lone_sum_that_cancels_may_still_round_its_activations(outlier, is_right):
    """The outlier has a weight of zero, so all that it does is ruin its block."""
    levels = np.random.default_rng(0).integers(0, 16, (1, 64))
    levels[0, [0, -1]] = 8, 15
    a = normal(50, 64).copy()
    a[:, 0] = outlier
    a[:, -1] -= a @ (levels[0] - 8) / 7 * 0.999
    inputs = [a, packed(levels, 4).reshape(1, 2, 16), np.ones(2, np.float32)]
    operator = fused("MatMulNBits", inputs, K=64, N=1, block_size=32, accuracy_level=4)
    blocks = a.reshape(50, 2, 32).astype(np.float64)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    got = np.float32((np.rint(blocks / step) * step).reshape(50, 64) @ (levels.T - 8))
    call = Call(inputs, operator.attributes, operator.run_exact(inputs))
    assert np.allclose(operator.error_model.closest(call, [got])[0], got, atol=1e-4) == is_right
    assert judged(operator, inputs, [got]).is_right == is_right
