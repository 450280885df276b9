"""Summarise how two tensors differ, in plain torch operations."""

import math

import torch

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import Array
from leantensor.kernels import summary as layout
from leantensor.kernels.summary import NOWHERE, Rule

Tensor = torch.Tensor
CHUNK_ELEMENTS = 2**18
_SIGN_BIT = -(2**63)


def summarise(
    actual: Tensor, expected: Tensor, rule: Rule,
    *, mismatches_only: bool, step_scale: float = 1.0, scales: Array | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As `kernels.cpu.compare.summarise`, with steps counted in float64."""
    factors, rows, start = [1.0] * 3 if scales is None else scales.tolist(), [], 0
    for block in blocks(actual.shape, CHUNK_ELEMENTS):
        a, b = actual[block].reshape(-1), expected[block].reshape(-1)
        rows.append(_summarise_chunk(a, b, start, rule, mismatches_only, step_scale, factors))
        start += len(a)
    counts, floats = (torch.stack(side).cpu().numpy() for side in zip(*rows, strict=True))
    return counts, floats


def _split(x: Tensor, wide: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """The nearest float64 or complex128, and what a 64-bit integer has beyond that."""
    if x.dtype not in (torch.int64, torch.uint64):
        return x.to(wide), 0.0
    bits = x.view(torch.int64)
    high = (bits >> 32 if x.dtype == torch.int64 else (bits >> 32) & 0xFFFFFFFF).double() * 2.0**32
    low = (bits & 0xFFFFFFFF).double()
    return (high + low).to(wide), low - ((high + low) - high)


def _gap(
    x: Tensor, y: Tensor, x_rest: Tensor | float, y_rest: Tensor | float
) -> tuple[Tensor, Tensor]:
    """|x - y| rounded, and for integers what that rounding left out."""
    rounded = x - y
    if x.is_complex() or not (isinstance(x_rest, Tensor) or isinstance(y_rest, Tensor)):
        return rounded.abs(), torch.zeros_like(rounded.real)
    taken = rounded - x
    lost = (x - (rounded - taken)) - (y + taken) + (x_rest - y_rest)
    gap = rounded + lost
    return gap.abs(), (lost - (gap - rounded)) * gap.sign()


def _steps(x: Tensor, y: Tensor, scale: float) -> Tensor:
    """The most float64 values between a pair, as unsigned bits."""
    parts = (torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in (x, y))
    bits = ((part * scale).view(torch.int64) for part in parts)
    a, b = (torch.where(each < 0, _SIGN_BIT - each, each) for each in bits)
    return ((a.maximum(b) - a.minimum(b)) ^ _SIGN_BIT).max() ^ _SIGN_BIT


def _summarise_chunk(
    a: Tensor,
    b: Tensor,
    start: int,
    rule: Rule,
    mismatches_only: bool,
    step_scale: float,
    scales: list[float],
) -> tuple[Tensor, Tensor]:
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    (x, x_rest), (y, y_rest) = _split(a, wide), _split(b, wide)
    x_nan, y_nan, finite = x.isnan(), y.isnan(), x.isfinite() & y.isfinite()
    x_inf, y_inf = x.isinf() & ~x_nan, y.isinf() & ~y_nan
    wrong_nan = x_nan ^ y_nan if rule.equal_nan else x_nan | y_nan
    wrong_inf = ~(finite | x_nan | y_nan) & (x != y)
    x, y = x.where(finite, 0), y.where(finite, 0)
    gap, rest = _gap(x, y, x_rest, y_rest)
    # Near the end of the range the gap overflows, though its ratio to the size does not.
    shrink = torch.where((gap + x.abs() + y.abs()).isinf(), 0.25, 1.0).double()
    scaled = gap.where(shrink == 1, (x * shrink - y * shrink).abs())
    size = (y * shrink).abs().maximum((x * shrink).abs()) if rule.symmetric else (y * shrink).abs()
    limit = (torch.maximum if rule.symmetric else torch.add)(size * rule.rtol, shrink * rule.atol)
    wrong = finite & ((scaled > limit) | ((scaled == limit) & (rest > rule.atol_rest)))

    counts, floats = (
        a.new_zeros(layout.COUNT_FIELDS, dtype=torch.int64),
        gap.new_zeros(layout.FLOAT_FIELDS),
    )
    index = torch.arange(start, start + len(a), device=a.device)
    tallied = (wrong, wrong_nan, wrong_inf, x_nan, y_nan, x_inf, y_inf)
    counts[layout.MISMATCHED : layout.EXPECTED_INF + 1] = torch.stack(tallied).sum(1)
    counts[layout.FIRST_MISMATCH] = index.where(wrong | wrong_nan | wrong_inf, NOWHERE).min()
    relative = (scaled / size).where(scaled != 0, 0)
    for field, values, rests in ((layout.MAX_ABS, gap, rest), (layout.MAX_REL, relative, rest * 0)):
        values = values.where(wrong if mismatches_only else finite, -1)
        rests = rests.where(values == values.max(), -math.inf)
        floats[field], floats[field + 1] = values.max(), rests.max()
        counts[field] = index.where(rests == rests.max(), NOWHERE).min()
    if not mismatches_only:
        counts[layout.STEPS] = _steps(x, y, step_scale)
        gap, x, y = (scaled * scales[0] / shrink).where(finite, 0), x * scales[1], y * scales[2]
        pairs = ((gap, gap), (x, x), (y, y), (x, y))
        floats[layout.SQUARES : layout.SQUARES + 4] = torch.stack(
            [torch.vdot(*p).real for p in pairs]
        )
    return counts, floats
