"""Tell a node computed in a narrower type from one that is simply wrong."""

import math
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    float_info,
    named_dtype,
)
from leantensor.auditor.judging import judge
from leantensor.auditor.numerics.deviation import Allowance, is_float, measure
from leantensor.auditor.reference import Step
from leantensor.graph.structure import Value

_FORMATS = {
    "float32": FLOAT32,
    "float16": FLOAT16,
    "tensorfloat32": FLOAT16,
    "bfloat16": named_dtype("bfloat16"),
}
_ENOUGH_ELEMENTS = 4  # fewer could end in zero bits by chance


class Narrowing(NamedTuple):
    proven: str | None  # the format whose marks the results bear
    plausible: tuple[str, ...]  # the formats whose rounding is as large as the error


def find_narrowing(step: Step, got: list[Value]) -> Narrowing:
    """A small error alone proves nothing: a wrong epsilon or formula gives one too."""
    assert step.results is not None
    width = max((x.itemsize for x in (*step.operands, *step.results) if is_float(x)), default=0)
    # An overflow looks the same in several formats, so the first that explains it proves nothing.
    overflows = _error(got, step.results) == math.inf
    plausible, evident = [], []
    for name, dtype in _FORMATS.items():
        if dtype.itemsize >= width:
            continue
        in_range = [_undo_overflow(*pair, name) for pair in zip(got, step.results, strict=True)]
        fits = judge(step, in_range, computed_in=dtype).is_right
        if (fits and _results_are_rounded(step, got, name)) or _inputs_were_rounded(
            step, got, name, fits
        ):
            if not overflows:
                return Narrowing(name, (name,))
            evident.append(name)
        elif fits:
            plausible.append(name)
    return Narrowing(evident[0] if len(evident) == 1 else None, (*evident, *plausible))


def _undo_overflow(got: Value, expected: Value, name: str) -> Value:
    """`got`, put right where the format has no room and gives infinity or its largest value."""
    if not (is_float(got) and is_float(expected) and got.shape == expected.shape):
        return got
    rounded, largest = _round(expected, name), float(float_info(_FORMATS[name]).max)
    at_limit = (got == rounded) | (got == np.copysign(largest, expected.astype(FLOAT64)))
    return np.where(np.isinf(rounded) & at_limit, expected, got)


def _round(array: Array, name: str) -> Array:
    dtype: DType = _FORMATS[name]
    with np.errstate(all="ignore"):
        if name != "tensorfloat32":
            return array.astype(dtype).astype(array.dtype)
        fraction, exponent = np.frexp(array)  # float16's digits with float32's range
        return np.asarray(np.ldexp(np.rint(fraction * 2048) / 2048, exponent), array.dtype)


def _results_are_rounded(step: Step, got: list[Value], name: str) -> bool:
    pairs = [(x, y) for x, y in zip(got, step.results or (), strict=True) if is_float(y)]
    inexact = sum(np.count_nonzero(_round(y, name) != y) for _, y in pairs)
    if name != "bfloat16" and all(_is_exact_in(x, "bfloat16") for x, _ in pairs):
        return False  # bfloat16's values fit the finer formats too
    enough = min(_ENOUGH_ELEMENTS, sum(y.size for _, y in pairs))
    return bool(inexact >= max(enough, 1)) and all(_is_exact_in(x, name) for x, _ in pairs)


def _is_exact_in(array: Array, name: str) -> bool:
    return np.array_equal(_round(array, name), array, equal_nan=True)


def _inputs_were_rounded(step: Step, got: list[Value], name: str, fits: bool) -> bool:
    """Whether rounding the inputs, or only the data or the weights, removes most of the error."""
    if not step.operator:
        return False
    floats = [position for position, x in enumerate(step.operands) if is_float(x)]
    before = _error(got, step.results or [])
    choices = [floats, floats[:2], floats[:1], floats[1:], floats[1:2]]
    for chosen in dict.fromkeys(tuple(choice) for choice in choices if choice):
        operands = [_round(x, name) if at in chosen else x for at, x in enumerate(step.operands)]
        try:
            after = _error(got, step.operator.run_exact(operands))
        except (ValueError, IndexError, NotImplementedError):
            continue
        if after == 0 or (fits and after < before / 4):
            return True
    return False


def _error(got: list[Value], expected: list[Value]) -> float:
    pairs = zip(got, expected, strict=True)
    return max(measure(x, y, Allowance()).severity for x, y in pairs if x is not None)
