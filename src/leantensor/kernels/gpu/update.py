"""Apply an update rule to a parameter and its states, in one pass over memory."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl

from leantensor.arrays.views import dtype_name
from leantensor.kernels import stochastic_rounding as rounding
from leantensor.kernels import update_rules as rules
from leantensor.kernels.gpu.launch import float_type, launch, power_of_two
from leantensor.kernels.gpu.scalars import float_of, pack_floats, pack_sizes, size_of
from leantensor.kernels.gpu.symbols import jit_formula
from leantensor.kernels.update_rules import Coefficients, RuleFunctions

Tensor = torch.Tensor
_TILE = 1024
_MOST_STATES = 3
_FUNCTIONS = RuleFunctions(
    sqrt=lambda x: x.derive("tl.sqrt({0})"),
    maximum=lambda a, b: a.derive("tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})", b),
    choose=lambda flag, a, b: flag.derive("tl.where({0} != 0, {1}, {2})", a, b),
)
_BITS = rounding.Bits(
    narrowed=lambda x: x.derive("{0}.to(tl.int32)"),
    of_float=lambda x: x.derive("{0}.to(tl.int32, bitcast=True)"),
    as_float=lambda x: x.derive("{0}.to(tl.float32, bitcast=True)"),
    where=lambda flag, a, b: flag.derive("tl.where({0}, {1}, {2})", a, b),
)


def prepare_update(
    rule: int, coefficients: Coefficients, parameter: Tensor, states: Sequence[Tensor],
    gradient: Tensor, rows: Tensor | None, skip_absent: bool, key: Any = None,
) -> Callable[[], None] | None:  # fmt: skip
    """As its namesake for the CPU: a function that makes the update, or None for odd strides.

    A coefficient may be a tensor of one element on the device, and so may the `key` with which
    the parameter is rounded at random.
    """
    totals = states[0].reshape(-1) if rule == rules.ROWWISE_ADAGRAD else None
    tensors = [gradient, parameter, *(states if totals is None else ())]
    tables = _as_tables(tensors, by_row=rows is not None or totals is not None)
    if tables is None or (totals is not None and not totals.is_contiguous()):
        return None
    height, width = tables[1].shape
    given_only = rows is not None and skip_absent
    visits = len(tables[0]) if given_only else height
    columns = power_of_two(width, _TILE)
    column_tiles = 1 if totals is not None else triton.cdiv(width, columns)
    padded = [*tables, *[None] * (_MOST_STATES + 2 - len(tables))]
    steps = [step for table in padded for step in ((0, 0) if table is None else table.stride())]
    programs = triton.cdiv(visits, _TILE // columns) * column_tiles
    run = partial(
        launch, _update, programs, parameter.device,
        *padded, totals, rows, pack_floats(coefficients, parameter.dtype),
        (key,) if torch.is_tensor(key) else pack_sizes([key or 0]),
        visits, len(tables[0]), width, column_tiles, *steps,
        UPDATE=_formula(rule, len(tables) - 2), SLOPE=_slope(), RATE=_rate(),
        ROUND=None if key is None else _rounding(dtype_name(parameter)),
        WORK=float_type(parameter.dtype), GIVEN_ONLY=given_only,
        ROWS=_TILE // columns, COLUMNS=columns,
    )  # fmt: skip
    return run if programs else lambda: None


def _as_tables(tensors: list[Tensor], by_row: bool) -> list[Tensor] | None:
    if not by_row:  # the elements may then be taken in any order, such as that of memory
        order = sorted(range(tensors[1].ndim), key=lambda axis: -tensors[1].stride()[axis])
        tensors = [x.permute(order) for x in tensors]
        if all(x.is_contiguous() for x in tensors):
            return [x.view(1, -1) for x in tensors]
    try:
        return [x.view(x.shape[:1].numel(), x.shape[1:].numel()) for x in tensors]
    except RuntimeError:
        return None


def _coefficients(numbers: Any) -> Coefficients:
    return Coefficients(*(numbers.derive(f"{{0}}[{n}]") for n in range(len(Coefficients._fields))))


@cache
def _formula(rule: int, state_count: int) -> Any:
    def traced(parameter: Any, gradient: Any, lr: Any, numbers: Any, *states: Any) -> list[Any]:
        coefficients = _coefficients(numbers)._replace(lr=lr)
        moved, after = rules.update(
            rule, parameter, gradient, states[:state_count], coefficients, _FUNCTIONS
        )
        return [moved, *after, *states[state_count:]]

    return jit_formula(
        ("parameter", "gradient", "lr", "numbers", "first", "second", "third"), traced
    )


@cache
def _slope() -> Any:
    return jit_formula(
        ("parameter", "gradient", "numbers"),
        lambda p, g, numbers: [rules.descent_gradient(p, g, _coefficients(numbers), _FUNCTIONS)],
    )


@cache
def _rate() -> Any:
    return jit_formula(
        ("total", "mean_square", "numbers"),
        lambda total, square, numbers: rules.row_rate(
            total, square, _coefficients(numbers), _FUNCTIONS
        ),
    )


@cache
def _rounding(dtype: str) -> Any:
    def traced(values: Any, counter: Any, column: Any) -> list[Any]:
        noise = rounding.noise_of(rounding.row_seeds(counter, _BITS), _BITS.narrowed(column))
        return [rounding.rounded(values, noise, dtype, _BITS)]

    return jit_formula(("values", "counter", "column"), traced)


@triton.jit
def _read(
    pointer: tl.tensor,
    row: tl.tensor,
    row_step: tl.tensor,
    column: tl.tensor,
    column_step: tl.tensor,
    keep: tl.tensor,
    like: tl.tensor,
) -> Any:
    values = like
    if pointer is not None:
        values = tl.load(pointer + row * row_step + column * column_step, keep, 0).to(like.dtype)
    return values


@triton.jit
def _write(
    pointer: tl.tensor,
    row: tl.tensor,
    row_step: tl.tensor,
    column: tl.tensor,
    column_step: tl.tensor,
    keep: tl.tensor,
    values: tl.tensor,
) -> None:
    if pointer is not None:
        tl.store(pointer + row * row_step + column * column_step, values, keep)


@triton.jit
def _update(
    gradient_ptr: tl.tensor, parameter_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor,
    third_ptr: tl.tensor, totals_ptr: tl.tensor, rows_ptr: tl.tensor, packed: tl.tuple,
    key: tl.tuple, visits: tl.tensor, count: tl.tensor, width: tl.tensor, column_tiles: tl.tensor,
    gradient_row: tl.tensor, gradient_column: tl.tensor, parameter_row: tl.tensor,
    parameter_column: tl.tensor, first_row: tl.tensor, first_column: tl.tensor,
    second_row: tl.tensor, second_column: tl.tensor, third_row: tl.tensor, third_column: tl.tensor,
    UPDATE: tl.constexpr, SLOPE: tl.constexpr, RATE: tl.constexpr, ROUND: tl.constexpr,
    WORK: tl.constexpr, GIVEN_ONLY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    visit = (program // column_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    live = visit < visits
    row, source, has_gradient = visit, visit, live
    if GIVEN_ONLY:
        row = tl.load(rows_ptr + visit, live, 0)
    elif rows_ptr is not None:  # look each row up among the gradient's
        source, span = visit * 0, program * 0 + count
        while span > 1:
            half = span // 2
            source += tl.where(tl.load(rows_ptr + source + half) <= row, half, 0)
            span -= half
        has_gradient = live & (tl.load(rows_ptr + source, source < count, -1) == row)

    zeros, numbers = tl.zeros((ROWS, COLUMNS), WORK), [float_of(x, WORK) for x in packed]
    lr, start = numbers[0], program % column_tiles * COLUMNS
    stop = start + 1
    if totals_ptr is not None:  # a row's rate needs all its columns, so one program has them
        squares, stop = zeros, start + width
        for begin in range(start, stop, COLUMNS):
            column = (begin + tl.arange(0, COLUMNS).to(tl.int64))[None, :]
            keep = live & (column < width)
            values = _read(parameter_ptr, row, parameter_row, column, parameter_column, keep, zeros)
            slope = _read(
                gradient_ptr,
                source,
                gradient_row,
                column,
                gradient_column,
                keep & has_gradient,
                zeros,
            )
            slope = SLOPE(values, slope, numbers)
            squares += slope * slope
        lr, total = RATE(
            tl.load(totals_ptr + row, live, 1), tl.sum(squares, 1)[:, None] / width, numbers
        )
        tl.debug_barrier()  # other warps may hold copies of a total, and must have read it
        tl.store(totals_ptr + row, total, live)
    while start < stop:
        column = (start + tl.arange(0, COLUMNS))[None, :]
        keep = live & (column < width)
        moved, first, second, third = UPDATE(
            _read(parameter_ptr, row, parameter_row, column, parameter_column, keep, zeros),
            _read(
                gradient_ptr,
                source,
                gradient_row,
                column,
                gradient_column,
                keep & has_gradient,
                zeros,
            ),
            lr,
            numbers,
            _read(first_ptr, row, first_row, column, first_column, keep, zeros),
            _read(second_ptr, row, second_row, column, second_column, keep, zeros),
            _read(third_ptr, row, third_row, column, third_column, keep, zeros),
        )
        if ROUND is not None:
            if key[0].dtype.is_ptr():
                moved = ROUND(moved, tl.load(key[0]) + row, column)
            else:
                moved = ROUND(moved, size_of(key[0]) + row, column)
        _write(parameter_ptr, row, parameter_row, column, parameter_column, keep, moved)
        _write(first_ptr, row, first_row, column, first_column, keep, first)
        _write(second_ptr, row, second_row, column, second_column, keep, second)
        _write(third_ptr, row, third_row, column, third_column, keep, third)
        start += COLUMNS
