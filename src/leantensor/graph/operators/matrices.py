"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.base import ROUNDS
from leantensor.graph.operators.dtypes import widen
from leantensor.graph.operators.registry import operator

BLOCK_ELEMENTS = 1 << 20
"""The size of a converted block of weights."""


def multiply_by_blocks(a: Array, b: Array, convert: Callable[[Array, slice], Array]) -> Array:
    """`a @ b` for a matrix `b` that needs converting, without ever holding all of it converted.

    `convert` gets some columns of `b`, and the slice that selected them.
    """
    depth, width = b.shape
    rows = _rows(a)
    result = np.empty((len(rows), width), a.dtype)
    step = max(BLOCK_ELEMENTS // max(depth, 1), 1)
    for start in range(0, width, step):
        columns = slice(start, start + step)
        np.matmul(rows, convert(b[:, columns], columns), out=result[:, columns])
    return result.reshape(*a.shape[:-1], width)


def _rows(a: Array) -> Array:
    """One tall matrix takes one BLAS call, where a stack would take one for each matrix."""
    return a.reshape(math.prod(a.shape[:-1]), a.shape[-1])


@operator("MatMul", ROUNDS)
def matmul(a: Array, b: Array, *, work: DType) -> Array:
    a = widen(a, work)
    if b.ndim != 2:
        return np.asarray(a @ widen(b, work))
    if b.dtype != a.dtype:
        return multiply_by_blocks(a, b, lambda block, _: widen(block, work))
    return np.reshape(_rows(a) @ b, (*a.shape[:-1], b.shape[1]))


@operator("Gemm", ROUNDS, since=7)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    work: DType,
) -> Array:
    result = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b, work=work)
    if alpha != 1:
        result = result * _factor(alpha)
    if c is None or beta == 0:
        return result
    term = widen(c, work) if beta == 1 else widen(c, work) * _factor(beta)
    result = result.astype(np.result_type(result, term), copy=False)
    result += term
    return result


def _factor(value: float) -> float:
    """A whole factor as an int, which keeps an integer product exact."""
    return int(value) if value.is_integer() and abs(value) < 2**31 else value


@operator("Einsum", ROUNDS)
def einsum(*operands: Array, equation: str) -> Any:
    return np.einsum(equation.replace(" ", ""), *operands, optimize=len(operands) > 1)
