"""Clamp the constants that only stand for infinity, so that they fit a narrow type."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.repairer import scopes
from leantensor.repairer.editor import Editor, constant_of, set_constant
from leantensor.repairer.half.conversion import constants_of
from leantensor.repairer.half.planner import COMPARISONS, mask_value

_LEAST_POSITIVE_MASK = 1e9
_MOST_MASK_ELEMENTS = 2**26


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPE = _names(
    """Identity Cast CastLike Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Split Slice
    Gather GatherElements GatherND Trilu"""
)
_PASS_IT_ON = _RESHAPE | _names(
    "Add Sub Mul Div Min Max Neg Sum Clip ReduceMax Where Concat Pad ScatterND ScatterElements"
)
_GIVE_FLAGS = _names("Not And Or Xor ConstantOfShape") | frozenset(COMPARISONS)
# These give the same for any value that is huge enough.
_SATURATE = _names(
    """Softmax Exp Sigmoid Tanh ArgMax ArgMin Hardmax Shape Size Attention MultiHeadAttention
    GroupQueryAttention"""
)


def with_masks_clamped(
    model: ir.Model, dtype: DType, skipped: Collection[str] = ()
) -> tuple[ir.Model, list[str]]:
    """With their names. A mask has one huge value, whose size matters to none of its readers."""
    editor, limit = Editor(model), mask_value(dtype)
    found = {x: _clamped(x, array, limit) for x, array in constants_of(editor)}
    masks = {x: array for x, array in found.items() if array is not None and x.name not in skipped}
    onward = _across_scopes(editor)
    calls = {x for x in editor.nodes.values() if scopes.callee(editor.model, x) is not None}
    reach = {x: _reach(x, onward) for x in masks}
    while True:  # One that is compared with another mask is one only if that is.
        masked = set().union(*(reach[x] for x in masks))
        shown = {x for x in masked if x.is_graph_output() and x not in onward}
        shown.update(x for x in masked if not _is_safe(x, masked, limit, calls))
        others = [x for x in masks if not shown.isdisjoint(reach[x])]
        if not others:
            break
        masks = {x: array for x, array in masks.items() if x not in others}
    for value, array in masks.items():
        set_constant(value, array)
    return editor.finish(), [str(x.name) for x in masks]


def _clamped(value: ir.Value, array: Array, limit: float) -> Array | None:
    if array.dtype != FLOAT32 or not 0 < array.size <= _MOST_MASK_ELEMENTS:
        return None
    if not max(array.max(), -array.min()) > limit:
        return None
    huge = np.abs(array) > limit
    # An infinite mask works, unless it is multiplied by zero.
    huge &= np.isfinite(array) | any(x.op_type == "Mul" for x in value.consumers())
    distinct = np.unique(array[huge])
    if len(distinct) != 1 or 0 < distinct[0] < _LEAST_POSITIVE_MASK:
        return None
    return np.where(huge, np.copysign(limit, array), array).astype(FLOAT32)


def _across_scopes(editor: Editor) -> Mapping[ir.Value, list[ir.Value]]:
    """What a tensor is called inside a function that it enters, or outside one or a branch."""
    onward = defaultdict[ir.Value, list[ir.Value]](list)
    for node in editor.nodes.values():
        function = scopes.callee(editor.model, node)
        inner: list[scopes.Scope] = [*scopes.bodies(node).values()] * (node.op_type == "If")
        for scope in [function] if function is not None else inner:
            inward = zip(node.inputs, scope.inputs, strict=False)
            for old, new in (*inward, *zip(scope.outputs, node.outputs, strict=False)):
                onward[old] += [new] if old is not None else []  # type: ignore[index]
    return onward


def _reach(start: ir.Value, onward: Mapping[ir.Value, list[ir.Value]]) -> set[ir.Value]:
    found, pending = {start}, [start]
    while pending:
        value = pending.pop()
        passed = (y for x in value.consumers() if _passes_it_on(x, value) for y in x.outputs)
        pending += (new := {*onward.get(value, ()), *passed} - found)
        found |= new
    return found


def _passes_it_on(node: ir.Node, value: ir.Value) -> bool:
    is_truth = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
    is_divisor = node.op_type == "Div" and node.inputs[1] is value
    others = (x for x in node.inputs if x is not None and x is not value)
    is_gain = node.op_type in ("Mul", "Div") and not all(map(_is_no_data, others))
    return node.op_type in _PASS_IT_ON and not (is_truth or is_divisor or is_gain)


def _is_no_data(value: ir.Value | None, is_inverted: bool = False) -> bool:
    """Whether it is a constant, or flags that switch a mask on and off, as `1 - mask` is."""
    node = None if value is None else value.producer()
    if value is None or constant_of(value) is not None:
        return True
    if node is None:
        return is_inverted or (value.dtype is not None and not value.dtype.is_floating_point())
    if node.op_type == "Sub" and np.all(constant_of(node.inputs[0]) == 1):
        return _is_no_data(node.inputs[1], is_inverted=True)
    if node.op_type in ("Mul", "Where", "Concat"):
        return all(_is_no_data(x, is_inverted) for x in node.inputs)
    is_moved = node.op_type in _RESHAPE and _is_no_data(node.inputs[0], is_inverted)
    return is_moved or node.op_type in _GIVE_FLAGS


def _is_safe(
    value: ir.Value, masked: set[ir.Value], limit: float, calls: Collection[ir.Node]
) -> bool:
    """Whether no reader of a tensor that holds a mask would notice that it was clamped."""

    def is_small(x: ir.Value | None) -> bool:
        return (array := constant_of(x)) is not None and bool(np.all(np.abs(array) < limit / 4))

    for node in value.consumers():
        if node.op_type in COMPARISONS:
            is_blind = all(x in masked or is_small(x) for x in node.inputs)
        else:
            is_blind = node.op_type in _SATURATE or node.op_type == "Cast" or node in calls
        if not (is_blind or _passes_it_on(node, value)):
            return False
    return True
