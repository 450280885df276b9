"""The table of remedies for a quantised region.

Each is a function that edits the region, or raises InapplicableError. The search measures what it
gains before it is used.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.repairer.editor import (
    Editor,
    InapplicableError,
    constant_of,
    declare,
    given,
    operand,
    require,
    setting,
)
from leantensor.repairer.quantised.levels import by_block, by_channel, covering

FULL_SPAN, REDUCED_SPAN = 127, 63
RECALIBRATED = "a recalibrated scale"
BLOCK_SCALES = "recalibrated block scales"
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_LEAST_USED_SHARE = 0.2  # of a scale's range, below which it is too coarse
_SMALL_BLOCK = 32


@dataclass
class Spot:
    """A region of the copy, and what the original has in its place."""

    nodes: Sequence[str]
    target: str
    table: Array | None  # that the original looks rows up in, if it has just one here
    weight: Array | None  # that it multiplies by, likewise
    is_transposed: bool  # The original multiplies by the weight's transpose.
    extent: tuple[float, float] | None  # of the original's result, with headroom
    made: dict[object, Any] = field(default_factory=dict)  # shared by regions with one weight

    def find(self, editor: Editor, *op_types: str) -> ir.Node:
        found = [editor.nodes[x] for x in self.nodes if editor.nodes[x].op_type in op_types]
        require(len(found) == 1)
        return found[0]

    def by_channel(
        self, old: Array, axis: int, *, as_matrix: bool, most: int
    ) -> tuple[Array, Array, int]:
        """The weight rounded afresh. A range that was reduced stays so."""
        weight = self.matrix if as_matrix else given(self.weight)
        require(weight.shape == old.shape)
        dtype = old.dtype if old.dtype in _BYTES else _BYTES[0]
        is_reduced = old.dtype in _BYTES and int(old.max()) - int(old.min()) <= 2 * REDUCED_SPAN + 2
        span = min(most, REDUCED_SPAN if is_reduced else FULL_SPAN)
        key = (id(self.weight), weight.shape, axis, dtype, span)
        if key not in self.made:
            self.made[key] = by_channel(weight, axis, dtype, span)
        levels, scales, zero = self.made[key]
        return levels, scales, zero

    @property
    def matrix(self) -> Array:
        return given(self.weight).T if self.is_transposed else given(self.weight)


def _swap(editor: Editor, node: ir.Node, slot: int, array: Array, suffix: str) -> None:
    old = operand(node, slot)
    node.resize_inputs(max(len(node.inputs), slot + 1))
    name = f"{old.name if old else node.name}_{suffix}"
    node.replace_input_with(slot, editor.weight(name, np.asarray(array)))


def _sole_reader(value: ir.Value, op_type: str) -> ir.Node:
    readers = [x for x in value.consumers() if x.op_type == op_type]
    require(len(readers) == 1)
    return readers[0]


class _Product(NamedTuple):
    """The nodes of a dynamically quantised product."""

    quantise: ir.Node  # or what else supplies the levels, such as a lookup
    multiply: ir.Node
    scales: ir.Node  # the activation's times the weight's
    scale_slot: int  # the weight's
    rescale: ir.Node

    @property
    def is_dynamic(self) -> bool:
        return self.quantise.op_type == "DynamicQuantizeLinear"


def _product(site: Spot, editor: Editor) -> _Product:
    multiply = site.find(editor, "MatMulInteger", "ConvInteger")
    quantise = given(given(multiply.inputs[0]).producer())
    cast = _sole_reader(multiply.outputs[0], "Cast")
    rescale = _sole_reader(cast.outputs[0], "Mul")
    scales = given(given(rescale.inputs[rescale.inputs[0] is cast.outputs[0]]).producer())
    slots = [at for at, x in enumerate(scales.inputs) if constant_of(x) is not None]
    require(scales.op_type == "Mul" and slots and len(scales.outputs[0].uses()) == 1)
    return _Product(quantise, multiply, scales, slots[-1], rescale)


def _requantise_product(site: Spot, editor: Editor, most: int) -> _Product:
    product = _product(site, editor)
    node = product.multiply
    old, is_matrix = given(constant_of(node.inputs[1])), node.op_type == "MatMulInteger"
    require(old.ndim == 2 or not is_matrix)
    levels, scales, zero = site.by_channel(old, -is_matrix, as_matrix=is_matrix, most=most)
    _swap(editor, node, 1, levels, "per_channel")
    _swap(editor, node, 3, np.full(scales.shape if is_matrix else (), zero, levels.dtype), "new")
    scales = scales if is_matrix else scales.reshape(-1, *[1] * (old.ndim - 2))
    _swap(editor, product.scales, product.scale_slot, scales, "per_channel")
    return product


def _requantise_stored(site: Spot, editor: Editor, most: int) -> None:
    """The weight of a QDQ model."""
    node = site.find(editor, "Conv", "ConvTranspose", "Gemm", "MatMul")
    stored = given(given(node.inputs[1]).producer())
    require(stored.op_type == "DequantizeLinear" and editor.model.opset_imports[""] >= 13)
    old, scale = (given(constant_of(x)) for x in stored.inputs[:2])
    is_by_row = node.op_type == "Conv" or setting(node, "transB", 0)
    require(old.ndim == 2 or node.op_type != "MatMul")
    as_matrix = node.op_type in ("Gemm", "MatMul") and not is_by_row
    axis = 0 if is_by_row else 1
    levels, scales, zero = site.by_channel(old, axis, as_matrix=as_matrix, most=most)
    arrays = levels, scales.astype(scale.dtype), np.full(scales.shape, zero, levels.dtype)
    inputs = [editor.weight(f"{stored.name}/{x}", y) for x, y in zip("wsz", arrays, strict=True)]
    node.replace_input_with(1, editor.before(node)("DequantizeLinear", *inputs, axis=axis))


def per_channel(site: Spot, editor: Editor, most: int) -> None:
    if any(editor.nodes[x].op_type.endswith("Integer") for x in site.nodes):
        _requantise_product(site, editor, most)
    else:
        _requantise_stored(site, editor, most)


def per_row_table(site: Spot, editor: Editor, most: int) -> None:
    node = site.find(editor, "Gather", "GatherBlockQuantized")
    require(not setting(node, "axis", 0) and not setting(node, "gather_axis", 0))
    table = given(site.table)
    require(table.ndim > 1)
    key = (id(table), "rows")
    if key not in site.made:
        stored, steps, _ = by_channel(table, 0, _BYTES[0], FULL_SPAN)
        site.made[key] = stored, steps.reshape(-1, *[1] * (table.ndim - 1)).astype(table.dtype)
    name, target = given(node.inputs[0]).name, editor.tensor(site.target)
    b = editor.before(given(target.producer()))
    levels, scales = (
        b("Gather", editor.weight(f"{name}_{suffix}", array), node.inputs[1])
        for suffix, array in zip(("per_row", "row_scales"), site.made[key], strict=True)
    )
    # Cast and Mul would hide from other tools that these are levels.
    rows = b("DequantizeLinear", levels, b.constant(1, table.dtype))
    b.replace(target, b("Mul", rows, scales))


def per_row_activations(site: Spot, editor: Editor, most: int) -> None:
    """One token's outliers no longer set the scale of all. The product stays in integers."""
    product = _requantise_product(site, editor, most)
    require(product.multiply.op_type == "MatMulInteger" and product.is_dynamic)
    x = given(product.quantise.inputs[0])
    if ("rows", product.quantise) not in editor.shared:
        b = editor.before(product.quantise)
        sizes = b("Max", b.along("ReduceMax", b("Abs", x), [-1]), b.constant(1e-30, FLOAT32))
        quantised = b.several("DynamicQuantizeLinear", [b("Div", x, sizes)], 3)
        editor.shared["rows", product.quantise] = sizes, *quantised
    sizes, levels, scale, zero = editor.shared["rows", product.quantise]
    product.multiply.replace_input_with(0, levels)
    product.multiply.replace_input_with(2, zero)
    product.scales.replace_input_with(1 - product.scale_slot, scale)
    after, result = editor.after(product.rescale), product.rescale.outputs[0]
    after.replace(result, after("Mul", result, sizes))


def float_activations(site: Spot, editor: Editor, most: int) -> None:
    """The weights stay in 8 bits, all of which a float product can use."""
    product = _product(site, editor)
    node, is_matrix = product.multiply, product.multiply.op_type == "MatMulInteger"
    weight = site.matrix if is_matrix else given(site.weight)
    require(weight.shape == given(constant_of(node.inputs[1])).shape)
    require(product.is_dynamic and editor.model.opset_imports[""] >= 13)
    axis, key = (weight.ndim - 1) * is_matrix, (id(site.weight), weight.shape, "alone")
    if key not in site.made:
        site.made[key] = by_channel(weight, axis, _BYTES[0], FULL_SPAN)[:2]
    name, b = given(node.inputs[1]).name, editor.before(product.rescale)
    levels, scales = (
        editor.weight(f"{name}_{suffix}", array)
        for suffix, array in zip(("per_channel", "channel_scales"), site.made[key], strict=True)
    )
    inputs = [product.quantise.inputs[0], b("DequantizeLinear", levels, scales, axis=axis)]
    op_type = "MatMul" if is_matrix else "Conv"
    in_float = b.add(ir.Node("", op_type, inputs, list(node.attributes.values())), op_type)
    b.replace(product.rescale.outputs[0], in_float.outputs[0])


def recalibrated(site: Spot, editor: Editor, most: int) -> None:
    """A scale that clips the original's values, or that they use little of."""
    last = given(editor.tensor(site.target).producer())
    quantise = given(given(last.inputs[0]).producer())
    require((quantise.op_type, last.op_type) == ("QuantizeLinear", "DequantizeLinear"))
    readers = quantise.outputs[0].consumers()
    require(all(x.op_type == "DequantizeLinear" for x in readers))
    require(not quantise.outputs[0].is_graph_output())
    old, zero = (given(constant_of(operand(quantise, at))) for at in (1, 2))
    require(old.size == 1 and zero.dtype.kind in "iu")
    low, high = given(site.extent)
    limits = np.iinfo(zero.dtype)
    least, largest = (float(old.item()) * (x - zero.item()) for x in (limits.min, limits.max))
    # The calibration saw more inputs than these, so its range is given up only if it is far off.
    if low >= least and high <= largest and high - low < _LEAST_USED_SHARE * (largest - least):
        low, high = max(2 * low, least), min(2 * high, largest)
    else:
        low, high = min(low, least), max(high, largest)
    scale, new_zero = covering(low, high, zero.dtype)
    if zero.dtype.kind == "i" and not zero.item():  # Some runtimes take only symmetric scales.
        scale, new_zero = max(high, -low) / limits.max or scale, 0
    arrays = np.full(old.shape, scale, old.dtype), np.full(zero.shape, new_zero, zero.dtype)
    for node in (quantise, *readers):
        for slot, array in enumerate(arrays, start=1):
            _swap(editor, node, slot, array, "recalibrated")


def reblock(
    bits: int | None, most_block: int | None, importance: Array | None = None
) -> Callable[[Spot, Editor, int], None]:
    def edit(site: Spot, editor: Editor, most: int) -> None:
        node = site.find(editor, "MatMulNBits")
        old = setting(node, "bits", 4), setting(node, "block_size")
        new = bits or old[0], min(old[1], most_block or old[1])
        require(operand(node, 4) is None and (new != old or not (bits or most_block)))
        require(site.matrix.shape == (setting(node, "K"), setting(node, "N")))
        key = (id(site.weight), site.is_transposed, *new)
        lookups = _tied_lookups(node)
        if key not in site.made:
            levels, scales, zeros = by_block(site.matrix, *new, None if lookups else importance)
            site.made[key] = levels, scales.astype(given(constant_of(node.inputs[2])).dtype), zeros
        for slot, array in enumerate(site.made[key], start=1):
            _swap(editor, node, slot, array, f"{new[0]}_bits")
        for lookup in lookups:
            b, width = editor.before(lookup), setting(node, "N")
            lookup.resize_inputs(4)
            lookup.replace_input_with(0, b("Reshape", node.inputs[1], b.constant([width, -1])))
            for slot in (2, 3):
                lookup.replace_input_with(slot, node.inputs[slot])
        for each, (name, value) in itertools.product(
            (node, *lookups), zip(("bits", "block_size"), new, strict=True)
        ):
            each.attributes[name] = ir.AttrInt64(name, value)

    return edit


def _tied_lookups(node: ir.Node) -> list[ir.Node]:
    """An embedding that reads the same levels has to follow them, or both would be stored."""
    shaped = (x.outputs[0] for x in given(node.inputs[1]).consumers() if x.op_type == "Reshape")
    found = (
        x for table in shaped for x in table.consumers() if x.op_type == "GatherBlockQuantized"
    )
    is_whole = setting(node, "K") % setting(node, "block_size") == 0
    return [
        x
        for x in found
        if is_whole and x.inputs[2] is node.inputs[2] and not setting(x, "gather_axis", 0)
    ]


def align_biases(editor: Editor) -> None:
    """A runtime adds an int32 bias to the integer product, so its scale must be the product's."""
    for node in editor.nodes.values():
        try:
            require(node.op_type in ("Conv", "ConvTranspose", "Gemm"))
            stored = [given(given(operand(node, at)).producer()) for at in range(3)]
            require(all(x.op_type == "DequantizeLinear" for x in stored))
            x, w, old = (given(constant_of(x.inputs[1])) for x in stored)
            levels = given(constant_of(stored[2].inputs[0]))
            new = np.asarray(x * w).reshape(-1)
            require(levels.dtype == np.int32 and new.size in (1, levels.size) and levels.ndim == 1)
            require(not np.allclose(new, old, rtol=1e-3, atol=0))
        except InapplicableError:
            continue
        exact = np.rint(levels * old.astype(np.float64) / new).clip(-(2**31), 2**31 - 1)
        arrays = exact.astype(np.int32), new, np.zeros(new.shape, np.int32)
        inputs = [
            editor.weight(f"{stored[2].name}/{n}", x) for n, x in zip("bsz", arrays, strict=True)
        ]
        node.replace_input_with(2, editor.before(node)("DequantizeLinear", *inputs, axis=0))


def unsigned_activations(editor: Editor) -> list[str]:
    """The same values from uint8 levels, which ONNX Runtime fuses on x86 where it cannot int8's."""
    changed = []
    for name, node in editor.nodes.items():
        is_rounding = node.op_type == "QuantizeLinear" and "output_dtype" not in node.attributes
        zero = constant_of(operand(node, 2)) if is_rounding else None
        if zero is None or zero.dtype != np.int8 or node.outputs[0].is_graph_output():
            continue
        readers = node.outputs[0].consumers()
        zeros = [
            constant_of(operand(x, 2)) if x.op_type == "DequantizeLinear" else None for x in readers
        ]
        if all(x is not None for x in zeros):
            for each, old in zip((node, *readers), (zero, *zeros), strict=True):
                _swap(editor, each, 2, given(old).view(np.uint8) ^ np.uint8(128), "unsigned")
            declare(node.outputs[0], _BYTES[1])
            changed.append(name)
    return changed


class Adjustment(NamedTuple):
    """Tier 0 costs next to nothing, tier 1 a little time, and tier 2 bytes or integer speed."""

    text: str
    tier: int
    edit: Callable[[Spot, Editor, int], None]  # The last argument is the widest span of levels.


REMEDIES = (
    Adjustment("a scale for each channel", 0, per_channel),
    Adjustment("a scale for each row of the table", 0, per_row_table),
    Adjustment(RECALIBRATED, 0, recalibrated),
    Adjustment(BLOCK_SCALES, 0, reblock(None, None)),
    Adjustment("scales for each channel and each row of activations", 1, per_row_activations),
    Adjustment("activations restored to float; the weights stay in 8 bits", 2, float_activations),
    Adjustment(f"blocks of {_SMALL_BLOCK} weights", 2, reblock(None, _SMALL_BLOCK)),
    Adjustment("weights of 8 bits", 2, reblock(8, None)),
)
