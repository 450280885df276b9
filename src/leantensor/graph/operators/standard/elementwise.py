"""Elementwise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.registry import operator
from leantensor.program.dtypes import is_float, round_to, value_range
from leantensor.program.error_models import (
    APPROXIMATES,
    ARITHMETIC,
    DISCRETE,
    MOVES,
    NEAR_ONE,
    SELECTS,
    Call,
    ErrorModel,
)

_BASIC = ARITHMETIC.but(correctly_rounded=True)
_UFUNCS: dict[ErrorModel, dict[str, np.ufunc]] = {
    MOVES: {"Abs": np.abs, "Neg": np.negative},
    _BASIC: {
        "Add": np.add,
        "Mul": np.multiply,
        "Reciprocal": np.reciprocal,
        "Sqrt": np.sqrt,
        "Sub": np.subtract,
    },
    APPROXIMATES: {
        "Asin": np.arcsin,
        "Atan": np.arctan,
        "Cosh": np.cosh,
        "Exp": np.exp,
        "Expm1": np.expm1,
        "Log1p": np.log1p,
        "Tan": np.tan,
    },
    NEAR_ONE: {
        "Acos": np.arccos,
        "Acosh": np.arccosh,
        "Asinh": np.arcsinh,
        "Atanh": np.arctanh,
        "Cos": np.cos,
        "Log": np.log,
        "Sin": np.sin,
        "Sinh": np.sinh,
        "Tanh": np.tanh,
    },
    DISCRETE: {
        "And": np.logical_and,
        "BitwiseAnd": np.bitwise_and,
        "BitwiseNot": np.invert,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
        "Ceil": np.ceil,
        "Equal": np.equal,
        "Floor": np.floor,
        "Greater": np.greater,
        "GreaterOrEqual": np.greater_equal,
        "IsNaN": np.isnan,
        "Less": np.less,
        "LessOrEqual": np.less_equal,
        "Not": np.logical_not,
        "Or": np.logical_or,
        "Round": np.rint,
        "Sign": np.sign,
        "Xor": np.logical_xor,
    },
}


def _without_out(ufunc: np.ufunc) -> Callable[..., Any]:
    # A ufunc would take a malformed node's extra input for `out`, and write to it.
    return lambda *operands: ufunc(*operands, out=None)


for _error_model, _table in _UFUNCS.items():
    for _op_type, _ufunc in _table.items():
        operator(_op_type, _error_model)(_without_out(_ufunc))


def _has_no_quotient(call: Call) -> Array | None:
    a, b = call.inputs
    if is_float(a.dtype):
        return None
    return np.asarray((b == 0) | ((a == value_range(a.dtype)[0]) & (b < 0) & (b + 1 == 0)))


@operator("Div", _BASIC.but(undefined=_has_no_quotient))
def divide(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return a / b
    # ONNX truncates where NumPy floors; without the remainder the two agree.
    return (a - np.fmod(a, b)) // b


@operator("Mod", DISCRETE.but(undefined=_has_no_quotient))
def modulo(a: Array, b: Array, *, fmod: int) -> Any:
    return np.fmod(a, b) if fmod else np.mod(a, b)


# A negative base has a power only while the exponent is exactly whole.
@operator("Pow", APPROXIMATES.but(settings=(1,)))
def power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        if exponent.ndim == 0 and exponent in (2, 3):  # Far faster than pow().
            result = base * base
            if exponent == 3:
                result *= base
            return result
        return np.power(base, exponent)
    if is_float(exponent.dtype):
        return np.power(base, exponent, dtype=FLOAT64)
    magnitude = np.power(base.astype(np.int64), np.abs(exponent).astype(np.int64))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


_ADDS_ITS_INPUTS = ARITHMETIC.but(growth=lambda call: len(call.inputs) / 2)


@operator("Sum", _ADDS_ITS_INPUTS)
def add_all(*terms: Array) -> Array:
    return functools.reduce(np.add, terms)


@operator("Mean", _ADDS_ITS_INPUTS)
def mean(*terms: Array) -> Array:
    return add_all(*terms) / len(terms)


@operator("Max", SELECTS)
def maximum(*operands: Array) -> Array:
    return functools.reduce(np.maximum, operands)


@operator("Min", SELECTS)
def minimum(*operands: Array) -> Array:
    return functools.reduce(np.minimum, operands)


@operator("Clip", MOVES, since=6)
def clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    # A missing bound is the type's finite limit, so infinities are clipped all the same.
    limits = ml_dtypes.finfo(x.dtype) if is_float(x.dtype) else ml_dtypes.iinfo(x.dtype)
    low = round_to(np.asarray(limits.min if min is None else min), x.dtype).reshape(())
    high = round_to(np.asarray(limits.max if max is None else max), x.dtype).reshape(())
    result: Array = np.maximum(x, low, out=np.empty_like(x))
    np.minimum(result, high, out=result)
    return result


@operator("Where", MOVES)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@operator("IsInf", DISCRETE)
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Any:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@operator("BitShift", DISCRETE)
def bit_shift(x: Array, amount: Array, *, direction: str) -> Any:
    return choose("direction", direction, LEFT=np.left_shift, RIGHT=np.right_shift)(x, amount)
