"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.registry import operator
from leantensor.kernels.cpu.products import Stack, stacked_product
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Call, summing
from leantensor.program.manner import product, suits_our_product, sums_plainly, total

BLOCK_ELEMENTS = 1 << 20
"""The size of a converted block of weights."""
_MOST_SPELT_OUT = 1 << 26  # terms of an Einsum that are held at once, to add them plainly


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
        product(rows, convert(b[:, columns], columns), out=result[:, columns])
    return result.reshape(*a.shape[:-1], width)


def _rows(a: Array) -> Array:
    """One tall matrix takes one BLAS call, where a stack would take one for each matrix."""
    return a.reshape(math.prod(a.shape[:-1]), a.shape[-1])


def _depth(call: Call) -> float:
    a = call.inputs[0]
    return float(a.shape[0] if call.attributes.get("transA") else a.shape[-1])


PRODUCT = summing(_depth, multiplies=True)


@operator("MatMul", PRODUCT)
def matmul(a: Array, b: Array, *, work: DType, rounded: DType | None = None) -> Array:
    are_matrices = min(a.ndim, b.ndim) > 1 and a.shape[-1] == b.shape[-2]
    needs_widening = are_matrices and min(a.itemsize, b.itemsize) < work.itemsize
    if needs_widening and suits_our_product(a, b, a.size * b.shape[-1], b.shape[-1]):
        return _by_kernel(a, b, work, work if rounded is None else rounded)
    a = widen(a, work)
    if b.ndim != 2:
        return product(a, widen(b, work))
    if b.dtype != a.dtype:
        return multiply_by_blocks(a, b, lambda block, _: widen(block, work))
    return np.reshape(product(_rows(a), b), (*a.shape[:-1], b.shape[1]))


def _by_kernel(a: Array, b: Array, work: DType, dtype: DType) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2:  # as one tall matrix
        left, right = Stack(a, 0, 1), Stack(b, 0, 1)
    else:
        left, right = (
            Stack(np.broadcast_to(x, batch + x.shape[-2:]), len(batch), 1) for x in (a, b)
        )
    return stacked_product(left, right, work, dtype).reshape(*batch, a.shape[-2], b.shape[-1])


@operator("Gemm", PRODUCT, since=7)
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
    result = matmul(
        a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b, work=work
    )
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


def _parse(equation: str) -> tuple[list[str], str, str]:
    """The operands' labels, the result's, and those that are summed over."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    labels = sorted(filter(str.isalpha, left))
    if not arrow:
        result = "..." * ("..." in left) + "".join(x for x in labels if labels.count(x) == 1)
    return left.split(","), result, "".join(x for x in dict.fromkeys(labels) if x not in result)


def _contracted_length(call: Call) -> float:
    operands, _, summed = _parse(call.attributes["equation"])
    lengths: dict[str, int] = {}
    for labels, x in zip(operands, call.inputs, strict=True):
        before, _, after = labels.partition("...")
        lengths.update(zip(before, x.shape, strict=False))
        lengths.update(zip(after[::-1], x.shape[::-1], strict=False))
    return float(math.prod(lengths[label] for label in summed))


@operator("Einsum", summing(_contracted_length, multiplies=True))
def einsum(*operands: Array, equation: str) -> Any:
    result = np.einsum(equation.replace(" ", ""), *operands, optimize=len(operands) > 1)
    if not sums_plainly():
        return result
    call = Call(operands, {"equation": equation}, [result])
    if result.size * _contracted_length(call) > _MOST_SPELT_OUT:
        return result
    labels, kept, summed = _parse(equation)
    terms = np.einsum(f"{','.join(labels)}->{kept}{summed}", *operands)
    return total(terms, range(result.ndim, terms.ndim)).reshape(result.shape)
