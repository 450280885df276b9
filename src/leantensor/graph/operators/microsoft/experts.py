"""Mixtures of experts: each token passes through the few networks that its router scores best."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.graph.operators.microsoft.block_quantization import (
    INT8_ACTIVATIONS,
    multiply_packed,
    nearer_rows,
    through_int8,
    unpacked,
)
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.standard.activations import gelu, swish
from leantensor.graph.operators.standard.matrices import matmul
from leantensor.kernels.cpu.packed_weights import PackedRows
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Attributes, Call, ErrorModel, summing
from leantensor.program.operator import UnsupportedOperatorError

_Activation: TypeAlias = Literal["relu", "gelu", "silu", "swiglu", "identity"]
# One expert's product with some rows, and the biases of all experts.
_Layer: TypeAlias = tuple[Callable[[Array, int], Array], Array | None]


class _Mixture(NamedTuple):
    k: int
    normalises: int
    activation: _Activation
    fusion: int
    alpha: float
    beta: float
    limit: float

    def apply(self, x: Array, scores: Array, first: _Layer, second: _Layer) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if scores.ndim != 2 or len(scores) != len(rows) or not 0 < self.k <= scores.shape[1]:
            raise ValueError(f"{len(rows)} tokens cannot each take {self.k} of {scores.shape}")
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.k]
        shares = np.exp(scores - scores.max(1, keepdims=True))
        taken = np.take_along_axis(shares, chosen, 1)
        taken /= (taken if self.normalises else shares).sum(1, keepdims=True)
        result = np.zeros_like(rows)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            hidden = self._activated(_through(first, rows[tokens], expert))
            result[tokens] += taken[tokens, ranks, None] * _through(second, hidden, expert)
        return result.reshape(x.shape)

    def _activated(self, x: Array) -> Any:
        if self.activation != "swiglu":
            return _ACTIVATIONS[self.activation](x)
        if not self.fusion:
            raise UnsupportedOperatorError("SwiGLU from two separate products is not supported")
        gate, value = (x[:, ::2], x[:, 1::2]) if self.fusion == 1 else np.split(x, 2, axis=1)
        value = np.clip(value, -self.limit, self.limit) + self.beta
        return swish(np.minimum(gate, self.limit), alpha=self.alpha) * value


_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": lambda x: swish(x, alpha=1),
    "identity": lambda x: x,
}


def _through(layer: _Layer, rows: Array, expert: int) -> Array:
    multiply, biases = layer
    result = multiply(rows, expert)
    return result if biases is None else np.asarray(result + widen(biases[expert], rows.dtype))


def _by_output(weights: Array, width: int) -> Array:
    """Weights that are laid out for one GPU have their axes the other way round."""
    if weights.shape[1] != width:
        raise UnsupportedOperatorError(
            f"an expert of shape {weights.shape}, not (outputs, {width}), is not supported"
        )
    return weights


def _tied_rows(call: Call) -> Array | None:
    """Nothing says which of two experts with the same score gets the last place."""
    k, result = call.attributes["k"], call.results[0]
    ranked = -np.sort(-widen(call.inputs[1], FLOAT64), axis=1)
    tied = (ranked[:, k - 1 : k] == ranked[:, k : k + 1]).any(1)
    return (
        np.broadcast_to(tied.reshape(*result.shape[:-1], 1), result.shape) if tied.any() else None
    )


# Its sums run one after another: over the input's width, then over an expert's.
_MIXES = summing(
    lambda call: call.inputs[0].shape[-1] + call.inputs[2].shape[1],
    typical=16,
    undefined=_tied_rows,
    chooses=True,
)


@microsoft("MoE", _MIXES)
def mixture_of_experts(
    x: Array,
    scores: Array,
    first: Array,
    first_bias: Array | None,
    second: Array,
    second_bias: Array | None = None,
    third: None = None,
    third_bias: None = None,
    *,
    work: DType,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _Activation = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
) -> Array:
    def layer(weights: Array, bias: Array | None) -> _Layer:
        def multiply(rows: Array, expert: int) -> Array:
            return matmul(rows, _by_output(weights[expert], rows.shape[1]).T, work=work)

        return multiply, bias

    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    mixture = _Mixture(k, normalize_routing_weights, activation_type, *gating)
    layers = layer(first, first_bias), layer(second, second_bias)
    return mixture.apply(widen(x, work), widen(scores, work), *layers)


def _on_int8_blocks(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """The rows as they are with the input of both products rounded as documented."""
    (exact,) = call.results
    if np.shape(got[0]) != exact.shape or not exact.size:
        return call.results
    with np.errstate(all="ignore"):
        rounded = quantized_experts(*call.inputs, work=FLOAT64, imitating=got, **call.attributes)
        return [nearer_rows(got[0], exact, rounded)]


def _packed_mixture(attributes: Attributes) -> ErrorModel:
    bits = attributes["expert_weight_bits"]
    model = _MIXES.but(levels=(2, 5), level_bits=bits)
    if attributes["block_size"] > 0 and (
        bits == 8 or attributes["accuracy_level"] == INT8_ACTIVATIONS
    ):
        return model.but(quantises=(0,), closest=_on_int8_blocks)
    return model


@microsoft("QMoE", _packed_mixture)
def quantized_experts(
    x: Array,
    scores: Array,
    first: Array,
    first_scales: Array,
    first_bias: Array | None,
    second: Array,
    second_scales: Array,
    second_bias: Array | None = None,
    third: None = None,
    third_scales: None = None,
    third_bias: None = None,
    first_zeros: Array | None = None,
    second_zeros: Array | None = None,
    third_zeros: None = None,
    router_weights: None = None,
    *,
    work: DType,
    imitating: Sequence[Array] | None = None,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _Activation = "relu",
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
    weights_prepacked: Literal[-1, 0] = -1,
) -> Array:
    bits = expert_weight_bits

    def layer(levels: Array, scales: Array, zeros: Array | None, bias: Array | None) -> _Layer:
        def multiply(rows: Array, expert: int) -> Array:
            matrix = _by_output(levels[expert], rows.shape[1] * bits // 8)
            offsets = None if zeros is None else zeros[expert]
            if offsets is not None and offsets.ndim == 1:  # those of all rows share their bytes
                offsets = unpacked(offsets, bits, work)[: len(matrix), None]
            weights = PackedRows(matrix, scales[expert].reshape(len(matrix), -1), offsets, bits)
            rows = rows if imitating is None else widen(through_int8(rows, block_size), work)
            return multiply_packed(rows, weights)

        return multiply, bias

    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    return _Mixture(k, normalize_routing_weights, activation_type, *gating).apply(
        widen(x, work),
        widen(scores, work),
        layer(first, first_scales, first_zeros, first_bias),
        layer(second, second_scales, second_zeros, second_bias),
    )
