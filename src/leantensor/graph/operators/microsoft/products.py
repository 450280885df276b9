"""Matrix products and convolutions, fused with what comes before and after them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.microsoft.activations import fast_gelu
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.registry import Declaration
from leantensor.graph.operators.standard import activations
from leantensor.graph.operators.standard.convolution import conv
from leantensor.graph.operators.standard.matrices import PRODUCT, gemm, matmul
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Attributes, Call, ErrorModel, summing

# Each takes its parameters in the order in which a fused node lists them.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "LeakyRelu": lambda x, alpha: activations.leaky_relu(x, alpha=alpha),
    "Clip": lambda x, lowest, highest: np.clip(x, lowest, highest),
    "Tanh": np.tanh,
    "Sigmoid": activations.sigmoid,
    "HardSigmoid": lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": activations.hard_swish,
    "Elu": lambda x, alpha: activations.elu(x, alpha=alpha),
    "Selu": lambda x, alpha, gamma: activations.selu(x, alpha=alpha, gamma=gamma),
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
}
_Common: TypeAlias = Literal["", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid"]
_PIECEWISE_LINEAR = ("", "Relu", "LeakyRelu", "Clip")


def _activated(model: ErrorModel) -> Declaration:
    def declare(attributes: Attributes) -> ErrorModel:
        if attributes["activation"] in _PIECEWISE_LINEAR:
            return model
        return model.but(near_one=True, typical=32)

    return declare


def _arranged(x: Array, transpose: int, batch_transpose: int) -> Array:
    if batch_transpose:
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if transpose and x.ndim > 1 else x


def _arranged_depth(call: Call) -> float:
    a = _arranged(call.inputs[0], call.attributes["transA"], call.attributes["transBatchA"])
    return float(a.shape[-1])


@microsoft("FusedMatMul", summing(_arranged_depth, multiplies=True))
def fused_matmul(
    a: Array,
    b: Array,
    *,
    work: DType,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    a, b = _arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB)
    result = matmul(a, b, work=work)
    result *= alpha
    return result


@microsoft("FusedGemm", _activated(PRODUCT))
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    work: DType,
    activation: Literal[_Common, "Elu", "Selu", "Softplus", "Softsign"] = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, work=work)
    parameters = (activation_alpha, activation_beta, activation_gamma)
    return _ACTIVATIONS[activation](result, *(x for x in parameters if x is not None))


@microsoft("GemmFastGelu", PRODUCT.but(near_one=True, float32_constants=True, typical=32))
def gemm_fast_gelu(x: Array, weights: Array, bias: Array | None = None, *, work: DType) -> Any:
    return fast_gelu(matmul(x, weights, work=work), widen(bias, work))


_CONVOLVES = summing(lambda call: math.prod(call.inputs[1].shape[1:]), typical=16, multiplies=True)


@microsoft("FusedConv", _activated(_CONVOLVES))
def fused_conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    work: DType,
    activation: Literal[_Common, "Clip", "HardSwish"] = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    result = conv(
        x, weights, bias, auto_pad=auto_pad, group=group, strides=strides, work=work, **window
    )
    if residual is not None:
        result += widen(residual, work)
    return _ACTIVATIONS[activation](result, *activation_params)
