"""Operators that make a tensor: constants, ranges and random draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.graph.operators.axes import ints
from leantensor.graph.operators.registry import operator
from leantensor.graph.structure import numpy_dtype
from leantensor.program.dtypes import is_float, round_to
from leantensor.program.error_models import MOVES, RANDOM, Call, summing
from leantensor.program.manner import as_terms, sums_plainly


def _any_empty_form(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """It has no value to get wrong, and its readers check its shape.

    As a model's output, which it seldom really is, OpenVINO makes it a scalar.
    """
    return call.results if call.results[0].size else got


@operator("Constant", MOVES.but(closest=_any_empty_form))
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Array:
    for forms, dtype in (
        ((value, sparse_value), None),
        ((value_float, value_floats), np.float32),
        ((value_int, value_ints), np.int64),
        ((value_string, value_strings), object),
    ):
        for form in forms:
            if form is not None:
                return np.asarray(form, dtype)
    raise ValueError("Constant has no value attribute")


@operator("ConstantOfShape", MOVES.but(sizes=(0,)))
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    if value is None:
        return np.zeros(ints(shape), np.float32)
    return np.full(ints(shape), value.reshape(()), value.dtype)


# All three inputs decide the length. Kernels add the step again and again.
@operator(
    "Range", summing(lambda call: call.results[0].size, settings=(0, 1, 2), hard=(), sizes=(0, 1))
)
def number_range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("delta must not be zero")
    if is_float(start.dtype):
        result = np.arange(math.ceil((end - first) / step), dtype=FLOAT64)
    else:
        result = np.arange(-((first - end) // step), dtype=np.int64)
    if sums_plainly():
        return np.add.accumulate(as_terms(np.where(result == 0, first, step)))
    result *= step
    result += first
    return result


@operator("Dropout", MOVES, since=7)
def dropout_with_float_mask(x: Array, *, ratio: float, output_count: int) -> tuple[Array, ...]:
    return (x,) if output_count == 1 else (x, np.ones_like(x))


def _drops(inputs: Sequence[Any]) -> bool:
    _, ratio, training = (*inputs, None, None, None)[:3]
    return training is not None and bool(training) and (ratio is None or bool(ratio))


@operator("Dropout", MOVES.but(random=_drops), since=10)
def dropout(
    x: Array,
    ratio: Array | float | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
) -> tuple[Array, Array]:
    rate = 0.5 if ratio is None else float(np.asarray(ratio).item())
    if training_mode is None or not training_mode or rate == 0:
        return x, np.broadcast_to(True, x.shape)
    kept = np.asarray(_random_state(seed).uniform(size=x.shape) >= rate)
    return round_to(np.asarray(x.astype(FLOAT64) * kept / (1 - rate)), x.dtype), kept


@operator("Multinomial", RANDOM)
def multinomial(logits: Array, *, dtype: int, sample_size: int, seed: float | None = None) -> Array:
    # The largest of the logits plus Gumbel noise is distributed as their softmax.
    state = _random_state(seed)
    wide = logits.astype(FLOAT64)
    result = np.empty((len(logits), sample_size), numpy_dtype(dtype))
    for sample in range(sample_size):
        result[:, sample] = (wide + state.gumbel(size=logits.shape)).argmax(1)
    return result


def _random_state(seed: float | None) -> np.random.RandomState:
    return np.random.RandomState(None if seed is None else int(seed) % 2**32)
