"""Tell a node computed in a narrower type from one that is simply wrong."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, float_info, named_dtype
from leantensor.auditor.numerics.deviation import are_alike, furthest, is_float, worst_of
from leantensor.auditor.numerics.judgement import judge
from leantensor.auditor.numerics.noise import changed, rerun
from leantensor.auditor.subject import Results, Step
from leantensor.program.manner import Manner
from leantensor.program.values import Value

FORMATS = {
    "float32": FLOAT32,
    "float16": FLOAT16,
    "tensorfloat32": FLOAT16,
    "bfloat16": named_dtype("bfloat16"),
}
"""Each with a type that has as many digits."""
_EITHER = "tensorfloat32 or float16"  # they differ only for very large or small values
_ENOUGH_ELEMENTS = 4  # fewer could end in zero bits by chance


class Narrowing(NamedTuple):
    proven: str | None  # the format whose marks the results bear
    plausible: tuple[str, ...]  # those that would explain them, if other nodes prove one


def find_narrowing(step: Step, got: Results) -> Narrowing:
    """A small error alone proves nothing: a wrong epsilon or formula gives one too."""
    width = max((x.itemsize for x in (*step.operands, *step.outputs) if is_float(x)), default=0)
    error = _error(got, step.outputs)
    has_few = sum(np.size(x) for x in got if is_float(x)) < _ENOUGH_ELEMENTS
    # Rounding a few scalars only scales the result, which may come near a wrong scale by chance.
    gain = 4 if sum(x.size for x in step.operands if is_float(x)) >= _ENOUGH_ELEMENTS else 64
    residues: dict[str, float] = {}  # what is left of the error, for each format that is evident
    plausible = []
    for name in (name for name, dtype in FORMATS.items() if dtype.itemsize < width):
        in_range = [undo_overflow(*pair, name) for pair in zip(got, step.outputs, strict=True)]
        fits = judge(step, in_range, computed_in=FORMATS[name]).is_right
        if fits and name != "tensorfloat32" and _results_are_rounded(step, got, name):
            residues[name] = -1
        else:
            afters = (_error(got, results) for results in _on_rounded_inputs(step, name))
            after = next((x for x in afters if not x or (fits and x < error / gain)), None)
            if after is not None:
                residues[name] = after
            elif fits and (has_few or error == math.inf):
                plausible.append(name)
        if name in residues and name != "float16" and error < math.inf:
            break
    if error == math.inf and len(residues) > 1:  # an overflow looks the same in several formats
        return Narrowing(None, (*residues, *plausible, _EITHER))
    best = min(residues, key=residues.__getitem__, default=None)
    pair = sorted(residues.get(name, math.inf) for name in ("float16", "tensorfloat32"))
    if pair[1] <= 2 * pair[0] < math.inf:
        best = _EITHER
    twins = ("float16", "tensorfloat32", _EITHER) * (pair[0] < math.inf)
    return Narrowing(best, (*residues, *plausible, *twins))


def common_format(narrowings: Sequence[Narrowing | None]) -> tuple[Counter[str], list[bool]]:
    """How often each format is proven, and which of the nodes those formats account for."""
    proofs = Counter(x.proven for x in narrowings if x and x.proven)
    if "float16" in proofs or "tensorfloat32" in proofs:
        del proofs[_EITHER]
    return proofs, [bool(x and proofs.keys() & x.plausible) for x in narrowings]


def plain_name(proven: str) -> str:
    """The key in `FORMATS`."""
    return "tensorfloat32" if proven == _EITHER else proven


def undo_overflow(got: Value, expected: Value, name: str) -> Value:
    """`got`, put right where the format has no room and gives infinity or its largest value."""
    if not (is_float(got) and is_float(expected) and are_alike(got, expected)):
        return got
    rounded, largest = _round(expected, name), float(float_info(FORMATS[name]).max)
    at_limit = (got == rounded) | (got == np.copysign(largest, expected.astype(FLOAT64)))
    return np.asarray(np.where(np.isinf(rounded) & at_limit, expected, got), got.dtype)


def _round(array: Array, name: str, how: Callable[[Array], Array] = np.rint) -> Array:
    with np.errstate(all="ignore"):
        if name != "tensorfloat32" and how is np.rint:
            return array.astype(FORMATS[name]).astype(array.dtype)
        fraction, exponent = np.frexp(array)  # the format's digits, with the array's own range
        steps = 2.0 ** (float_info(FORMATS[name]).nmant + 1)
        return np.asarray(np.ldexp(how(fraction * steps) / steps, exponent), array.dtype)


def _results_are_rounded(step: Step, got: Results, name: str) -> bool:
    pairs = [(x, y) for x, y in zip(got, step.outputs, strict=True) if is_float(x) and is_float(y)]
    inexact = sum(np.count_nonzero(_round(y, name) != y) for _, y in pairs)
    if name != "bfloat16" and all(_is_exact_in(x, "bfloat16") for x, _ in pairs):
        return False  # bfloat16's values fit the finer formats too
    enough = min(_ENOUGH_ELEMENTS, sum(y.size for _, y in pairs))
    return bool(inexact >= max(enough, 1)) and all(_is_exact_in(x, name) for x, _ in pairs)


def _is_exact_in(array: Array, name: str) -> bool:
    return np.array_equal(_round(array, name), array, equal_nan=True)


def _on_rounded_inputs(step: Step, name: str) -> Iterator[Results | None]:
    """With the factors of its products rounded or cut, then all inputs, the data or the weights."""
    ways = (np.rint,) if name == "float16" else (np.rint, np.trunc)
    for how in ways if step.model.growth else ():
        yield rerun(step, manner=Manner(factors=partial(_round, name=name, how=how)))
    floats = [at for at, x in enumerate(step.operands) if is_float(x)]
    choices = (floats, floats[:2], floats[:1], floats[1:], floats[1:2])
    for chosen in dict.fromkeys(tuple(choice) for choice in choices if choice):
        yield rerun(replace(step, operands=changed(step, partial(_round, name=name), chosen)))


def _error(got: Results, expected: Results | None) -> float:
    pairs = zip(got, expected or [None] * len(got), strict=True)
    return worst_of(furthest(x, y) for x, y in pairs if x is not None).error
