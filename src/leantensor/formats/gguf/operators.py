"""ggml's operations, each with what a right kernel may get wrong.

An array has four axes, the slowest first. An operation takes a `Setup` and then its sources.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType, named_dtype
from leantensor.formats.gguf.file import GgmlType
from leantensor.graph.operators.standard.activations import gelu
from leantensor.program.error_models import (
    APPROXIMATES,
    ARITHMETIC,
    DISCRETE,
    MOVES,
    NEAR_ONE,
    Call,
    ErrorModel,
    normalising,
    summing,
)
from leantensor.program.operator import Operator

_HALVES = {"F16": np.dtype(np.float16), "BF16": named_dtype("bfloat16")}
_ROUNDOFFS = {"F16": 2.0**-11, "BF16": 2.0**-8}
_EVEN = math.sqrt(12)  # A step over this is the standard deviation of rounding to it.
_NEOX = 2
_BLOCK = 2**21  # elements of a weight that are widened at a time


class Setup(NamedTuple):
    """What a node has beside the values of its sources."""

    settings: Sequence[int]
    shape: tuple[int, ...]  # of the result
    storages: Sequence[GgmlType | None]  # of the sources
    storage: GgmlType  # of the result
    work: DType = FLOAT64

    def real(self, at: int) -> float:
        return float(struct.unpack("f", struct.pack("i", self.settings[at]))[0])


Computation = Callable[..., Array]
_TABLE: dict[str, tuple[Computation, ErrorModel]] = {}


class GgmlOperator(Operator):
    source = "leantensor"

    def __init__(self, operation: str, setup: Setup) -> None:
        """Raises NotImplementedError."""
        if operation not in _TABLE:
            raise NotImplementedError(f"the reference lacks {operation}")
        self._function, model = _TABLE[operation]
        if model is MOVES and (setup.storage.block > 1):
            model = _TO_LEVELS
        super().__init__(operation, model, {"setup": setup})

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        result = self._compute(inputs, FLOAT32)
        return [result.astype(FLOAT32, copy=False) if result.dtype.kind == "f" else result]

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        return [self._compute(inputs, FLOAT64)], [FLOAT32]

    def _compute(self, inputs: Sequence[Any], work: DType) -> Array:
        setup = self.attributes["setup"]._replace(work=work)
        is_lazy = (
            self.error_model.multiplies or self.error_model is MOVES
        )  # Those have the weights.
        wide = (
            x if is_lazy or x is None or x.dtype.kind != "f" else x.astype(work, copy=False)
            for x in inputs
        )
        return self._function(setup, *wide)


def _operation(names: str, model: ErrorModel) -> Callable[[Computation], Computation]:
    def register(function: Computation) -> Computation:
        _TABLE.update(dict.fromkeys(names.split(), (function, model)))
        return function

    return register


def _spreading(function: Callable[..., Array | float | None]) -> Callable[[Call], Any]:
    return lambda call: function(call.attributes["setup"], call.results[0], *call.inputs)


def _width(call: Call) -> float:
    return float(call.inputs[0].shape[-1])


def _repeated(x: Array, shape: Sequence[int]) -> Array:
    """ggml broadcasts by repeating the whole of an axis."""
    counts = [n // m if m > 1 else 1 for n, m in zip(shape, x.shape, strict=True)]
    return np.tile(x, counts) if max(counts) > 1 else x


def _for_each_head(x: Array, shape: Sequence[int]) -> Array:
    """In a product, neighbouring heads share one."""
    for axis in (0, 1):
        if 1 < x.shape[axis] < shape[axis]:
            x = np.repeat(x, shape[axis] // x.shape[axis], axis)
    return x


def _variance(x: Array, storage: GgmlType | None) -> Array | None:
    """Of each activation beside such a weight. Beside levels, it has 8 bits in like blocks."""
    if storage is None or (storage.block == 1 and storage.name not in _ROUNDOFFS):
        return None
    if storage.block == 1:
        return np.asarray(np.square(x * _ROUNDOFFS[storage.name]) / 3 + 2.0**-50)
    blocks = x.reshape(*x.shape[:-1], -1, storage.block)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    return np.asarray(np.square(steps / _EVEN) + np.square(blocks * 2.0**-11) / 3).reshape(x.shape)


def _stored(setup: Setup, x: Array) -> Array:
    half = _HALVES.get(setup.storage.name)
    return x if half is None else x.astype(half).astype(FLOAT32)


def _level_spread(setup: Setup, result: Array, *_: Any) -> Array:
    blocks = result.reshape(*result.shape[:-1], -1, setup.storage.block)
    steps = np.abs(blocks).max(-1, keepdims=True) * 2.0 ** (1 - int(setup.storage.name[1]))
    return np.broadcast_to(steps * 1.25 / _EVEN, blocks.shape).reshape(result.shape)


_TO_LEVELS = ErrorModel(worst=32, typical=4, spread=_spreading(_level_spread))


@_operation("CONT CPY DUP", MOVES)
def _copy(setup: Setup, x: Array, *_: Any) -> Array:
    return _stored(setup, x.reshape(setup.shape))


@_operation("SET_ROWS", MOVES)
def _rows_to_set(setup: Setup, rows: Array, *_: Any) -> Array:
    """Only those rows. `places_of_rows` says where they go."""
    return _stored(setup, rows)


def places_of_rows(rows: Array, indices: Array) -> tuple[Array, ...]:
    outer, inner = np.indices(rows.shape[:2], sparse=True)
    chosen = indices[0][outer % indices.shape[1], inner % indices.shape[2]]
    return outer[..., None], inner[..., None], chosen


@_operation("GET_ROWS", MOVES)
def _get_rows(setup: Setup, table: Array, indices: Array) -> Array:
    outer, inner = np.indices(indices.shape[1:3], sparse=True)
    return np.asarray(table[outer[..., None], inner[..., None], indices[0]])


@_operation("REPEAT", MOVES)
def _repeat(setup: Setup, x: Array) -> Array:
    return np.broadcast_to(_repeated(x, setup.shape), setup.shape)


@_operation("CONCAT", MOVES)
def _concat(setup: Setup, a: Array, b: Array) -> Array:
    return np.concatenate([a, b], 3 - setup.settings[0])


def _pairwise(function: Computation) -> Computation:
    return lambda setup, a, b: function(a, _repeated(b, a.shape))


def _elementwise(function: Computation) -> Computation:
    return lambda setup, x: function(x)


def _gated(function: Computation) -> Computation:
    def compute(setup: Setup, x: Array, other: Array | None = None) -> Array:
        gate, up = (
            (x, other) if other is not None else np.split(x, 2, -1)[:: 1 - 2 * setup.settings[1]]
        )
        return np.asarray(function(gate) * up)

    return compute


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _from_a_table(shape: Callable[[Computation], Computation]) -> ErrorModel:
    """On a CPU, GELU is looked up by its input in float16, and the table holds float16 too."""

    def spread(setup: Setup, _: Array, *sources: Array) -> Array:
        size = shape(
            lambda x: np.abs(x) * (x > -4) + np.abs(gelu(x.clip(-8), approximate="tanh")) + 2.0**-13
        )(setup, *sources)
        return np.asarray(np.abs(size) * 2.0**-11 / 2)

    return NEAR_ONE.but(spread=_spreading(spread))


_ACTIVATIONS: dict[tuple[str, str], Computation] = {
    ("SILU", "SWIGLU"): lambda x: x * _sigmoid(x),
    ("GELU", "GEGLU"): lambda x: gelu(x, approximate="tanh"),
    ("GELU_ERF", "GEGLU_ERF"): lambda x: gelu(x, approximate="none"),
    ("RELU", "REGLU"): lambda x: np.maximum(x, 0),
}
for _names, _function in _ACTIVATIONS.items():
    for _name, _shape in zip(_names, (_elementwise, _gated), strict=True):
        _operation(_name, _from_a_table(_shape) if _names[0] == "GELU" else ErrorModel())(
            _shape(_function)
        )
for _name, _function in {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
}.items():
    _operation(_name, ARITHMETIC.but(correctly_rounded=True))(_pairwise(_function))
_PLAIN: dict[str, Computation] = {
    "TANH": np.tanh,
    "SIGMOID": _sigmoid,
    "EXP": np.exp,
    "SQR": np.square,
    "SQRT": np.sqrt,
    "NEG": np.negative,
    "LOG": np.log,
}
for _name, _function in _PLAIN.items():
    _operation(_name, APPROXIMATES)(_elementwise(_function))


@_operation("SCALE", ARITHMETIC)
def _scale(setup: Setup, x: Array) -> Array:
    return x * setup.real(0) + setup.real(1)


@_operation("CLAMP", ARITHMETIC)
def _clamp(setup: Setup, x: Array) -> Array:
    return np.clip(x, setup.real(0), setup.real(1))


@_operation("ADD_ID", ARITHMETIC)
def _add_by_id(setup: Setup, x: Array, table: Array, ids: Array) -> Array:
    return np.asarray(x + table[0, 0][ids[0]])


@_operation("SUM_ROWS", summing(_width))
def _sum_rows(setup: Setup, x: Array) -> Array:
    return np.asarray(x.sum(-1, keepdims=True))


@_operation("RMS_NORM", normalising(_width))
def _rms_norm(setup: Setup, x: Array) -> Array:
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + setup.real(0)))


@_operation("NORM", normalising(_width))
def _norm(setup: Setup, x: Array) -> Array:
    return _rms_norm(setup, x - x.mean(-1, keepdims=True))


@_operation("L2_NORM", normalising(_width))
def _l2_norm(setup: Setup, x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), setup.real(0)))


def _equally_sorted(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """Ties may come in any order, and so may the top ones."""
    (x,), (ours,), (theirs,) = call.inputs, call.results, got
    if theirs.shape != ours.shape or not ((theirs >= 0) & (theirs < x.shape[-1])).all():
        return call.results
    picked = [np.take_along_axis(x, each, -1) for each in (ours, theirs)]
    picked = [np.sort(each) for each in picked] if ours.shape != x.shape else picked
    is_right = (picked[0] == picked[1]).all(-1) & np.diff(np.sort(theirs)).all(-1)
    return [np.where(is_right[..., None], theirs, ours)]


@_operation("ARGSORT", DISCRETE.but(closest=_equally_sorted))
def _argsort(setup: Setup, x: Array) -> Array:
    return np.argsort(-x if setup.settings[0] else x, kind="stable").astype(np.int32)


@_operation("TOP_K", DISCRETE.but(closest=_equally_sorted))
def _top_k(setup: Setup, x: Array) -> Array:
    return np.argsort(-x, kind="stable")[..., : setup.shape[-1]].astype(np.int32)


def _product(weight: Array, x: Array, work: DType, power: int = 1) -> Array:
    weight, x = _for_each_head(weight, x.shape), x.astype(work, copy=False)
    step = max(_BLOCK // max(weight[:, :, :1].size, 1), 1)
    blocks = (
        weight[:, :, at : at + step].astype(work, copy=False)
        for at in range(0, weight.shape[2], step)
    )
    return np.concatenate([x @ (y if power == 1 else y * y).swapaxes(2, 3) for y in blocks], -1)


def _expert_product(weight: Array, x: Array, ids: Array, work: DType, power: int = 1) -> Array:
    x = np.broadcast_to(x[0], (*ids.shape[2:], x.shape[-1]))
    result = np.zeros((*x.shape[:2], weight.shape[2]), work)
    for expert in np.unique(ids):
        chosen = ids[0, 0] == expert
        result[chosen] = _product(
            weight[:, expert : expert + 1], x[chosen][None, None], work, power
        )[0, 0]
    return result[None]


def _of_narrowed_activations(product: Computation) -> ErrorModel:
    def spread(setup: Setup, _: Array, weight: Array, x: Array, *ids: Array) -> Array | None:
        variance = _variance(x, setup.storages[0])
        return None if variance is None else np.sqrt(product(weight, variance, *ids, FLOAT32, 2))

    return summing(_width, sums=False, multiplies=True, spread=_spreading(spread))


@_operation("MUL_MAT", _of_narrowed_activations(_product))
def _mul_mat(setup: Setup, weight: Array, x: Array) -> Array:
    # It is not worth widening weights whose activations may have only 8 bits.
    is_coarse = bool(setup.storages[0] and setup.storages[0].block > 1)
    return _product(weight, x, FLOAT32 if is_coarse else setup.work).astype(setup.work, copy=False)


@_operation("MUL_MAT_ID", _of_narrowed_activations(_expert_product))
def _mul_mat_id(setup: Setup, weight: Array, x: Array, ids: Array) -> Array:
    return _expert_product(weight, x, ids, setup.work)


def _angles(setup: Setup, positions: Array, factors: Array | None) -> tuple[Array, float]:
    """For each token and pair, with the factor that YaRN gives their sizes."""
    _, width, mode, no_truncation, trained = setup.settings[:5]
    base, scale, mix, size, fast, slow = map(setup.real, range(5, 11))
    if mode not in (0, _NEOX) or setup.settings[15]:
        raise NotImplementedError(f"the reference lacks the rotary mode {mode}")
    pairs = np.arange(width // 2)
    plain = np.outer(
        positions,
        base ** (-2 * pairs / width) / (1 if factors is None else factors.ravel()[: width // 2]),
    )
    if not mix:
        return plain[:, None] * scale, size
    low, high = (
        width * math.log(trained / (x * 2 * math.pi)) / (2 * math.log(base)) for x in (fast, slow)
    )
    low, high = (low, high) if no_truncation else (math.floor(low), math.ceil(high))
    low, high = max(low, 0), min(high, width - 1)
    ramp = mix * (1 - np.clip((pairs - low) / max(high - low, 0.001), 0, 1))
    return (plain * (scale * (1 - ramp) + ramp))[:, None], size * (1 - 0.1 * math.log(scale))


def _pairs(setup: Setup) -> tuple[slice, slice]:
    width = setup.settings[1]
    if setup.settings[2] == _NEOX:
        return slice(width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


def _angle_spread(
    setup: Setup, result: Array, x: Array, positions: Array, factors: Array | None = None
) -> Array:
    """Each angle is the last one times a ratio, in float32."""
    angles, _ = _angles(setup, positions, factors)
    first, second = _pairs(setup)
    spread, errors = np.zeros_like(result), angles * (np.arange(angles.shape[-1]) + 4) * 2.0**-24
    spread[..., first] = spread[..., second] = (
        np.hypot(result[..., first], result[..., second]) * errors
    )
    return spread


@_operation("ROPE", ErrorModel(spread=_spreading(_angle_spread)))
def _rope(setup: Setup, x: Array, positions: Array, factors: Array | None = None) -> Array:
    angles, size = _angles(setup, positions, factors)
    cos, sin = ((f(angles) * size).astype(x.dtype) for f in (np.cos, np.sin))
    (first, second), result = _pairs(setup), x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def _shares(scores: Array, mask: Array | None, most_bias: float, sinks: Array | None) -> Array:
    if mask is not None:
        heads = np.arange(scores.shape[1])
        whole = 2 ** int(math.log2(len(heads)))
        powers = np.where(heads < whole, heads + 1, heads - whole + 0.5)
        slopes = (2.0 ** (-most_bias / whole * powers)).astype(scores.dtype)[:, None, None]
        scores = scores + slopes * _repeated(mask[:, :, : scores.shape[2]], scores.shape)
    top = scores.max(-1, keepdims=True)
    extra = -np.inf if sinks is None else sinks.reshape(-1, 1, 1)
    top = np.maximum(top, extra)
    powers = np.exp(scores - top)
    return np.asarray(powers / (powers.sum(-1, keepdims=True) + np.exp(extra - top)))


@_operation("SOFT_MAX", normalising(_width, sums=False, typical=16))
def _softmax(
    setup: Setup, x: Array, mask: Array | None = None, sinks: Array | None = None
) -> Array:
    return _shares(x * setup.real(0), mask, setup.real(1), sinks)


def _attended(setup: Setup, q: Array, k: Array, mask: Array | None, sinks: Array | None) -> Array:
    scores, cap = _product(k, q, setup.work) * setup.real(0), setup.real(2)
    return _shares(cap * np.tanh(scores / cap) if cap else scores, mask, setup.real(1), sinks)


def _attention_spread(
    setup: Setup,
    result: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """The queries are stored as the keys are, and a CPU sums float16 values in float16."""
    shares = _attended(setup._replace(work=FLOAT32), q, k, mask, sinks)
    values, variance, found = (
        v.swapaxes(2, 3),
        _variance(q, setup.storages[1]),
        result.swapaxes(1, 2),
    )
    total = np.zeros_like(found)
    if variance is not None:
        moves = np.square(shares * setup.real(0)) * _product(k, variance, FLOAT32, 2)
        about = _product(values, moves, FLOAT32, 2) - 2 * found * _product(values, moves, FLOAT32)
        total += np.maximum(about + np.square(found) * moves.sum(-1, keepdims=True), 0)
    if setup.storages[2] and setup.storages[2].name == "F16":
        terms = (shares > 0).sum(-1, keepdims=True)
        total += np.square(_product(np.abs(values), shares, FLOAT32) * 2.0**-11) * (terms + 2) / 3
    return np.asarray(np.sqrt(total).swapaxes(1, 2))


@_operation("FLASH_ATTN_EXT", ErrorModel(multiplies=True, spread=_spreading(_attention_spread)))
def _flash_attention(
    setup: Setup,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    return _product(v.swapaxes(2, 3), _attended(setup, q, k, mask, sinks), setup.work).swapaxes(
        1, 2
    )
