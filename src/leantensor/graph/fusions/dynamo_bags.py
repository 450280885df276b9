"""What `torch.onnx.export(dynamo=True)` writes for EmbeddingBag.

It gathers and weights all rows, appends each bag to a sequence in a Loop, and joins the sequence.
"""

import numpy as np
from onnx import TensorProto

from leantensor.arrays.dtypes import Array
from leantensor.graph.fusions.absorption import Connections
from leantensor.graph.fusions.bags import is_integers, is_table, is_true, reduce_bags
from leantensor.graph.fusions.expressions import Outer, attributes_of, trace_body
from leantensor.graph.fusions.fused import Fusion, Values
from leantensor.graph.fusions.patterns import (
    Pattern,
    argument,
    branch,
    call,
    literal,
    match_any,
    role,
)
from leantensor.kernels.segment_modes import MAX, MEAN, SUM
from leantensor.program.nodes import Node
from leantensor.program.values import Value


def _plus(tensor: Pattern, value: int) -> Pattern:
    return call("Add", tensor, literal(value))


def _bodies(is_sequence_first: bool) -> dict[int, list[Pattern]]:
    """The loop carries a sequence and a counter, in an order that varies between exports."""
    order = 1 if is_sequence_first else -1
    (sequence, bag), first_axis = (argument(2), argument(3))[::order], literal([0])
    position = call("Reshape", bag, literal([-1]))
    start = call("Slice", role("offsets"), position, _plus(position, 1))
    end = call("Slice", role("offsets"), _plus(position, 1), _plus(position, 2))
    rows = call("Slice", role("rows"), start, end)
    total = call("ReduceSum", rows, first_axis)

    # The last bag of a mean or a max runs to the end of the indices.
    length = role("length")
    is_last, remaining = call("Equal", bag, role("last")), call("Sub", length, start)
    last_mean = branch(
        call("Greater", remaining, literal(0)),
        call("Div", total, call("Cast", remaining, to=TensorProto.FLOAT)),
        total,
    )
    last_rows = call("Slice", role("rows"), start, length)
    reductions = {
        SUM: total,
        MEAN: branch(is_last, last_mean, call("ReduceMean", rows, first_axis)),
        MAX: call("ReduceMax", branch(is_last, last_rows, rows), first_axis),
    }

    def outputs(row: Pattern) -> list[Pattern]:
        appended = branch(call("Equal", start, end), role("empty"), row)
        carried = (call("SequenceInsert", sequence, appended), _plus(bag, 1))
        return [call("Less", _plus(bag, 1), role("count")), *carried[::order]]

    return {mode: outputs(row) for mode, row in reductions.items()}


_BODIES = {is_sequence_first: _bodies(is_sequence_first) for is_sequence_first in (True, False)}


def find_dynamo_bags(join: Node, wiring: Connections) -> Fusion | None:
    if len(join.inputs) != 1 or attributes_of(join, wiring.graph) != {"axis": 0}:
        return None
    if not (looping := wiring.private_chain(join.inputs[0], "Loop")):
        return None
    loop = looping[0]
    if len(loop.inputs) != 4 or loop.inputs[0]:
        return None
    is_sequence_first = [*looping, join][1].inputs[0] == loop.outputs[0]
    body = trace_body(loop, wiring.graph, wiring.expression)
    if not (found := match_any(_BODIES[is_sequence_first], body)):
        return None
    mode, whole = found
    rows, match = whole.roles["rows"], whole.without("rows")
    if not isinstance(rows, Outer) or rows.name in match.reads():
        return None
    weighting = wiring.private_chain(rows.name, "Mul")
    multiply = weighting[0] if weighting else None
    gathering = wiring.private_chain(multiply.inputs[0] if multiply else rows.name, "Gather")
    if not gathering or attributes_of(gather := gathering[0], wiring.graph):
        return None
    if any(len(node.inputs) != 2 for node in (gather, *weighting[:1])):
        return None

    def shortcut(values: Values) -> Array | None:
        roles = match.resolve(values)
        _, condition, *carried = map(values.get, loop.inputs)
        sequence, first = carried if is_sequence_first else carried[::-1]
        table, indices = map(values.get, gather.inputs)
        if roles is None or not is_true(condition) or not _is_int64(first, (), 0):
            return None
        if not isinstance(sequence, list) or sequence:
            return None
        if not (is_table(table) and table.ndim == 2 and is_integers(indices, 1)):
            return None
        bounds = _bounds(roles, len(indices))
        if bounds is None or not _is_zero_row(roles["empty"], table):
            return None
        if multiply is None:
            return reduce_bags(table, indices, bounds, mode)
        weights = values.get(multiply.inputs[1])
        if not is_table(weights) or (weights.dtype, weights.shape) != (
            table.dtype, (len(indices), 1)
        ):  # fmt: skip
            return None
        # The exporter multiplies by ones where the module has no weights.
        weights = None if (weights == 1).all() else weights[:, 0]
        return reduce_bags(table, indices, bounds, mode, weights)

    return Fusion([*gathering, *weighting, *looping, join], shortcut)


def _bounds(roles: Values, length: int) -> Array | None:
    """The bags' bounds, if they span the indices and the last bag is like any other."""
    offsets, count = roles["offsets"], roles["count"]
    if not (is_integers(offsets, 1) and _is_int64(count, (), len(offsets) - 1) and count > 0):
        return None
    if "last" in roles and not _is_int64(roles["last"], (), len(offsets) - 2):
        return None
    if "length" in roles and not _is_int64(roles["length"], (1,), length):
        return None
    # Gather reads, and may reject, even the indices that are in no bag.
    return offsets if offsets[0] == 0 and offsets[-1] == length else None


def _is_int64(value: Value, shape: tuple[int, ...], number: int) -> bool:
    if not is_integers(value):
        return False
    return value.dtype == np.int64 and value.shape == shape and value.item() == number


def _is_zero_row(value: Value, table: Array) -> bool:
    # The body divides by a float32, so no other type of table has a defined result.
    return (
        is_table(value)
        and value.dtype == table.dtype == np.float32
        and value.shape == (1, table.shape[1])
        and not value.any()
    )
