"""The checks that need only shapes and dtypes, so that they also run while torch traces."""

from typing import Any

from leantensor.arrays.checks import FLOATS, INTEGERS
from leantensor.arrays.views import dtype_name
from leantensor.kernels import segment_modes as kernels

MODES = {
    "sum": kernels.SUM,
    "mean": kernels.MEAN,
    "sqrt_n": kernels.SQRT_N,
    "max": kernels.MAX,
    "min": kernels.MIN,
}


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(map(repr, MODES))}")


def check_data(name: str, data: Any, mode: str) -> None:
    check_mode(mode)
    dtype = dtype_name(data)
    if dtype not in FLOATS and (dtype not in INTEGERS or mode in ("mean", "sqrt_n")):
        allowed = ", ".join(FLOATS) + ("" if mode in ("mean", "sqrt_n") else " and integers")
        raise TypeError(f"{name} has dtype {dtype}; mode {mode!r} takes {allowed}")
    if data.ndim == 0:
        raise ValueError(f"{name} is a scalar; it must have at least one axis")


def check_ids(name: str, ids: Any, ranks: tuple[int, ...] = (1,)) -> None:
    # An empty list has no dtype of its own.
    if dtype_name(ids) not in INTEGERS and 0 not in ids.shape:
        raise TypeError(f"{name} has dtype {dtype_name(ids)}; it must hold integers")
    if ids.ndim not in ranks:
        allowed = " or ".join(f"{rank}-D" for rank in ranks)
        raise ValueError(f"{name} has shape {tuple(ids.shape)}; it must be {allowed}")


def check_weights(
    name: str, weights: Any, shape: tuple[int, ...], data: Any, mode: str, *, heads: bool = False
) -> None:
    """With `heads`, the shape may go on with the first axes of a row."""
    if mode in ("max", "min"):
        raise ValueError(f"{name} was given with mode {mode!r}; it needs 'sum', 'mean' or 'sqrt_n'")
    given, row = tuple(weights.shape), tuple(data.shape[1:]) if heads else ()
    extra = row[: max(0, len(given) - len(shape))]
    if given != (*shape, *extra) or 0 in extra:
        by_head = f", or {(*shape, row[0])}, one per id and head" if row and row[0] else ""
        raise ValueError(f"{name} has shape {given}; it must be {shape}, one per id{by_head}")
    allowed = INTEGERS if dtype_name(data) in INTEGERS else FLOATS + INTEGERS
    if dtype_name(weights) not in allowed and 0 not in shape:
        raise TypeError(
            f"{name} has dtype {dtype_name(weights)}; with {dtype_name(data)} rows it must be "
            f"one of {', '.join(allowed)}"
        )
