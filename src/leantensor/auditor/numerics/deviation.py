"""Measure how far a value is from the reference's, in units of what is allowed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType, float_info, kind_of
from leantensor.comparison.summary import unravel
from leantensor.graph.structure import Value, describe_value

_CHUNK = 2**15
_SAMPLE = 2**13


@dataclass(frozen=True)
class Allowance:
    """An element may be off by `relative * |reference| + absolute + each[index]`."""

    relative: float = 0.0
    absolute: float = 0.0
    each: Array | None = None


@dataclass(frozen=True)
class Deviation:
    score: float = 0.0  # the largest error in units of its allowance
    error: float = 0.0  # the relative L2 error over the finite elements
    index: tuple[int, ...] | None = None  # where the score is highest
    got: float | None = None
    expected: float | None = None
    mismatch: str | None = None  # another shape or type, which leaves nothing to measure
    note: str | None = None  # said in place of the usual description

    @property
    def severity(self) -> float:
        """For ranking: a wrong shape or a stray NaN outranks any finite error."""
        values = (self.got, self.expected)
        stray = any(isinstance(x, float) and not math.isfinite(x) for x in values)
        return math.inf if self.mismatch or stray else self.error

    def describe(self) -> str:
        if text := self.note or self.mismatch:
            return text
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


def roundoff(dtype: DType) -> float:
    return float(float_info(dtype).eps) / 2


def underflow(dtype: DType) -> float:
    """An error that is always allowed. Processors may flush wide types' subnormals to zero."""
    info = float_info(dtype)
    return float(info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal)


def typical_size(array: Array) -> float:
    """The median magnitude of the finite, nonzero elements, estimated from a sample."""
    places = np.random.default_rng(0).integers(max(array.size, 1), size=_SAMPLE)
    for values in (array.flat[places], array) if array.size > _SAMPLE else (array,):
        sizes = np.abs(values[(values != 0) & np.isfinite(values)].astype(FLOAT64))
        if sizes.size:
            return float(np.median(sizes))
    return 0.0


def root_mean_square(array: Array) -> float:
    finite = array[np.isfinite(array)]
    largest = float(finite.max(initial=0))
    return largest * math.sqrt(np.mean(np.square(finite / largest))) if largest else 0.0


def tensor_pairs(got: Value, expected: Value) -> Iterator[tuple[Value, Value]]:
    """Corresponding tensors; sequences of equal length are opened."""
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        for pair in zip(got, expected, strict=True):
            yield from tensor_pairs(*pair)
    else:
        yield got, expected


def measure(got: Value, expected: Value, allowance: Allowance) -> Deviation:
    """Compare one pair. NaNs and infinities must match, and so must all that is not a float."""
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        same = got is expected is None or (isinstance(got, dict) and got == expected)
        return Deviation() if same else _mismatch(got, expected)
    if got.shape != expected.shape or kind_of(got.dtype) != kind_of(expected.dtype):
        return _mismatch(got, expected)
    if np.array_equal(got, expected):
        return Deviation()
    with np.errstate(all="ignore"):
        position, score, error = _scan(got, expected, allowance)
    if not score:
        return Deviation(error=error)
    index = unravel(position, got.shape)
    got_value, expected_value = (np.asarray(x[index]).item() for x in (got, expected))
    return Deviation(score, error, index, got_value, expected_value)


def _mismatch(got: Value, expected: Value) -> Deviation:
    text = f"gives {describe_value(got)} where {describe_value(expected)} is right"
    return Deviation(math.inf, math.inf, mismatch=text)


def _scan(got: Array, expected: Array, allowance: Allowance) -> tuple[int, float, float]:
    """The worst position, its score, and the relative L2 error."""
    if kind_of(got.dtype) in ("other", "complex"):
        different = (got != expected).reshape(-1)
        return int(different.argmax()), math.inf, float(different.mean())
    flat = [x.reshape(-1) for x in (got, expected)]
    each = None if allowance.each is None else allowance.each.reshape(-1)
    worst, highest, gap_norm, size_norm = 0, 0.0, 0.0, 0.0
    for start in range(0, got.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        gap, size = _gap_and_size(flat[0][chunk], flat[1][chunk])
        allowed = size * allowance.relative + allowance.absolute
        if each is not None:
            allowed += each[chunk]
        scores = np.where((gap == 0) | (allowed == math.inf), 0, gap / allowed)
        position = int(scores.argmax())
        if scores[position] > highest:
            worst, highest = start + position, float(scores[position])
        gap[gap == math.inf] = 0
        gap_norm = math.hypot(gap_norm, math.sqrt(np.square(gap).sum()))
        size_norm = math.hypot(size_norm, math.sqrt(np.square(size).sum()))
    error = gap_norm / size_norm if size_norm else math.inf if gap_norm else 0.0
    return worst, highest, math.inf if math.isnan(error) else error


def _gap_and_size(got: Array, expected: Array) -> tuple[Array, Array]:
    """|got - expected|, infinite where they disagree about NaN or inf; and finite |expected|."""
    x, y = got.astype(FLOAT64), expected.astype(FLOAT64)
    gap, size = np.abs(x - y), np.abs(y)
    if kind_of(got.dtype) != "float":
        return np.maximum(gap, got != expected), size  # float64 can merge large integers
    special = ~np.isfinite(gap)
    if special.any():
        agree = (x == y) | (np.isnan(x) & np.isnan(y))
        gap[special] = np.where(agree[special], 0, math.inf)
        size[~np.isfinite(size)] = 0
    return gap, size


def distance(a: Array, b: Array) -> Array:
    """|a - b| for each element, infinite where they disagree about NaN or inf."""
    with np.errstate(all="ignore"):
        return _gap_and_size(a.reshape(-1), b.reshape(-1))[0].reshape(a.shape)
