"""Summarise two NumPy arrays of one shape with the CPU kernel, and read any kernel's rows."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType, float_info, kind_of
from leantensor.comparison.summary import COUNTS, SUMS, Peak, Summary, unravel
from leantensor.comparison.uncompiled import are_plainly_close, is_extended, summarise_uncompiled
from leantensor.kernels import summary as layout
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.kernels.cpu.compare import summarise
from leantensor.kernels.summary import Rule

MOST_UNCOMPILED = 2**18
# NumPy's loss, in elements: on each call, and on as much as `is_due` is to count as one call.
_LOST_A_CALL, _COUNTED_AS_A_CALL = 64, 2**21
_RESCALE = 2.0**600
_NEARLY_UNDERFLOWS = 2.0**-900


def summarise_dense(
    actual: Array, expected: Array, rule: Rule, *, mismatches_only: bool = False
) -> Summary:
    """With `mismatches_only`, maxima cover mismatches alone, and norms and ulps are skipped."""
    if not actual.size:
        return Summary()
    if is_extended(actual.dtype) or is_extended(expected.dtype):
        return summarise_uncompiled(actual, expected, rule, mismatches_only)
    if mismatches_only and actual.size <= MOST_UNCOMPILED:
        weight = (actual.size + _LOST_A_CALL) / _COUNTED_AS_A_CALL
        if not is_due((actual.dtype, expected.dtype), weight):
            if are_plainly_close(actual, expected, rule):
                return _all_close(actual.size)
            return summarise_uncompiled(actual, expected, rule, mismatches_only)
    run = partial(summarise, actual, expected, rule)
    return summarise_with(run, actual.shape, (actual.dtype, expected.dtype), mismatches_only, True)


def summarise_with(
    run: Callable[..., tuple[Array, Array]], shape: tuple[int, ...], dtypes: tuple[DType, DType],
    mismatches_only: bool, on_cpu: bool,
) -> Summary:  # fmt: skip
    """Turn the rows that any device's kernel leaves into a summary."""
    step_scale, steps_per_ulp = _ulp_scale(*dtypes, on_cpu)
    counts, floats = run(mismatches_only=mismatches_only, step_scale=step_scale)
    size = math.prod(shape)
    first = min(counts[:, layout.FIRST_MISMATCH].tolist())
    non_finite = counts[:, layout.ACTUAL_NAN : layout.EXPECTED_INF + 1]
    if mismatches_only and first == layout.NOWHERE and not np.count_nonzero(non_finite):
        return _all_close(size)
    tallies = counts[:, layout.MISMATCHED : layout.EXPECTED_INF + 1].sum(axis=0).tolist()
    max_abs = _peak(counts, floats, layout.MAX_ABS, shape, exact=not steps_per_ulp)
    fields: dict[str, Any] = dict(zip(COUNTS, (size, *tallies), strict=True))
    if not mismatches_only and max_abs:
        steps = int(counts[:, layout.STEPS].view(np.uint64).max())
        fields["max_ulp"] = -(-steps // steps_per_ulp) if steps_per_ulp else max_abs.value
        fields |= _sums(run, dtypes, floats, differ=max_abs.value > 0)
    return Summary(
        first_mismatch=None if first == layout.NOWHERE else unravel(first, shape),
        max_abs=max_abs,
        max_rel=_peak(counts, floats, layout.MAX_REL, shape, exact=False),
        **fields,
    )


@lru_cache(maxsize=64)
def _all_close(size: int) -> Summary:
    return Summary(size=size)  # building one takes a tenth of a small comparison's time


def _peak(
    counts: Array, floats: Array, field: int, shape: tuple[int, ...], exact: bool
) -> Peak | None:
    values, rests = floats[:, field].tolist(), floats[:, field + 1].tolist()
    value, rest, place = max(zip(values, rests, (-counts[:, field]).tolist(), strict=True))
    if value < 0:
        return None
    return Peak(int(value) + int(rest) if exact else value, unravel(-place, shape))


@cache
def _ulp_scale(first: DType, second: DType, on_cpu: bool) -> tuple[float, int]:
    """A factor that lines the coarser format's subnormals up with those of the type the kernel
    counts steps in, and how many of those steps make one ulp: 0 for two integer types."""
    formats = [float_info(d) for d in (first, second) if kind_of(d) in ("float", "complex")]
    if not formats:
        return 1.0, 0
    coarser = min(formats, key=lambda info: int(info.nmant))
    narrow = kind_of(first) == kind_of(second) and all(info.bits <= 32 for info in formats)
    counted_in = np.finfo(np.float32 if narrow and on_cpu else np.float64)
    scale = 2.0 ** min(0, counted_in.minexp - int(coarser.minexp))
    return scale, 1 << (counted_in.nmant - int(coarser.nmant))


def _sums(
    run: Callable[..., tuple[Array, Array]],
    dtypes: tuple[DType, DType],
    floats: Array,
    differ: bool,
) -> dict[str, Fraction]:
    def totals(rows: Array) -> list[float]:
        with np.errstate(all="ignore"):
            return list(rows[:, layout.SQUARES : layout.SQUARES + 4].sum(axis=0).tolist())

    sums, scales = totals(floats), [1.0, 1.0, 1.0]
    if any(kind_of(x) in ("float", "complex") and x.itemsize >= 8 for x in dtypes):
        # Only float64 has squares outside float64's range; they take a second, scaled pass.
        scales = [_rescale(total) for total in sums[:3]]
        scales[0] = scales[0] if differ else 1.0
    if scales != [1.0, 1.0, 1.0]:
        _, floats = run(mismatches_only=False, scales=np.array(scales))
        sums = totals(floats)
    gap, a, b = map(Fraction, scales)
    divisors = (gap * gap, a * a, b * b, a * b)
    return {name: Fraction(x) / by for name, x, by in zip(SUMS, sums, divisors, strict=True)}


def _rescale(total: float) -> float:
    return 1 / _RESCALE if math.isinf(total) else _RESCALE if total < _NEARLY_UNDERFLOWS else 1.0
