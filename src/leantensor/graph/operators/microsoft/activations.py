"""Activations, alone and after a bias."""

from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.standard import activations
from leantensor.program.error_models import ARITHMETIC, NEAR_ONE

_GELU = NEAR_ONE.but(float32_constants=True)


def biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else np.asarray(x + bias)


@microsoft("Gelu", _GELU)
def gelu(x: Array) -> Any:
    return activations.gelu(x, approximate="none")


@microsoft("BiasGelu", _GELU)
def bias_gelu(x: Array, bias: Array) -> Any:
    return gelu(biased(x, bias))


@microsoft("FastGelu", _GELU)
def fast_gelu(x: Array, bias: Array | None = None) -> Any:
    return activations.gelu(biased(x, bias), approximate="tanh")


@microsoft("QuickGelu", NEAR_ONE)
def quick_gelu(x: Array, *, alpha: float = float(np.float32(1.702))) -> Array:
    return activations.swish(x, alpha=alpha)


@microsoft("BiasSplitGelu", _GELU.but(pointwise=False))
def bias_split_gelu(x: Array, bias: Array) -> Any:
    value, gate = np.split(x + bias, 2, axis=-1)
    return value * gelu(np.ascontiguousarray(gate))


@microsoft("BiasAdd", ARITHMETIC)
def bias_add(x: Array, bias: Array, skip: Array) -> Any:
    return x + bias + skip


@microsoft("GatedAdd", ARITHMETIC)
def gated_add(x: Array, y: Array, gate: Array, gate_weight: None = None) -> Any:
    return x + y * gate
