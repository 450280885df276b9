"""The table of equivalent forms for a node that a runtime gets wrong.

Each is a function that edits one node, or raises InapplicableError. None is trusted: the search
checks it against the exact reference, and on the runtime, before it is used.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import FunctionProto, defs, helper

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, kind_of
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.subject import Step
from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.functions import inline_functions
from leantensor.program.values import Dim
from leantensor.repairer.editor import (
    Builder,
    Editor,
    constant_of,
    given,
    operand,
    require,
    setting,
)

_MOST_MATRIX_ROWS = 4096
# For each operator that multiplies integers, the slots of its weight and of that one's zero point.
_INTEGER_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
    "QAttention": (1, 7),
    "DequantizeLinear": (0, 2),
}


@dataclass
class Site:
    """A node to edit. `step` has the values that it went wrong on; only their types always hold."""

    editor: Editor
    node: ir.Node
    step: Step
    shape: Sequence[Dim] | None  # of its first input, as far as the model fixes it

    def __post_init__(self) -> None:
        self.build: Builder = self.editor.before(self.node)

    def input(self, slot: int) -> ir.Value:
        return given(operand(self.node, slot))

    @property
    def x(self) -> Array:
        require(self.step.operands and isinstance(self.step.operands[0], np.ndarray))
        return np.asarray(self.step.operands[0])

    def number(self, value: Any) -> ir.Value:
        return self.build.constant(value, self.x.dtype)

    def gives(self, *results: ir.Value) -> None:
        for old, new in zip(self.node.outputs, results, strict=False):
            if old.name:
                self.build.replace(old, new)

    def set(self, **attributes: Any) -> None:
        for attribute in ir.convenience.convert_attributes(attributes):
            self.node.attributes[attribute.name] = attribute


def explicit_pads(site: Site) -> None:
    node, mode = site.node, setting(site.node, "auto_pad", "NOTSET")
    require(mode != "NOTSET")
    kernel = _kernel_of(site)
    ones = [1] * len(kernel)
    strides, dilations = setting(node, "strides", ones), setting(node, "dilations", ones)
    sizes = site.shape[2:] if site.shape else [None] * len(kernel)
    totals = []
    for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        require(mode == "VALID" or stride == 1 or isinstance(size, int))
        last = (size - 1) % stride + 1 if isinstance(size, int) else 1
        totals.append(0 if mode == "VALID" else max(0, (width - 1) * dilation + 1 - last))
    starts = [(x + (mode == "SAME_LOWER")) // 2 for x in totals]
    _drop_auto_pad(node)
    site.set(pads=[*starts, *(x - start for x, start in zip(totals, starts, strict=True))])


def pad_node(site: Site) -> None:
    """The pads of `auto_pad`, computed from the input's size when the model runs."""
    node, b, mode = site.node, site.build, setting(site.node, "auto_pad", "NOTSET")
    require(mode.startswith("SAME") and not any(x.uses() for x in node.outputs[1:]))
    kernel = np.array(_kernel_of(site))
    ones = np.ones_like(kernel)
    reach = b.constant([1, 1, *((kernel - 1) * setting(node, "dilations", ones) + 1)])
    strides, one = b.constant([1, 1, *setting(node, "strides", ones)]), b.constant(1)
    last = b("Add", b("Mod", b("Sub", b("Shape", site.input(0)), one), strides), one)
    totals = b("Max", b("Sub", reach, last), b.constant(0))
    starts = b("Div", b("Add", totals, b.constant(mode == "SAME_LOWER")), b.constant(2))
    pads = b("Concat", starts, b("Sub", totals, starts), axis=0)
    require(is_float(site.x))
    filler = site.number(-np.inf if node.op_type == "MaxPool" else 0)
    x = site.input(0)
    node.replace_input_with(0, b("Pad", x, pads, filler))
    _drop_auto_pad(node)
    if node.op_type == "AveragePool" and not setting(node, "count_include_pad"):
        # The zeros now count, so divide by the share of each window that is not padding.
        inside = b("Pad", b("Expand", site.number(1), b("Shape", x)), pads, filler)
        shares = b.add(ir.Node("", node.op_type, [inside], [*node.attributes.values()]), "shares")
        after = site.editor.after(node)
        after.replace(node.outputs[0], after("Div", node.outputs[0], shares.outputs[0]))


def _kernel_of(site: Site) -> Sequence[int]:
    if kernel := setting(site.node, "kernel_shape"):
        return tuple(kernel)
    require(site.step.node.inputs[1] in site.step.constants)
    return tuple(site.step.operands[1].shape[2:])


def _drop_auto_pad(node: ir.Node) -> None:
    """It fixes the result's size by itself, so `ceil_mode` meant nothing beside it."""
    del node.attributes["auto_pad"]
    node.attributes.pop("ceil_mode", None)


def float_activations(site: Site) -> None:
    require(setting(site.node, "accuracy_level", 0) > 1)
    site.set(accuracy_level=1)


def unsigned_weights(site: Site) -> None:
    """Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which saturate."""
    slots = _INTEGER_WEIGHTS[site.node.op_type]
    levels = given(constant_of(site.input(slots[0])))
    zero = operand(site.node, slots[1])
    zeros = np.zeros((), np.int8) if zero is None else given(constant_of(zero))
    require(levels.dtype == np.int8)
    site.node.resize_inputs(max(len(site.node.inputs), slots[1] + 1))
    for slot, array in zip(slots, (levels, zeros), strict=True):
        shifted = np.asarray(array.view(np.uint8) ^ np.uint8(128))
        site.node.replace_input_with(slot, site.build.constant(shifted, np.uint8))


def first_maximum(site: Site) -> None:
    b, x, rank = site.build, site.input(0), site.x.ndim
    require(b.opset >= 13)
    axis = setting(site.node, "axis", -1) % rank
    count = b.size(x, axis)
    places = b("Range", b.constant(0), count, b.constant(1))
    places = b("Reshape", places, b.constant([-1] + [1] * (rank - 1 - axis)))
    maxima = b("Where", b("Equal", x, b.along("ReduceMax", x, [axis])), places, count)
    site.gives(b.cast(b("Equal", places, b.along("ReduceMin", maxima, [axis])), site.x.dtype))


def softplus_by_atanh(site: Site) -> None:
    """log(1 + u) is 2 atanh(u / (2 + u)), which keeps the digits of a tiny u."""
    b, x, two = site.build, site.input(0), site.number(2)
    u = b("Exp", b("Neg", b("Abs", x)))
    site.gives(b("Add", b("Relu", x), b("Mul", two, b("Atanh", b("Div", u, b("Add", two, u))))))


def scatter_by_rows(site: Site) -> None:
    b, data, depth = site.build, site.input(0), site.step.operands[1].shape[-1]
    shape, one = b("Shape", data), b.constant([1])
    indices = b("Reshape", site.input(1), b.constant([-1, depth]))
    rows, count = b.constant([0]), one
    for axis in range(depth):
        size = b("Gather", shape, b.constant([axis]))
        index = b("Gather", indices, b.constant([axis]), axis=1)
        index = b("Where", b("Less", index, b.constant(0)), b("Add", index, size), index)
        rows, count = b("Add", b("Mul", rows, size), index), b("Mul", count, size)
    flat = b("Flatten", data, axis=depth)
    wide = b("Concat", b.constant([-1]), b("Gather", b("Shape", flat), one), axis=0)
    updates = b("Reshape", site.input(2), wide)
    rows = b("Expand", rows, b("Shape", updates))
    reduction = setting(site.node, "reduction", "none")
    how = {} if reduction == "none" else {"reduction": reduction}
    site.gives(b("Reshape", b("ScatterElements", flat, rows, updates, axis=0, **how), shape))


def resize_by_matrices(site: Site) -> None:
    """Resizing is linear along each axis, so the reference's answer to an identity is a matrix."""
    b, step, sizes = site.build, site.step, given(site.shape)
    require(is_float(site.x) and len(step.constants) == len(step.node.reads) - 1)
    result, is_to_sizes = site.input(0), operand(site.node, 3) is not None
    pairs = list(enumerate(zip(site.x.shape, step.outputs[0].shape, strict=True)))
    # An open axis that keeps its size here must keep it on all inputs.
    scaled = None if is_to_sizes else np.count_nonzero(step.operands[-1] != 1)
    is_fixed = all(isinstance(x, int) for x in sizes)
    require(is_fixed or scaled == sum(old != new for _, (old, new) in pairs))
    for axis, (old, new) in pairs:
        if old != new:
            require(sizes[axis] == old <= _MOST_MATRIX_ROWS)
            order = list(range(site.x.ndim))
            order[axis], order[-1] = order[-1], axis
            matrix = site.number(_resizing_matrix(step, axis))
            if axis == site.x.ndim - 1:
                result = b("MatMul", result, matrix)
            else:
                product = b("MatMul", b("Transpose", result, perm=order), matrix)
                result = b("Transpose", product, perm=order)
    site.gives(result)


def _resizing_matrix(step: Step, axis: int) -> Array:
    x, operator = step.operands[0], given(step.operator)
    shape = [-1 if at == axis else 1 for at in range(x.ndim)]
    rows = []
    for unit in np.eye(x.shape[axis]):
        probe = np.broadcast_to(unit.reshape(shape), x.shape).astype(x.dtype)
        (answer,) = operator.run_exact([probe, *step.operands[1:]])
        rows.append(np.moveaxis(answer, axis, -1).reshape(-1, answer.shape[axis])[0])
    return np.array(rows)


def masked_lengths(site: Site) -> None:
    """Run on to the end of every sequence, then drop what lies beyond each one's length."""
    node, lengths = site.node, site.input(4)
    require(setting(node, "direction", "forward") == "forward" and not setting(node, "layout"))
    require(not any(x.uses() or x.is_graph_output() for x in node.outputs[2:]))
    node.replace_input_with(4, None)
    b, all_steps = site.editor.after(node), node.outputs[0]
    all_steps.name = all_steps.name or site.editor.fresh(f"{node.name}/steps")
    steps = b(
        "Range", b.constant(1), b("Add", b.size(site.input(0), 0), b.constant(1)), b.constant(1)
    )
    steps = b("Reshape", steps, b.constant([-1, 1, 1, 1]))
    ends = b("Reshape", b.cast(lengths, np.int64), b.constant([1, 1, -1, 1]))
    zero = b.constant(0, site.x.dtype)
    masked = b("Where", b("Greater", steps, ends), zero, all_steps)
    last = b.along(
        "ReduceSum", b("Where", b("Equal", steps, ends), all_steps, zero), [0], keepdims=0
    )
    for old, new in zip(node.outputs, (masked, last), strict=False):
        if old.name:
            b.replace(old, new)


def function_body(site: Site) -> None:
    """The specification's own decomposition."""
    node, opset = site.node, site.build.opset
    require(not node.domain and defs.has(node.op_type))
    schema = defs.get_schema(node.op_type, opset)
    call = ir.serde.serialize_node(node)
    types = [
        helper.make_tensor_type_proto(onnx_type_of(x.dtype), [None] * x.ndim)
        if isinstance(x, np.ndarray)
        else helper.make_tensor_type_proto(0, None)
        for x in site.step.operands
    ]
    function = FunctionProto.FromString(_body_of(schema, opset, call, types))
    require(function.node)
    function.name = call.op_type = "Body"
    function.domain = call.domain = "leantensor"
    defaults = (x.default_value for x in schema.attributes.values() if x.default_value.name)
    function.attribute_proto.extend(defaults)
    call.name = ""
    reads, writes = (
        [helper.make_empty_tensor_value_info(x) for x in dict.fromkeys(side) if x]
        for side in (call.input, call.output)
    )
    graph = helper.make_graph([call], "body", reads, writes)
    opsets = [helper.make_opsetid("", opset)]
    model = inline_functions(helper.make_model(graph, opset_imports=opsets, functions=[function]))
    inputs = {str(x.name): x for x in node.inputs if x is not None}
    results = site.build.splice(ir.serde.deserialize_graph(model.graph), inputs)
    for old, new in zip([x for x in node.outputs if x.name], results, strict=True):
        site.build.replace(old, new)


def _body_of(schema: Any, opset: int, call: Any, types: Sequence[Any]) -> bytes:
    if versions := [x for x in schema.function_opset_versions if x <= opset]:
        return bytes(schema.get_function_with_opset_version(max(versions)))
    versions = [x for x in schema.context_dependent_function_opset_versions if x <= opset]
    require(versions)
    return bytes(
        schema.get_context_dependent_function_with_opset_version(
            max(versions), call.SerializeToString(), [x.SerializeToString() for x in types]
        )
    )


def wider_type(site: Site) -> None:
    narrow, node = site.x.dtype, site.node
    require(kind_of(narrow) in ("float", "integer") and narrow.itemsize < 8)
    floats = FLOAT32 if narrow.itemsize < 4 else FLOAT64
    wide = floats if is_float(site.x) else np.dtype(np.int32 if narrow.itemsize < 4 else np.int64)
    for slot, value in enumerate(site.step.operands[: len(node.inputs)]):
        if getattr(value, "dtype", None) == narrow and slot not in site.step.model.settings:
            node.replace_input_with(slot, site.build.cast(site.input(slot), wide))
    after = site.editor.after(node)
    for old, value in zip(node.outputs, site.step.outputs, strict=False):
        if old.name and getattr(value, "dtype", None) == narrow:
            after.replace(old, after.cast(old, narrow))
            old.type = old.shape = None


class Remedy(NamedTuple):
    text: str
    op_types: Collection[str] | None  # None for any
    edit: Callable[[Site], None]


_WINDOWS = ("MaxPool", "AveragePool", "LpPool", "Conv", "ConvInteger")
REMEDIES = (
    Remedy("explicit pads in place of auto_pad", _WINDOWS, explicit_pads),
    Remedy("a Pad node in place of auto_pad", _WINDOWS, pad_node),
    Remedy("activations stay in float (accuracy_level=1)", ["MatMulNBits"], float_activations),
    Remedy("unsigned weights, whose products do not saturate", _INTEGER_WEIGHTS, unsigned_weights),
    Remedy("the first maximum found by comparisons", ["Hardmax"], first_maximum),
    Remedy("Softplus by a formula that keeps tiny results", ["Softplus"], softplus_by_atanh),
    Remedy("ScatterElements in place of ScatterND", ["ScatterND"], scatter_by_rows),
    Remedy("Resize as a product with fixed matrices", ["Resize"], resize_by_matrices),
    Remedy("sequence lengths applied as a mask", ["LSTM", "GRU", "RNN"], masked_lengths),
    Remedy("the operator's function body", None, function_body),
    Remedy("computed in a wider type", None, wider_type),
)
"""The cheapest first."""


class Barrier(NamedTuple):
    """Nodes that give back their input, and that a runtime's pattern does not see through."""

    text: str
    passes: float  # over the tensor's memory
    wrap: Callable[[Builder, ir.Value], ir.Value]


BARRIERS = (
    Barrier("an Identity", 0, lambda b, x: b("Identity", x)),
    Barrier("a Reshape to the same shape", 0, lambda b, x: b("Reshape", x, b("Shape", x))),
    Barrier(
        "an Unsqueeze and a Squeeze",
        0,
        lambda b, x: b.along("Squeeze", b.along("Unsqueeze", x, [0]), [0]),
    ),
    Barrier("a Max of the tensor with itself", 1, lambda b, x: b("Max", x, x)),
    Barrier("two Negs", 2, lambda b, x: b("Neg", b("Neg", x))),
    Barrier("a Where that picks either way", 3, lambda b, x: b("Where", b("Equal", x, x), x, x)),
)
