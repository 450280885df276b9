"""Measure how far a value is from the reference's, in units of what is allowed."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType, float_info, kind_of
from leantensor.comparison.summary import unravel
from leantensor.kernels.cpu.scores import Scores, score, squares
from leantensor.program.dtypes import as_type
from leantensor.program.values import Value, describe_value

_SAMPLE, _GLANCE, _LARGE = 2**11, 2**7, 2**14
_FEWEST_IN_A_PART = 4
_MASK_RATIO = 2**12  # values this much larger than most small ones only stand for infinity


class Allowance(NamedTuple):
    """An element's unit is `relative * |reference| + absolute + each`, after its `slack`."""

    relative: float = 0.0
    absolute: float = 0.0
    each: Array | None = None
    slack: Array | None = None


@dataclass(frozen=True)
class Deviation:
    score: float = 0.0  # the largest error, in units
    typical: float = 0.0  # the root mean square of the errors, in units
    gap: float = 0.0  # the L2 norm of the finite errors
    size: float = 0.0  # that of the finite expected values
    index: tuple[int, ...] | None = None  # where the score is highest
    got: float | None = None
    expected: float | None = None
    mismatch: str | None = None  # another shape or type, which leaves nothing to measure

    @property
    def error(self) -> float:
        """The relative L2 error; infinite for a wrong shape or a stray NaN or infinity."""
        values = (self.got, self.expected)
        if self.mismatch or any(isinstance(x, float) and not math.isfinite(x) for x in values):
            return math.inf
        return self.gap / self.size if self.size and self.gap < math.inf else self.gap and math.inf

    def describe(self) -> str:
        if self.mismatch:
            return self.mismatch
        got, expected = (_format(x, self.got, self.expected) for x in (self.got, self.expected))
        place = f" at {list(self.index)}" if self.index else ""
        return f"gives {got} for {expected}{place}"


def _format(value: object, *pair: object) -> str:
    if not isinstance(value, float):
        return repr(value)
    digits = next((n for n in range(4, 17) if len({f"{x:.{n}g}" for x in pair}) > 1), 17)
    return f"{value:.{digits + 1}g}"


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and kind_of(value.dtype) == "float"


def is_half(value: Value) -> bool:
    return is_float(value) and value.itemsize == 2


def are_alike(a: Value, b: Value) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape


def cast_like(value: Value, model: Value) -> Value:
    """`value` in the type of `model`, if both are numbers of one kind."""
    if isinstance(value, list) and isinstance(model, list) and model:
        return [cast_like(item, model[0]) for item in value]
    arrays = isinstance(value, np.ndarray) and isinstance(model, np.ndarray)
    if not arrays or kind_of(value.dtype) != kind_of(model.dtype):
        return value
    with np.errstate(all="ignore"):
        return as_type(value, model.dtype)


def roundoff(dtype: DType) -> float:
    return float(float_info(dtype).eps) / 2


def underflow(dtype: DType) -> float:
    """An error that is always allowed. Processors may flush wide types' subnormals to zero."""
    info = float_info(dtype)
    return float(info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal)


@functools.lru_cache(256)
def sample_places(size: int, count: int) -> Array:
    """The same positions for every array of a size."""
    if size <= count:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=count))


def typical_size(array: Array) -> float:
    """The median magnitude, from a sample, without zeros, infinities and masks."""
    return _median(_sampled_sizes(array))


def finest_size(array: Array) -> float:
    """The typical size of its smallest part.

    Among sums of size 1, a hundredth are below 0.01 by chance. Many more are a part of their own.
    """
    sizes = _sampled_sizes(array)
    ranks = np.arange(min(_FEWEST_IN_A_PART, max(sizes.size // 4, 1)), sizes.size + 1)
    return float((sizes[ranks - 1] * sizes.size / ranks).min(initial=_median(sizes)))


def _sampled_sizes(array: Array) -> Array:
    for values in (array.flat[sample_places(array.size, _SAMPLE)], array):
        sizes = np.sort(np.abs(values[(values != 0) & np.isfinite(values)].astype(FLOAT64)))
        if sizes.size:
            break
    return sizes


def _median(sizes: Array) -> float:
    if not sizes.size:
        return 0.0
    return float(sizes[(sizes / _MASK_RATIO <= sizes[sizes.size // 10]).sum() // 2])


def tensor_pairs(got: Value, expected: Value) -> Iterator[tuple[Value, Value]]:
    """Corresponding tensors; sequences of equal length are opened."""
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        for pair in zip(got, expected, strict=True):
            yield from tensor_pairs(*pair)
    else:
        yield got, expected


def measure(got: Value, expected: Value, allowance: Allowance) -> Deviation:
    """Compare one pair. Their types must match, and so must their NaNs and infinities."""
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        same = got is expected is None or (isinstance(got, dict) and got == expected)
        return Deviation() if same else _mismatch(got, expected)
    are_strings = got.dtype.kind in "OUT" and expected.dtype.kind in "OUT"
    if got.shape != expected.shape or not (got.dtype == expected.dtype or are_strings):
        return _mismatch(got, expected)
    if not got.size or (not is_float(got) and np.array_equal(got, expected)):
        return Deviation()
    # Most nodes are right to the last bit, and a few elements tell whether to hope for that.
    if _is_large(got, expected) and _begin_alike(got, expected):
        plain = _norms(got, expected)
        if plain and not plain.gap:
            return plain
    worst, position, *sums = _score(got, expected, allowance)
    total, gap, size = map(math.sqrt, sums)
    if not worst:
        return Deviation(gap=gap, size=size)
    index = unravel(position, got.shape)
    values = (np.asarray(x[index]).item() for x in (got, expected))
    return Deviation(worst, total / math.sqrt(got.size), gap, size, index, *values)


def _is_large(got: Value, expected: Value) -> bool:
    return are_alike(got, expected) and got.dtype == expected.dtype == FLOAT32 and got.size > _LARGE


def _begin_alike(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a.flat[:_GLANCE], b.flat[:_GLANCE]))


def _norms(got: Array, expected: Array) -> Deviation | None:
    """Only the gap and the size. None if an element is NaN or infinite."""
    gap, size = map(math.sqrt, squares(got, expected))
    return Deviation(gap=gap, size=size) if math.isfinite(gap + size) else None


def _score(got: Array, expected: Array, allowance: Allowance) -> Scores:
    if kind_of(got.dtype) in ("other", "complex"):
        got, expected = (got != expected).astype(FLOAT32), np.zeros(got.shape, FLOAT32)
        return score(got, expected, *allowance)._replace(size_squares=got.size)
    if not is_float(got):
        wide, exact = got.astype(FLOAT64), expected.astype(FLOAT64)
        is_merged = (wide == exact) & (got != expected)  # float64 cannot tell large integers apart
        got, expected = np.where(is_merged, np.nextafter(wide, np.inf), wide), exact
    elif got.dtype not in (FLOAT16, FLOAT32, FLOAT64):
        got, expected = got.astype(FLOAT32), expected.astype(FLOAT32)
    return score(got, expected, *allowance)


def _mismatch(got: Value, expected: Value) -> Deviation:
    text = f"gives {describe_value(got)} where {describe_value(expected)} is right"
    return Deviation(math.inf, math.inf, mismatch=text)


def furthest(got: Value, expected: Value) -> Deviation:
    """With the element that is furthest off. Numbers of one kind may differ in their type."""
    found = []
    for pair in tensor_pairs(got, expected):
        widest = max(pair, key=lambda x: getattr(x, "itemsize", 0))
        a, b = (cast_like(x, widest) for x in pair)
        found.append(measure(a, b, Allowance(absolute=1)))
    return worst_of(found)


def worst_of(deviations: Iterable[Deviation]) -> Deviation:
    return max(deviations, key=lambda each: each.error, default=Deviation())


def output_error(got: Mapping[str, Value], expected: Mapping[str, Value]) -> float:
    """The worst output's relative L2 error. NaN if one is missing."""
    if expected.keys() - got.keys():
        return math.nan
    pairs = ((got[name], expected[name]) for name in expected)
    return worst_of((_is_large(*x) and _norms(*x)) or furthest(*x) for x in pairs).error


def distance(a: Array, b: Array) -> Array:
    """|a - b| for each element, infinite where they disagree about NaN or infinity."""
    if kind_of(b.dtype) in ("other", "complex"):
        return np.asarray(a != b, FLOAT64)
    with np.errstate(all="ignore"):
        x, y = as_type(a, FLOAT64), as_type(b, FLOAT64)
        gap = np.abs(x - y)
    agree = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(agree, 0, np.where(np.isnan(gap), np.inf, gap))
