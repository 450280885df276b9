"""Tell a node computed in a narrower type from one that is simply wrong."""

from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, Array, DType, named_dtype
from leantensor.auditor.deviation import Allowance, is_float, measure
from leantensor.auditor.judging import judge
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
    plausible = []
    for name, dtype in _FORMATS.items():
        if dtype.itemsize >= width:
            continue
        fits = judge(step, got, computed_in=dtype).is_right
        if (fits and _results_are_rounded(step, got, name)) or _inputs_were_rounded(
            step, got, name, fits
        ):
            return Narrowing(name, (name,))
        if fits:
            plausible.append(name)
    return Narrowing(None, tuple(plausible))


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
    """Whether rounding the inputs, or only the data and the weights, removes most of the error."""
    if not step.operator:
        return False
    floats = [position for position, x in enumerate(step.operands) if is_float(x)]
    before = _error(got, step.results or [])
    for chosen in dict.fromkeys([tuple(floats), tuple(floats[:2]), tuple(floats[:1])]):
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
