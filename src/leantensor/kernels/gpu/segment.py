"""Gather, scale, reduce and cast the rows of segments, without atomics.

Real ids are skewed, so a long segment must not hold up one program. There are three passes:
1. Each run of `_PIECE` entries that lies wholly inside a segment is reduced by its own programs.
2. Short segments are reduced, several to a program. A long one is only noted.
3. Each long segment gets programs with tall tiles, which add its pieces and its other entries.

The order of additions depends on the offsets alone, so results repeat exactly.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from leantensor.kernels import segment_modes as modes
from leantensor.kernels.gpu.launch import float_type, launch, power_of_two
from leantensor.kernels.gpu.scalars import pack_sizes, size_of
from leantensor.kernels.segment_modes import DeviceEntries

Tensor = torch.Tensor
_PIECE = 512
_TILE = 2048  # elements that a program has in flight
_MOST_COLUMNS = 256
_MOST_ROWS = 8  # of one short segment, in flight
_MOST_TURNS = 32  # of the loop over a short segment
_LINE_BYTES = 128  # a tall tile is one cache line wide

PIECES, SHORT, LONG = map(tl.constexpr, range(3))
MEAN, SQRT_N, MAX, MIN, FIRST_MATCH, SUM_OF_WINS = map(
    tl.constexpr,
    (modes.MEAN, modes.SQRT_N, modes.MAX, modes.MIN, modes.FIRST_MATCH, modes.SUM_OF_WINS),
)


def reduce_segments(
    out: Tensor,
    table: Tensor,
    entries: DeviceEntries,
    mode: int,
    failed: Tensor,
    matches: Tensor | None = None,
) -> None:
    """Fill the 2-D `out`. A bad index is skipped, and like a bad offset sets `failed[0]`."""
    segments, width = out.shape
    total_dtype, start = _accumulator(out.dtype, mode)
    # Whole multiples of a constant let the compiler prove that 128-bit loads are aligned.
    unit = math.gcd(16 // table.element_size(), width, table.stride(0), out.stride(0))
    pieces = entries.size // _PIECE
    # Less than a piece is not worth three launches: then every segment counts as short.
    rows = power_of_two(entries.size // max(segments, 1), _MOST_ROWS) if pieces else _MOST_ROWS
    long = rows * _MOST_TURNS if pieces else _PIECE
    slots = triton.cdiv(entries.size, long)
    partials = table.new_empty((max(pieces, 1), width), dtype=total_dtype)
    divisors = table.new_empty(max(pieces, 1), dtype=torch.float64)
    owners = table.new_empty(max(slots, 1), dtype=torch.int64)

    def run(stage: Any, tiles: int, packed: int, rows: int, columns: int) -> None:
        launch(
            _reduce, tiles * triton.cdiv(width, columns), out.device,
            out, table, entries.indices, entries.offsets, entries.weights, matches, entries.tags,
            partials, divisors, owners, failed,
            pack_sizes((segments, len(table), entries.size, long)), entries.padding,
            width // unit, out.stride(0) // unit, table.stride(0) // unit, table.stride(1),
            MODE=mode, START=start, UNIT=unit, PIECE=_PIECE, STAGE=stage.value,
            SEGMENTS=packed, ROWS=rows, COLUMNS=columns,
        )  # fmt: skip

    columns = power_of_two(width, _MOST_COLUMNS)
    packed = power_of_two(segments, min(256, _TILE // (rows * columns)))
    line = power_of_two(width, _LINE_BYTES // table.element_size())
    tall = (1, min(_TILE // line, _PIECE), line)
    if pieces:
        run(PIECES, pieces, *tall)
    run(SHORT, triton.cdiv(segments, packed), packed, rows, columns)
    if pieces:
        run(LONG, slots, *tall)


def _accumulator(dtype: torch.dtype, mode: int) -> tuple[torch.dtype, float]:
    """The type of a running total, and what it starts from."""
    if dtype.is_floating_point:
        dtype, limits = torch.promote_types(dtype, torch.float32), (-math.inf, math.inf)
    else:
        dtype = dtype if dtype == torch.uint64 else torch.int64
        limits = (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return dtype, {modes.MAX: limits[0], modes.MIN: limits[1], modes.FIRST_MATCH: limits[1]}.get(
        mode, 0
    )


@triton.jit
def _combine(total: tl.tensor, values: tl.tensor, MODE: tl.constexpr) -> Any:
    if MODE == MAX:
        total = tl.where((values > total) | (values != values), values, total)
    elif MODE == MIN or MODE == FIRST_MATCH:
        total = tl.where((values < total) | (values != values), values, total)
    else:
        total += values
    return total


@triton.jit
def _fold_rows(totals: tl.tensor, MODE: tl.constexpr) -> Any:
    if MODE == MAX or MODE == MIN or MODE == FIRST_MATCH:
        total = tl.max(totals, 1) if MODE == MAX else tl.min(totals, 1)
        if totals.dtype.is_floating():  # those ignore NaN; this sum is NaN or 0
            nans = tl.sum(tl.where(totals != totals, totals, 0), 1)
            total = tl.where(nans != nans, nans, total)
    else:
        total = tl.sum(totals, 1)
    return total


@triton.jit
def _segment_holding(offsets_ptr: tl.tensor, segments: tl.tensor, position: tl.tensor) -> Any:
    low = position * 0
    high = low + segments
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(offsets_ptr + middle) <= position
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def _bounds(offsets_ptr: tl.tensor, segment: tl.tensor, exists: tl.tensor, count: tl.tensor) -> Any:
    """A segment with bad offsets is empty."""
    start = tl.load(offsets_ptr + segment, exists, 0).to(tl.int64)
    stop = tl.load(offsets_ptr + segment + 1, exists, 0).to(tl.int64)
    is_bad = (start < 0) | (stop < start) | (stop > count) | ((segment == 0) & (start != 0))
    return tl.where(is_bad, 0, start), tl.where(is_bad, 0, stop), is_bad


@triton.jit
def _reduce(
    out_ptr: tl.tensor, table_ptr: tl.tensor, indices_ptr: tl.tensor, offsets_ptr: tl.tensor,
    weights_ptr: tl.tensor, matches_ptr: tl.tensor, tags_ptr: tl.tensor, partials_ptr: tl.tensor,
    divisors_ptr: tl.tensor, owners_ptr: tl.tensor, failed_ptr: tl.tensor, sizes: tl.tuple,
    padding: tl.tensor, width_units: tl.tensor, out_units: tl.tensor, row_units: tl.tensor,
    column_step: tl.tensor, MODE: tl.constexpr, START: tl.constexpr, UNIT: tl.constexpr,
    PIECE: tl.constexpr, STAGE: tl.constexpr, SEGMENTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks are (segment, row, column). The first pass fills `partials`, the others `out`.

    No two segments of `long` entries or more start in the same run of that many, so `owners` has
    a slot for each run. It is not cleared: the segment that a slot names must prove its claim.
    """
    segments, table_rows, count, long = [size_of(word) for word in sizes]
    width, program = tl.cast(width_units, tl.int64) * UNIT, tl.program_id(0).to(tl.int64)
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    number = program // column_tiles
    if STAGE == PIECES:
        segment = _segment_holding(offsets_ptr, segments, number * PIECE)
    elif STAGE == SHORT:
        segment = number * SEGMENTS + tl.arange(0, SEGMENTS)
    else:
        segment = tl.load(owners_ptr + number)
    exists = (segment >= 0) & (segment < segments)
    start, stop, is_bad = _bounds(offsets_ptr, segment, exists, count)
    is_long = stop - start >= long
    first_piece = (start + PIECE - 1) // PIECE
    pieces = tl.maximum(stop // PIECE - first_piece, 0)
    if STAGE == SHORT:
        tl.store(failed_ptr + segment * 0, 1, is_bad)
        tl.store(owners_ptr + start // long, segment, is_long)
        length = tl.where(is_long, 0, stop - start)
    else:
        if STAGE == PIECES:
            has_work = (first_piece <= number) & (number < first_piece + pieces)
            start, length = number * PIECE, PIECE
        else:
            has_work, length = is_long & (start // long == number), stop - start - pieces * PIECE
        if not has_work:
            return
        alone = tl.zeros((1,), tl.int64)
        segment, start, length, exists = segment + alone, start + alone, length + alone, alone == 0

    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    in_row, lane = (column < width)[None, None, :], tl.arange(0, ROWS)[None, :]
    totals = tl.full((SEGMENTS, ROWS, COLUMNS), START, partials_ptr.dtype.element_ty)
    divisors = tl.zeros((SEGMENTS, ROWS), tl.float64)
    longest, done = tl.max(length), number * 0
    while done < longest:
        position, live = start[:, None] + done + lane, done + lane < length[:, None]
        if STAGE == LONG:  # step over the pieces
            position += tl.where(position >= first_piece * PIECE, pieces * PIECE, 0)
        row = (
            position
            if indices_ptr is None
            else tl.load(indices_ptr + position, live, 0).to(tl.int64)
        )
        outside = live & ((row < 0) | (row >= table_rows))
        tl.store(failed_ptr + row * 0, 1, outside)
        live = live & ~outside & (row != padding)
        cells, keep = (
            row[:, :, None] * row_units * UNIT + column * column_step,
            live[:, :, None] & in_row,
        )
        values = tl.load(table_ptr + cells, keep, 0)
        if MODE == FIRST_MATCH:
            extreme = tl.load(
                matches_ptr + segment[:, None, None] * width + column,
                exists[:, None, None] & in_row,
            )
            wide, extreme = values.to(tl.float64), extreme.to(tl.float64)
            keep = keep & ((wide == extreme) | (wide != wide))
            values = position[:, :, None]
        elif MODE == SUM_OF_WINS:
            winner = tl.load(matches_ptr + row[:, :, None] * width + column, keep, -1)
            keep = keep & (winner == tl.load(tags_ptr + position, live, 0)[:, :, None])
        values, weight = values.to(totals.dtype), live.to(tl.float64)
        if weights_ptr is not None:
            factor = tl.load(weights_ptr + position, live, 0)
            values, weight = values * factor.to(totals.dtype)[:, :, None], factor.to(tl.float64)
        totals = tl.where(keep, _combine(totals, values, MODE), totals)
        divisors += weight * weight if MODE == SQRT_N else weight
        done += ROWS
    if STAGE == LONG:
        done = number * 0
        while done < pieces:
            piece, is_piece = first_piece + done + lane, done + lane < pieces
            wanted = is_piece[:, :, None] & in_row
            partial = tl.load(partials_ptr + piece[:, :, None] * width + column, wanted, 0)
            totals = tl.where(wanted, _combine(totals, partial, MODE), totals)
            divisors += tl.load(divisors_ptr + piece, is_piece, 0)
            done += ROWS

    total, divisor = _fold_rows(totals, MODE), tl.sum(divisors, 1)
    written = exists[:, None] & (column < width)[None, :]
    if STAGE == PIECES:
        tl.store(partials_ptr + (number * width + column)[None, :], total, written)
        tl.store(divisors_ptr + number + tl.arange(0, 1), divisor, exists)
    else:
        if MODE == SQRT_N:
            divisor = tl.sqrt(divisor)
        if MODE == MEAN or MODE == SQRT_N:
            total = (total.to(tl.float64) / tl.where(divisor != 0, divisor, 1)[:, None]).to(
                totals.dtype
            )
        if MODE == MEAN or MODE == SQRT_N or MODE == MAX or MODE == MIN:
            total = tl.where(divisor[:, None] != 0, total, 0)
        tl.store(out_ptr + segment[:, None] * out_units * UNIT + column, total, written)


def add_row_dots(dots: Tensor, table: Tensor, rows: Tensor, grad: Tensor, segments: Tensor) -> None:
    """`dots[i] += table[rows[i]] · grad[segments[i]]`, skipping rows at or past the table's end."""
    columns = power_of_two(table.shape[1], _MOST_COLUMNS)
    height = min(256, _TILE // columns)
    launch(
        _add_row_dots, triton.cdiv(len(dots), height), dots.device,
        dots, table, rows, grad, segments, len(dots), *table.shape, *table.stride(), *grad.stride(),
        WORK=float_type(table.dtype), ENTRIES=height, COLUMNS=columns,
    )  # fmt: skip


@triton.jit
def _add_row_dots(
    dots_ptr: tl.tensor, table_ptr: tl.tensor, rows_ptr: tl.tensor, grad_ptr: tl.tensor,
    segments_ptr: tl.tensor, count: tl.tensor, table_rows: tl.tensor, width: tl.tensor,
    row_step: tl.tensor, column_step: tl.tensor, grad_row_step: tl.tensor,
    grad_column_step: tl.tensor, WORK: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.load(rows_ptr + entry, entry < count, 0).to(tl.int64)
    live = (entry < count) & (row < table_rows)
    segment = tl.load(segments_ptr + entry, live, 0).to(tl.int64)
    totals = tl.zeros((ENTRIES, COLUMNS), WORK)
    for start in range(0, tl.cast(width, tl.int64), COLUMNS):
        column = (start + tl.arange(0, COLUMNS).to(tl.int64))[None, :]
        keep = live[:, None] & (column < width)
        values = tl.load(table_ptr + row[:, None] * row_step + column * column_step, keep, 0)
        factors = tl.load(
            grad_ptr + segment[:, None] * grad_row_step + column * grad_column_step, keep, 0
        )
        totals += values.to(WORK) * factors.to(WORK)
    tl.store(dots_ptr + entry, tl.load(dots_ptr + entry, live, 0) + tl.sum(totals, 1), live)
