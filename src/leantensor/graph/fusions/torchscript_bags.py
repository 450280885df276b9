"""The Loop that `torch.onnx.export(dynamo=False)` writes for EmbeddingBag."""

from dataclasses import replace

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.fusions.absorption import Connections
from leantensor.graph.fusions.bags import MODES, is_integers, is_table, is_true, reduce_bags
from leantensor.graph.fusions.expressions import Outer, trace, trace_body
from leantensor.graph.fusions.fused import Fusion, Values
from leantensor.graph.fusions.patterns import (
    Match,
    Pattern,
    argument,
    call,
    either,
    literal,
    match_all,
    match_any,
    role,
)
from leantensor.kernels.segment_modes import MAX, MEAN
from leantensor.program.nodes import Node
from leantensor.program.values import Value

_FIRST_AXIS = literal([0])
_MOST_PROLOGUE_NODES = 32
_OF_NO_ROWS = {MEAN: np.nan, MAX: -np.inf}


def _body(reduction: str) -> list[Pattern]:
    start, end = (
        call("Unsqueeze", call("Gather", role(name), argument(0)), _FIRST_AXIS)
        for name in ("starts", "ends")
    )
    rows = call("Gather", role("table"), call("Slice", role("indices"), start, end, _FIRST_AXIS))
    weights = call("Slice", role("weights"), start, end, _FIRST_AXIS)
    weighted = call("Mul", rows, call("Unsqueeze", weights, literal([1])))
    return [literal(True), call(reduction, either(rows, weighted), _FIRST_AXIS, keepdims=0)]


_BODIES = {mode: _body(reduction) for reduction, mode in MODES.items()}


def find_torchscript_bags(loop: Node, wiring: Connections) -> Fusion | None:
    if len(loop.inputs) != 2 or len(loop.outputs) != 1:
        return None
    if not (found := match_any(_BODIES, trace_body(loop, wiring.graph, wiring.expression))):
        return None
    mode, match = found
    return _fuse_with_prologue(loop, wiring, mode, match) or _fuse_alone(loop, mode, match)


def _length_of(tensor: Pattern) -> Pattern:
    return call("Gather", call("Shape", tensor), literal(0))


def _fuse_with_prologue(loop: Node, wiring: Connections, mode: int, body: Match) -> Fusion | None:
    """Also absorb the small nodes that turn offsets into bounds: together they rival the kernel."""
    starts, ends = body.roles["starts"], body.roles["ends"]
    if not (isinstance(starts, Outer) and isinstance(ends, Outer)):
        return None
    concat = wiring.writer(starts.name)
    offsets = concat.inputs[0] if concat and concat.op_type == "Concat" else starts.name
    is_closed = offsets == starts.name
    end = call("Unsqueeze", _length_of(role("indices")), _FIRST_AXIS)
    bounds = role("offsets") if is_closed else call("Concat", role("offsets"), end, axis=0)
    shifted = call("Slice", bounds, literal([1]), literal([2**63 - 1]), _FIRST_AXIS, literal([1]))
    rest = body.without("starts").without("ends")
    rest = replace(rest, roles={**rest.roles, "offsets": wiring.expression(offsets)})
    names = (*loop.inputs, starts.name, ends.name)
    constants = [name for name in loop.captured if not isinstance(wiring.expression(name), Outer)]
    prologue = wiring.private_ancestors(
        loop, (*names, *constants), rest.reads(), _MOST_PROLOGUE_NODES
    )
    if not prologue:
        return None
    lookup = trace(wiring.graph, prologue, {}, wiring.expression)
    patterns = (_length_of(shifted), literal(True), bounds, shifted)
    if not (match := match_all(patterns, list(map(lookup, names)), rest)):
        return None

    def shortcut(values: Values) -> Array | None:
        given = match.resolve(values)
        if given is None or not all(is_integers(given[key], 1) for key in ("offsets", "indices")):
            return None
        bounds = given.pop("offsets")
        if not is_closed:
            if bounds.dtype != np.int64:  # Concat takes one type.
                return None
            bounds = np.concatenate([bounds, given["indices"].shape])
        return _reduce(mode, bounds, **given)

    return Fusion([*prologue, loop], shortcut)


def _fuse_alone(loop: Node, mode: int, body: Match) -> Fusion:
    def shortcut(values: Values) -> Array | None:
        given = body.resolve(values)
        count, condition = map(values.get, loop.inputs)
        if given is None or not is_integers(count, 0) or not is_true(condition):
            return None
        bounds = _join(given.pop("starts"), given.pop("ends"), int(count))
        return None if bounds is None else _reduce(mode, bounds, **given)

    return Fusion([loop], shortcut)


def _join(starts: Value, ends: Value, count: int) -> Array | None:
    """The bounds of the first `count` bags, if each starts where the one before it ends."""
    if not (is_integers(starts, 1) and is_integers(ends, 1)):
        return None
    if not 0 < count <= min(len(starts), len(ends)) or (starts[1:count] != ends[: count - 1]).any():
        return None
    return np.concatenate([starts[:1], ends[:count]])


def _reduce(
    mode: int, bounds: Array, table: Value, indices: Value, weights: Value = None
) -> Array | None:
    if not (is_table(table) and is_integers(indices, 1)):
        return None
    if weights is not None and not (
        is_table(weights) and weights.shape == indices.shape and table.ndim == 2
    ):
        return None
    bags = reduce_bags(table, indices, bounds, mode, weights)
    if bags is not None and mode in _OF_NO_ROWS:
        bags[bounds[1:] == bounds[:-1]] = _OF_NO_ROWS[mode]
    return bags
