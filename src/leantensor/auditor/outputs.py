"""Judge a graph's final outputs: rounding at every node may add up to a large, harmless error."""

import enum
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, float_info
from leantensor.auditor import rounding
from leantensor.auditor.judging import judge
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    distance,
    is_float,
    measure,
    root_mean_square,
    roundoff,
    tensor_pairs,
    typical_size,
    underflow,
)
from leantensor.auditor.reference import Reference, Step
from leantensor.auditor.replay import run_side_by_side
from leantensor.backends.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.operators import Arithmetic
from leantensor.graph.operators.base import round_results
from leantensor.graph.structure import Graph, Value

Agreement = Literal["matches", "rounding", "differs"]

# Each shaken node is this many roundoffs off: a little more than a real kernel on average.
_WIDE_SHAKE, _NARROW_SHAKE = 8.0, 1.0
# How far beyond the shaken runs a real one may lie.
_MARGIN = 8.0
_SMALL_INTEGER = 2**12
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Effort(enum.Enum):
    """How hard to try to explain a difference by rounding: the most runs to shake."""

    NONE = 0
    QUICK = 1
    FULL = 24


class Outcome(NamedTuple):
    agreement: Agreement
    deviation: Deviation


def compare_outputs(
    reference: Reference,
    runner: Runner,
    graph: Graph,
    feeds: Mapping[str, Value],
    got: Mapping[str, Value],
    expected: Mapping[str, Value],
    effort: Effort,
) -> dict[str, Outcome]:
    """Outputs that are not plainly close are held to what right runs reach."""
    outcomes, spreads = {}, {}
    for name in got:
        spreads[name] = spread = _Spread(got[name], expected[name])
        deviation = spread.measure()
        outcomes[name] = Outcome("matches" if deviation.score <= 1 else "differs", deviation)
    open_names = [name for name in got if outcomes[name].agreement == "differs"]
    if open_names and _has_narrow_floats(graph, feeds):
        widened = _run_widened(reference, graph, feeds)
        for name in list(open_names):
            spreads[name].widen(widened.get(name))
            deviation = spreads[name].measure()
            if deviation.score <= 1:
                outcomes[name] = Outcome("rounding", deviation)
                open_names.remove(name)
    for run in range(effort.value):
        if not open_names:
            break
        shaken = _run_shaken(reference, graph, feeds, seed=run)
        for name in list(open_names):
            spreads[name].widen(shaken.get(name))
            deviation = spreads[name].measure()
            outcomes[name] = Outcome("rounding" if deviation.score <= 1 else "differs", deviation)
            if deviation.score <= 1 or not spreads[name].may_still_grow(deviation, run):
                open_names.remove(name)
    differing = [name for name in got if outcomes[name].agreement == "differs"]
    if effort is Effort.FULL and differing:
        chained = _run_chained(reference, runner, graph, feeds)
        for name in differing:
            spreads[name].widen(chained.get(name))
            deviation = spreads[name].measure()
            outcomes[name] = Outcome("rounding" if deviation.score <= 1 else "differs", deviation)
    return outcomes


class _Spread:
    """How far each element of one output has moved in the shaken runs."""

    def __init__(self, got: Value, expected: Value) -> None:
        self._pairs = list(tensor_pairs(got, expected))
        self._expected = expected
        self._moves: list[Array | None] = [None] * len(self._pairs)
        self._reshaped = False

    def widen(self, shaken: Value) -> None:
        pairs = list(tensor_pairs(shaken, self._expected))
        for position, (a, b) in enumerate(pairs if len(pairs) == len(self._pairs) else ()):
            if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or b.dtype == object:
                continue
            if a.shape != b.shape:
                self._reshaped = True
                continue
            move = distance(a, b) if is_float(b) else np.where(a != b, np.inf, 0)
            known = self._moves[position]
            self._moves[position] = move if known is None else np.maximum(known, move)

    def measure(self) -> Deviation:
        deviations = [
            measure(got, expected, _allowance(expected, moves))
            for (got, expected), moves in zip(self._pairs, self._moves, strict=True)
        ]
        worst = max(deviations, key=lambda each: each.score, default=Deviation())
        # If rounding can change the shape, as before NonZero, no element can be compared.
        return Deviation(error=worst.error) if worst.mismatch and self._reshaped else worst

    def may_still_grow(self, deviation: Deviation, run: int) -> bool:
        """A smooth spread is known after two runs; a near-tie may take many to tip."""
        flips = any(x is not None and np.isinf(x).any() for x in self._moves)
        small = all(getattr(expected, "size", 0) <= 4096 for _, expected in self._pairs)
        return run < 2 or flips or small or deviation.score < 4


def _allowance(expected: Value, moves: Array | None) -> Allowance:
    if not is_float(expected):
        return Allowance(each=moves)
    units = rounding.WIDE_LIMIT if expected.itemsize >= 4 else rounding.NARROW_LIMIT / 2
    relative = units * roundoff(expected.dtype)
    absolute = relative * typical_size(expected) + underflow(expected.dtype)
    if moves is None:
        return Allowance(relative, absolute)
    return Allowance(relative, absolute + _MARGIN * root_mean_square(moves), _MARGIN * moves)


def _has_narrow_floats(graph: Graph, feeds: Mapping[str, Value]) -> bool:
    casts = (x for node in graph.nodes if node.op_type == "Cast" for x in node.proto.attribute)
    return any(x.name == "to" and x.i in _NARROW_TYPES for x in casts) or any(
        map(_is_half, (*graph.weights.values(), *feeds.values()))
    )


def _is_half(value: Value) -> bool:
    return is_float(value) and value.itemsize == 2


def _run_widened(
    reference: Reference, graph: Graph, feeds: Mapping[str, Value]
) -> dict[str, Value]:
    """A run that keeps half-precision tensors in float32, as CPUs do, and so never overflows."""
    walk = reference.walk(graph, feeds)
    wide: dict[str, Value] = {}
    for step in walk:
        pairs = zip(step.node.operands, step.operands, strict=False)
        operands = [wide.get(name, x) for name, x in pairs]
        operands = [x.astype(FLOAT32) if _is_half(x) else x for x in operands]
        results = step.results or []
        if step.node.op_type == "Cast" and results and _is_half(results[0]):
            results = [operands[0].astype(FLOAT32)]
        elif step.operator and not step.doubt:
            with suppress(BackendError, ValueError, IndexError, TypeError, NotImplementedError):
                results = step.operator.run_exact(operands)
        wide = {name: x for name, x in wide.items() if name in walk.live}
        wide.update(zip(step.node.outputs, results, strict=False))
    return wide


def _run_chained(
    reference: Reference, runner: Runner, graph: Graph, feeds: Mapping[str, Value]
) -> dict[str, Value]:
    """A run that passes on the backend's own result for each node, wherever that is right.

    Noise cannot imitate all that a right node may do: round a coordinate, tip a tie, or choose
    what ONNX leaves open.
    """
    walk = reference.walk(graph, feeds)
    for step in walk:
        if step.doubt or (step.operator and step.operator.arithmetic is Arithmetic.MOVES):
            continue
        try:
            (results,) = run_side_by_side(runner, graph, [step])
        except BackendError:
            continue
        if judge(step, results).is_right:
            step.results = results
            walk.live.update(step.written)
    return walk.live


def _run_shaken(
    reference: Reference, graph: Graph, feeds: Mapping[str, Value], seed: int
) -> dict[str, Value]:
    rng = np.random.default_rng(seed)
    walk = reference.walk(graph, feeds)
    dequantised = {x.outputs[0] for x in graph.nodes if x.op_type == "DequantizeLinear"}
    for step in walk:
        if not step.doubt and rounding.arithmetic_of(step) is Arithmetic.ROUNDS and step.operator:
            with np.errstate(all="ignore"):
                step.operands = _as_if_quantised(step, dequantised, rng)
                step.results = _shake(step, rng)
            if step.node.op_type == "Softmax" and step.node.inputs[0] in dequantised:
                # Fused, it reads a table of integers, which is good to one step of 8 bits.
                (shares,) = step.results
                noise = rng.uniform(-1, 1, shares.shape) / 255 * shares.max(initial=0)
                step.results = [(shares + noise).astype(shares.dtype)]
            walk.live.update(step.written)
    return walk.live


def _as_if_quantised(step: Step, dequantised: set[str], rng: np.random.Generator) -> list[Value]:
    """If one factor of a product is quantised, a runtime may quantise the other to 8 bits too."""
    operands = list(step.operands)
    plain = [at for at, name in enumerate(step.node.inputs[:2]) if name not in dequantised]
    if step.node.op_type in _PRODUCTS and len(plain) == 1:
        factor = operands[plain[0]]
        half_step = float(np.abs(factor[np.isfinite(factor)]).max(initial=0)) / 254
        noise = rng.uniform(-half_step, half_step, factor.shape)
        operands[plain[0]] = (factor + noise).astype(factor.dtype)
    return operands


def _shake(step: Step, rng: np.random.Generator) -> list[Value]:
    """The node's results as another correct kernel might round them.

    What is exact stays exact: noise in `1 - mask`, times -1e38, would explain anything.
    """
    assert step.operator
    assert step.results is not None
    floats = [x for x in step.results if is_float(x)]
    if not floats:
        return step.results
    dtype = floats[0].dtype
    strength = _WIDE_SHAKE if dtype.itemsize >= 4 else _NARROW_SHAKE
    size = strength * roundoff(dtype)
    pointwise = step.node.op_type in rounding.POINTWISE
    operands = [
        np.where(_is_small_integer(x), x, rounding.jitter(x, size, rng))
        if is_float(x) and not pointwise
        else x
        for x in step.operands
    ]
    try:
        wide, dtypes = step.operator.run_wide(operands, like=step.operands)
    except (ValueError, IndexError, NotImplementedError):
        return step.results
    shaken = []
    for value, rounded in zip(wide, step.results, strict=True):
        if is_float(rounded) and value.shape == rounded.shape:
            if pointwise and dtype != FLOAT64:
                lost = value - rounded.astype(FLOAT64)
                value = value + lost * strength * rng.uniform(-2, 2, value.shape)
            else:
                value = np.where(_is_small_integer(value), value, rounding.jitter(value, size, rng))
            largest = float(float_info(rounded.dtype).max)
            usable = np.isfinite(rounded) & np.isfinite(value)
            value = np.where(usable, np.clip(value, -largest, largest), rounded.astype(FLOAT64))
        shaken.append(value)
    return round_results(shaken, dtypes)


def _is_small_integer(array: Array) -> Array:
    return np.asarray((np.abs(array) < _SMALL_INTEGER) & (np.floor(array) == array))
