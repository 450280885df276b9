"""One pass over two tensors that leaves only a summary of how they differ."""

from typing import Any

import torch
import triton
import triton.language as tl

from leantensor.arrays.dtypes import Array
from leantensor.arrays.layout import merge_axes
from leantensor.kernels import summary as layout
from leantensor.kernels.gpu.launch import launch
from leantensor.kernels.gpu.scalars import float_of, pack_floats
from leantensor.kernels.portable import compare as portable
from leantensor.kernels.summary import Rule

Tensor = torch.Tensor
_BLOCK = 512
_MOST_PROGRAMS = 1024
_LEVELS = 4

NOWHERE, FIELDS = tl.constexpr(layout.NOWHERE), tl.constexpr(layout.COUNT_FIELDS)
MAX_ABS, MAX_REL, SQUARES, STEPS, MISMATCHED, FIRST_MISMATCH = map(
    tl.constexpr,
    (
        layout.MAX_ABS,
        layout.MAX_REL,
        layout.SQUARES,
        layout.STEPS,
        layout.MISMATCHED,
        layout.FIRST_MISMATCH,
    ),
)


def summarise(
    actual: Tensor, expected: Tensor, rule: Rule,
    *, mismatches_only: bool, step_scale: float = 1.0, scales: Array | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As `kernels.cpu.compare.summarise`, with steps counted in float64."""
    loops = merge_axes(zip(actual.shape, actual.stride(), expected.stride(), strict=True))[::-1]
    if len(loops) > _LEVELS or not (_is_readable(actual) and _is_readable(expected)):
        return portable.summarise(
            actual,
            expected,
            rule,
            mismatches_only=mismatches_only,
            step_scale=step_scale,
            scales=scales,
        )
    programs = min(_MOST_PROGRAMS, triton.cdiv(actual.numel(), _BLOCK))
    rows = actual.new_zeros((2, programs, layout.COUNT_FIELDS), dtype=torch.int64)
    numbers = (
        rule.rtol,
        rule.atol,
        rule.atol_rest,
        step_scale,
        *([1.0] * 3 if scales is None else scales),
    )
    launch(
        _summarise, programs, actual.device,
        actual, expected, pack_floats(numbers, torch.float64),
        rows[0], rows[1].view(torch.float64), actual.numel(), programs,
        *loops, *[(1, 0, 0)] * (_LEVELS - len(loops)),
        FLAT=len(loops) <= 1, EQUAL_NAN=rule.equal_nan, SYMMETRIC=rule.symmetric,
        MISMATCHES_ONLY=mismatches_only, BLOCK=_BLOCK,
        enable_fp_fusion=False,  # exact differences rely on each rounding
    )  # fmt: skip
    counts, floats = rows.cpu().numpy()
    return counts, floats.view("float64")


def _is_readable(tensor: Tensor) -> bool:
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return not (is_float8 or tensor.is_complex() or tensor.is_neg())


@triton.jit
def _split(raw: tl.tensor) -> Any:
    """The nearest float64, and what a 64-bit integer has beyond that."""
    if raw.dtype == tl.int64 or raw.dtype == tl.uint64:
        high, low = (raw >> 32).to(tl.float64) * 4294967296.0, (raw & 0xFFFFFFFF).to(tl.float64)
        value = high + low
        rest = low - (value - high)
    else:
        if raw.dtype == tl.bfloat16:
            raw = raw.to(tl.float32)
        value = raw.to(tl.float64)
        rest = tl.zeros(raw.shape, tl.float64)
    return value, rest


@triton.jit
def _ordinal(value: tl.tensor) -> Any:
    bits = value.to(tl.int64, bitcast=True)
    return tl.where(bits < 0, -(bits & NOWHERE), bits)


@triton.jit
def _store_peak(
    counts_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    values: tl.tensor,
    rests: tl.tensor,
    places: tl.tensor,
) -> None:
    value = tl.max(values)
    rest = tl.max(tl.where(values == value, rests, float("-inf")))
    tl.store(floats_ptr, value)
    tl.store(floats_ptr + 1, rest)
    tl.store(counts_ptr, tl.min(tl.where((values == value) & (rests == rest), places, NOWHERE)))


@triton.jit
def _summarise(
    a_ptr: tl.tensor, b_ptr: tl.tensor, packed: tl.tuple, counts_ptr: tl.tensor,
    floats_ptr: tl.tensor, size: tl.tensor, programs: tl.tensor, inner: tl.tuple, second: tl.tuple,
    third: tl.tuple, outer: tl.tuple, FLAT: tl.constexpr, EQUAL_NAN: tl.constexpr,
    SYMMETRIC: tl.constexpr, MISMATCHES_ONLY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane keeps its own records, and meets indices in order, so the first of ties stays."""
    program = tl.program_id(0).to(tl.int64)
    rtol, atol, atol_rest, step_scale, gap_scale, x_scale, y_scale = [
        float_of(words, tl.float64) for words in packed
    ]
    zeros, none = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.int32)
    nowhere = tl.full((BLOCK,), NOWHERE, tl.int64)
    best_gap, best_rest, best_ratio = zeros - 1, zeros, zeros - 1
    gap_at, ratio_at, first = nowhere, nowhere, nowhere
    gaps, xs, ys, products, steps = zeros, zeros, zeros, zeros, none.to(tl.uint64)
    wrongs, wrong_nans, wrong_infs, x_nans, y_nans, x_infs, y_infs = (
        none,
        none,
        none,
        none,
        none,
        none,
        none,
    )
    start = program * BLOCK
    while start < size:
        index = start + tl.arange(0, BLOCK)
        live = index < size
        if FLAT:
            a_at, b_at = index * inner[1], index * inner[2]
        else:
            i, higher = index % inner[0], index // inner[0]
            j, higher = higher % second[0], higher // second[0]
            k, higher = higher % third[0], higher // third[0]
            a_at = i * inner[1] + j * second[1] + k * third[1] + higher * outer[1]
            b_at = i * inner[2] + j * second[2] + k * third[2] + higher * outer[2]
        a, b = tl.load(a_ptr + a_at, live, 0), tl.load(b_ptr + b_at, live, 0)
        x, x_rest = _split(a)
        y, y_rest = _split(b)
        x_nan, y_nan, x_inf, y_inf = (
            x != x,
            y != y,
            tl.abs(x) == float("inf"),
            tl.abs(y) == float("inf"),
        )
        wrong_nan = x_nan ^ y_nan if EQUAL_NAN else x_nan | y_nan
        wrong_inf = (x_inf | y_inf) & ~(x_nan | y_nan) & (x != y)
        finite = live & ~(x_nan | y_nan | x_inf | y_inf)
        x, y = tl.where(finite, x, 0), tl.where(finite, y, 0)

        gap, rest, shrink = x - y, zeros, zeros + 1
        if (
            a.dtype == tl.int64
            or a.dtype == tl.uint64
            or b.dtype == tl.int64
            or b.dtype == tl.uint64
        ):
            taken = gap - x
            lost = (x - (gap - taken)) - (y + taken) + tl.where(finite, x_rest - y_rest, 0)
            rest = lost - ((gap + lost) - gap)
            gap += lost
            rest = tl.where(gap < 0, -rest, rest)
        gap = tl.abs(gap)
        scaled = gap
        if a.dtype == tl.float64 and b.dtype == tl.float64:  # the gap may overflow, its ratio not
            shrink = tl.where(gap == float("inf"), 0.25, shrink)
            scaled = tl.abs(x * shrink - y * shrink)
        magnitude = (tl.maximum(tl.abs(x), tl.abs(y)) if SYMMETRIC else tl.abs(y)) * shrink
        if SYMMETRIC:
            limit = tl.maximum(magnitude * rtol, atol * shrink)
        else:
            limit = magnitude * rtol + atol * shrink
        wrong = (scaled > limit) | ((scaled == limit) & (rest > atol_rest))

        wrongs, wrong_nans, wrong_infs = (
            wrongs + wrong,
            wrong_nans + wrong_nan,
            wrong_infs + wrong_inf,
        )
        x_nans, y_nans, x_infs, y_infs = (
            x_nans + x_nan,
            y_nans + y_nan,
            x_infs + x_inf,
            y_infs + y_inf,
        )
        first = tl.where(wrong | wrong_nan | wrong_inf, tl.minimum(first, index), first)
        counted = wrong if MISMATCHES_ONLY else finite
        better = counted & ((gap > best_gap) | ((gap == best_gap) & (rest > best_rest)))
        best_gap, best_rest = tl.where(better, gap, best_gap), tl.where(better, rest, best_rest)
        gap_at = tl.where(better, index, gap_at)
        ratio = tl.where(scaled == 0, 0, scaled / magnitude)
        better = counted & (ratio > best_ratio)
        best_ratio, ratio_at = (
            tl.where(better, ratio, best_ratio),
            tl.where(better, index, ratio_at),
        )
        if not MISMATCHES_ONLY:
            m, n = _ordinal(x * step_scale), _ordinal(y * step_scale)
            steps = tl.maximum(steps, (tl.maximum(m, n) - tl.minimum(m, n)).to(tl.uint64))
            gap = scaled * gap_scale / shrink
            x, y = x * x_scale, y * y_scale
            gaps, xs, ys, products = gaps + gap * gap, xs + x * x, ys + y * y, products + x * y
        start += tl.cast(programs, tl.int64) * BLOCK

    counts_ptr, floats_ptr = counts_ptr + program * FIELDS, floats_ptr + program * FIELDS
    _store_peak(counts_ptr + MAX_ABS, floats_ptr + MAX_ABS, best_gap, best_rest, gap_at)
    _store_peak(counts_ptr + MAX_REL, floats_ptr + MAX_REL, best_ratio, zeros, ratio_at)
    tl.store(counts_ptr + FIRST_MISMATCH, tl.min(first))
    tl.store(counts_ptr + STEPS, tl.max(steps).to(tl.int64))
    tallies = (wrongs, wrong_nans, wrong_infs, x_nans, y_nans, x_infs, y_infs)
    for number in tl.static_range(7):
        tl.store(counts_ptr + MISMATCHED + number, tl.sum(tallies[number].to(tl.int64)))
    sums = (gaps, xs, ys, products)
    for number in tl.static_range(4):
        tl.store(floats_ptr + SQUARES + number, tl.sum(sums[number]))
