"""Apply an update rule to many parameters and their states, in one pass over memory."""

from typing import Any, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, INT32, DType, accumulator_of, float_info
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import (
    Pointer,
    advance,
    load,
    load_first,
    prefetch,
    store,
)
from leantensor.kernels.cpu.base.registry import inline, primitive
from leantensor.kernels.cpu.base.vectors import (
    SCALAR,
    Scalar,
    Vector,
    constant,
    convert,
    lane_numbers,
    lane_sum,
    maximum,
    reinterpret,
    spread,
    sqrt,
    where,
)
from leantensor.kernels.cpu.overlaps import count_below
from leantensor.kernels.cpu.tiles import task_range
from leantensor.kernels.stochastic_rounding import Bits, noise_of, rounded, row_seeds
from leantensor.kernels.update_rules import (
    Coefficients,
    RuleFunctions,
    descent_gradient,
    row_rate,
    update,
)

# A gradient for every row; for some rows and zero for the rest; or for the only rows visited.
DENSE, ALL_ROWS, GIVEN_ROWS = range(3)

# The int64 fields of a parameter's record. The first seven are addresses. From `STEPS` on come the
# steps between rows and between columns, in bytes, of the gradient, the parameter and each state.
GRADIENT, PARAMETER, FIRST, SECOND, THIRD, TOTALS, ROWS, COUNT, RECIPE, KEY = range(10)
WALK, HEIGHT, ROW_BYTES, WIDTH, SIZE, DISTANCE, TOTALS_STEP, STEPS = range(10, 18)
RECORD = STEPS + 10

Table: TypeAlias = tuple[Pointer | None, Scalar, Scalar]  # with its row and column steps, in bytes
Numbers: TypeAlias = tuple[Scalar, ...]  # the fields of `Coefficients`

_INT16 = np.dtype(np.int16)
_FUNCTIONS = RuleFunctions(
    sqrt=sqrt,
    maximum=lambda a, b: where(a != a, a, maximum(a, b)),
    choose=lambda flag, a, b: where(flag != 0, a, b),
)
_BITS = Bits(
    narrowed=lambda x: convert(x, INT32),
    of_float=lambda x: reinterpret(x, INT32),
    as_float=lambda x: reinterpret(x, FLOAT32),
    where=where,
)


def _cells(tables: tuple[Table, ...], row: Scalar, column: Scalar) -> list[Pointer]:
    return [
        advance(pointer, row * row_step + column * column_step)
        for pointer, row_step, column_step in tables
        if pointer is not None
    ]


def _load(pointer: Pointer, count: Scalar | None, lanes: int, dtype: DType) -> Vector:
    vector = load(pointer, lanes) if count is None else load_first(pointer, count, lanes)
    return convert(vector, dtype)


def _coefficients(numbers: Numbers, dtype: DType, lanes: int) -> Coefficients:
    return Coefficients(*(spread(number, dtype, lanes) for number in numbers))


def _flushed(state: Vector) -> Vector:
    """An idle row's state decays into subnormals and sticks there, at many times the cost."""
    return where(abs(state) < float(float_info(state.dtype).tiny), 0, state)


@primitive
def _update_lanes(
    tables: tuple[Table, ...], gradient: Pointer, row: Scalar, coming: Scalar, column: Scalar,
    numbers: Numbers, lr: Scalar, counter: Scalar, rule: int, at_random: int, lanes: int,
) -> None:  # fmt: skip
    """Update `lanes` columns, and prefetch the same columns of a coming row.

    `counter` is the key plus the row. LLVM hashes it once for the row.
    """
    cells = _cells(tables, row, column)
    dtype, loaded = accumulator_of(cells[0].dtype), []
    for cell, later in zip(cells, _cells(tables, coming, column), strict=True):
        loaded.append(convert(load(cell, lanes), dtype))
        prefetch(later)  # one after each load: in a burst they are a fifth slower
    coefficients = _coefficients((lr, *numbers[1:]), dtype, lanes)
    slope = convert(load(gradient, lanes), dtype)
    parameter, states = update(rule, loaded[0], slope, loaded[1:], coefficients, _FUNCTIONS)
    if at_random:
        seeds = row_seeds(counter, _BITS)
        # As `noise_of` these columns, in terms that leave only an addition inside the loop.
        seeds = noise_of(seeds, convert(column, INT32)), seeds[1]
        noise = noise_of(seeds, convert(lane_numbers(lanes), INT32))
        parameter = rounded(parameter, noise, cells[0].dtype.name, _BITS)
        if cells[0].dtype.name == "bfloat16" and cells[0].dtype.isnative:
            # The upper half is exact, which spares the usual rounding.
            cells[0] = Pointer(cells[0].value, _INT16)
            parameter = convert(reinterpret(parameter, INT32) >> 16, _INT16)
    for cell, vector in zip(cells, (parameter, *map(_flushed, states)), strict=True):
        store(cell, vector)


@primitive
def _prefetch_cells(tables: tuple[Table, ...], row: Scalar, column: Scalar) -> None:
    for cell in _cells(tables, row, column):
        prefetch(cell)


@primitive
def _no_squares(parameter: Pointer, lanes: int) -> Vector:
    return constant(0, accumulator_of(parameter.dtype), lanes)


@primitive
def _add_squares(
    squares: Vector, parameter: Pointer, gradient: Pointer, count: Scalar | None, numbers: Numbers
) -> Vector:
    dtype, lanes = squares.dtype, squares.lanes
    values, slope = (_load(cell, count, lanes, dtype) for cell in (parameter, gradient))
    full: Vector = descent_gradient(values, slope, _coefficients(numbers, dtype, lanes), _FUNCTIONS)
    return squares + full * full


@primitive
def _advance_total(total: Pointer, squares: Vector, width: Scalar, numbers: Numbers) -> Scalar:
    dtype = squares.dtype
    mean_square = lane_sum(squares) / convert(width, dtype)
    lr, total[0] = row_rate(
        total[0], mean_square, _coefficients(numbers, dtype, SCALAR), _FUNCTIONS
    )
    return convert(lr, FLOAT64)


@primitive
def _table(null: Pointer | None, record: Pointer, field: int) -> Table:
    steps = record + (STEPS + 2 * field)
    return None if null is None else advance(null, record[field]), steps[0], steps[1]


@primitive
def _numbers(coefficients: Pointer, recipe: Scalar) -> Numbers:
    count = len(Coefficients._fields)
    return tuple(coefficients[recipe * count + field] for field in range(count))


@kernel
def update_rows(
    task: int, tasks: int, work: int, records: Pointer, record_count: int, coefficients: Pointer,
    zeros: Pointer, rows: Pointer, gradient: Pointer, parameter: Pointer,
    first: Pointer | None, second: Pointer | None, third: Pointer | None, totals: Pointer | None,
    RULE: int, AT_RANDOM: int, LANES: int,
) -> None:  # fmt: skip
    """The pointers from `rows` on are null, and only give types to the records' addresses.

    `work` is the bytes of all rows visited. A task takes the rows that start in its share of them.
    """
    share, before = task_range(task, tasks, work), 0
    for number in range(record_count):
        record = records + number * RECORD
        visits = record[COUNT] if record[WALK] == GIVEN_ROWS else record[HEIGHT]
        cost = record[ROW_BYTES]
        low, high = max(share.start - before, 0), min(share.stop - before, visits * cost)
        before += visits * cost
        if low < high:
            tables = (
                _table(parameter, record, PARAMETER), _table(first, record, FIRST),
                _table(second, record, SECOND), _table(third, record, THIRD),
            )  # fmt: skip
            _update_some(
                (low + cost - 1) // cost, (high + cost - 1) // cost, record,
                advance(rows, record[ROWS]), _table(gradient, record, GRADIENT), zeros, tables,
                totals, _numbers(coefficients, record[RECIPE]), RULE, AT_RANDOM, LANES,
            )  # fmt: skip


@inline
def _update_some(
    start: int, stop: int, record: Pointer, rows: Pointer, slope_table: Any, zeros: Pointer,
    tables: Any, totals: Pointer | None, numbers: Numbers, RULE: int, AT_RANDOM: int, LANES: int,
) -> None:  # fmt: skip
    """`rows` holds `count` increasing row numbers. The last row ends after `size` elements."""
    gradient, gradient_row, gradient_column = slope_table
    parameter, parameter_row, parameter_column = tables[0]
    walk, count, width, size = record[WALK], record[COUNT], record[WIDTH], record[SIZE]
    distance, totals_at, totals_row = record[DISTANCE], record[TOTALS], record[TOTALS_STEP]
    key, cursor = record[KEY], count_below(rows, count, start) if walk == ALL_ROWS else 0
    for visit in range(start, stop):
        row, coming = visit, visit + distance
        slopes, step = advance(gradient, visit * gradient_row), gradient_column
        if walk == GIVEN_ROWS:
            row, coming = rows[visit], rows[min(coming, count - 1)]
        elif walk == ALL_ROWS:
            if cursor < count and rows[cursor] == row:
                slopes = advance(gradient, cursor * gradient_row)
                cursor += 1
            else:
                slopes, step = zeros, 0
        columns = min(width, size - row * width)
        whole = columns - columns % LANES
        rate, at = numbers[0], key + row
        if totals is not None:
            values, squares = advance(parameter, row * parameter_row), _no_squares(parameter, LANES)
            for column in range(0, whole, LANES):
                cell = advance(values, column * parameter_column)
                squares = _add_squares(squares, cell, advance(slopes, column * step), None, numbers)
            if whole < columns:
                slope = advance(slopes, whole * step)
                squares = _add_squares(squares, values + whole, slope, columns - whole, numbers)
            prefetch(advance(totals, totals_at + coming * totals_row))
            rate = _advance_total(
                advance(totals, totals_at + row * totals_row), squares, width, numbers
            )
        for column in range(0, whole, LANES):
            slope = advance(slopes, column * step)
            prefetch(advance(slope, distance * gradient_row))
            _update_lanes(
                tables, slope, row, coming, column, numbers, rate, at, RULE, AT_RANDOM, LANES
            )
        if LANES > 1:
            # Narrower vectors finish the row: a masked store would stall the next row's load.
            quads = columns - columns % 4
            for column in range(whole, quads, 4):
                slope = advance(slopes, column * step)
                _update_lanes(
                    tables, slope, row, coming, column, numbers, rate, at, RULE, AT_RANDOM, 4
                )
            for column in range(quads, columns):
                slope = advance(slopes, column * step)
                _update_lanes(
                    tables, slope, row, coming, column, numbers, rate, at, RULE, AT_RANDOM, 1
                )
            _prefetch_cells(tables, coming, columns - 1)  # an unaligned row ends in one more line


@kernel
def fill_records(
    task: int, records: Pointer, addresses: Pointer, rows: Pointer, blanks: Pointer,
    sources: Pointer, count: int,
) -> None:  # fmt: skip
    """After the records comes the work, in bytes."""
    work = 0
    for number in range(count):
        record, own = records + number * RECORD, sources + number * (ROWS + 1)
        for field in range(RECORD):
            record[field] = blanks[number * RECORD + field]
        for field in range(ROWS):
            record[field] = addresses[own[field]] if own[field] >= 0 else 0
        listed = own[ROWS]
        if listed >= 0:
            record[ROWS], record[COUNT] = rows[2 * listed], rows[2 * listed + 1]
        visits = record[COUNT] if record[WALK] == GIVEN_ROWS else record[HEIGHT]
        work += visits * record[ROW_BYTES]
    records[count * RECORD] = work
