"""Make up valid inputs, for users who give none."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

from leantensor.arrays.dtypes import Array
from leantensor.feeds.sizes import SymbolicSizes, unknown_input
from leantensor.graph.free_axes import attribute_of, derived_axes, derived_sizes
from leantensor.graph.structure import Graph
from leantensor.program.errors import LimitError
from leantensor.program.nodes import Node
from leantensor.program.values import Dim, TensorSpec, Value, format_shape

_Shape: TypeAlias = tuple[int, ...]

_BATCH, _CHANNELS, _IMAGE_SIDE, _LENGTH = 2, 3, 64, 16
_SEQUENCE_ITEMS = 2
_MOST_ELEMENTS = 2**28  # in all inputs together; 64 images of 1024 x 1024 x 3 fit
_LARGEST_ID_COUNT = 1000
# An integer of unknown purpose may be a flag or index something tiny.
_UNKNOWN_ID_COUNT = 2
_WORDS = ("red", "green", "blue", "the cat", "a dog")

# Operators whose output holds the values of their first input, only rearranged or retyped.
_REARRANGING = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_INDEXING = frozenset({"Gather", "GatherBlockQuantized", "GatherElements", "ScatterElements"})
_ROTATING = frozenset({"MRotaryEmbedding", "RotaryEmbedding"})
_SAME_SHAPE = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"})
_LENGTH_SLOTS = frozenset({("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)})
_LENGTH_NAME = re.compile(r"(^|[^a-z])(seq)?lens?([^a-z]|$)|length")


def generate_inputs(
    graph: Graph, shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, Value]:
    """Seeded inputs: normal floats, ids that fit their tables, padding masks, lengths that fit.

    A shape given for one input also sets its named dimensions in the others.
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"the seed must be a non-negative integer, not {seed!r}")
    chosen = _choose_shapes(graph, shapes or {})
    _check_size(chosen)
    generator = _Generator(graph, chosen, np.random.default_rng(seed))
    return {
        spec.name: generator.value(spec)
        for spec in graph.inputs + graph.optional_inputs
        if spec.name in chosen
    }


def guessed_axes(
    graph: Graph, shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[str, list[str]]:
    """For each generated input with sizes that are neither given nor derived: "batch=2", ..."""
    given, derived = shapes or {}, derived_axes(graph)
    known = {dim for x in graph.inputs if x.name in given for dim in x.shape or () if dim}
    known.update(derived_sizes(graph))
    chosen, guessed = _choose_shapes(graph, given), defaultdict[str, list[str]](list)
    for spec in (x for x in graph.inputs if x.name not in given):
        for axis, dim in enumerate((None,) if spec.shape is None else spec.shape):
            if not (isinstance(dim, int) or dim in known or (spec.name, axis) in derived):
                guessed[spec.name].append(f"{dim or f'axis {axis}'}={chosen[spec.name][axis]}")
    return dict(guessed)


def uses_of(graph: Graph, feeds: Mapping[str, Value]) -> dict[str, str]:
    """What each integer input is for, as far as the nodes that read it tell."""
    arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
    generator = _Generator(graph, {n: x.shape for n, x in arrays.items()}, np.random.default_rng(0))
    return {name: generator.use(name) for name, x in arrays.items() if "int" in x.dtype.name}


def _check_size(shapes: Mapping[str, _Shape]) -> None:
    # An empty input's other sizes count too, since the model may work along them.
    counts = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    if sum(counts.values()) > _MOST_ELEMENTS:
        largest = max(counts, key=counts.__getitem__)
        raise LimitError(
            f"input {largest!r} of shape {format_shape(shapes[largest])} takes the generated "
            f"inputs past their limit of {_MOST_ELEMENTS:,} elements; "
            "choose a smaller shape, or give inputs of your own"
        )


def _choose_shapes(graph: Graph, given: Mapping[str, Sequence[int]]) -> dict[str, _Shape]:
    specs = {spec.name: spec for spec in graph.inputs + graph.optional_inputs}
    symbols = SymbolicSizes()
    shapes: dict[str, _Shape] = {}
    for name, shape in given.items():
        if name not in specs:
            raise unknown_input(name, graph)
        if not isinstance(shape, Sequence | np.ndarray) or not all(
            isinstance(size, int | np.integer) and size >= 0 for size in shape
        ):
            raise ValueError(f"the shape of {name!r} must be non-negative integers, not {shape!r}")
        shapes[name] = tuple(map(int, shape))
        symbols.bind(specs[name], shapes[name])

    derived = derived_axes(graph)
    sizes = derived_sizes(graph) | symbols.sizes
    _fit_cache(graph, sizes)
    for spec in graph.inputs:
        if spec.name in shapes:
            continue
        if spec.shape is None and not spec.is_sequence:
            raise ValueError(f"the model declares no shape for input {spec.name!r}; give one")
        dims = (_LENGTH,) if spec.shape is None else spec.shape
        shapes[spec.name] = tuple(
            _size(dim or derived.get((spec.name, axis), dim), axis, len(dims), sizes)
            for axis, dim in enumerate(dims)
        )
    return shapes


def _fit_cache(graph: Graph, sizes: dict[str, int]) -> None:
    """Size a decoder's "total" axis as its "past" one and the new tokens together.

    Every decoder takes one token after earlier ones, or several after none.
    """
    shapes = [spec.shape for spec in graph.inputs if spec.shape]
    names = [dim for shape in shapes for dim in shape if isinstance(dim, str)]
    total = next((x for x in names if "total" in x and "+" not in x), None)
    tokens = next((x[1] for x in shapes if len(x) in (2, 3) and total not in x), None)
    if not (total and tokens and any("past" in x for x in names)):
        return
    past = total.replace("total", "past")
    if isinstance(tokens, str):
        left = sizes[total] - sizes[past] if sizes.keys() >= {total, past} else 1
        tokens = sizes.setdefault(tokens, max(left, 1))
    earlier = sizes[total] - tokens if total in sizes else _LENGTH * (tokens == 1)
    sizes.setdefault(total, sizes.setdefault(past, max(earlier, 0)) + tokens)


def _size(dim: Dim, axis: int, rank: int, sizes: dict[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    if dim in sizes:
        return sizes[dim]
    if dim and "+" in dim:  # As in "past_sequence_length + 1".
        terms = [term.strip() for term in dim.split("+")]
        return sum(
            int(term) if term.isdecimal() else _size(term, axis, rank, sizes) for term in terms
        )

    hint = (dim or "").lower()
    if "batch" in hint:
        size = _BATCH
    elif re.search("seq|len|time|token", hint):
        size = _LENGTH
    elif axis == 0:
        size = _BATCH
    elif "channel" in hint or (rank == 4 and axis == 1 and not re.search("height|^h$", hint)):
        size = _CHANNELS
    else:
        size = _IMAGE_SIDE if rank == 4 else _LENGTH
    return sizes.setdefault(dim, size) if dim else size


class _Generator:
    def __init__(
        self, graph: Graph, shapes: Mapping[str, _Shape], rng: np.random.Generator
    ) -> None:
        self._graph = graph
        self._shapes = shapes
        self._rng = rng
        self._producers = {name: node for node in graph.nodes for name in node.writes}
        self._readers: defaultdict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph.nodes:
            for slot, name in enumerate(node.inputs):
                self._readers[name].append((node, slot))

    def value(self, spec: TensorSpec) -> Value:
        if spec.dtype is None:
            raise ValueError(f"input {spec.name!r} has no tensor type, so it cannot be generated")
        count = _SEQUENCE_ITEMS if spec.is_sequence else 1
        try:
            items = [np.asarray(self._draw(spec)).astype(spec.dtype) for _ in range(count)]
        except MemoryError:
            shape = format_shape(self._shapes[spec.name])
            raise ValueError(
                f"input {spec.name!r} of shape {shape} does not fit in memory"
            ) from None
        return items if spec.is_sequence else items[0]

    def _draw(self, spec: TensorSpec) -> Array:
        assert spec.dtype is not None
        shape, hint = self._shapes[spec.name], spec.name.lower()
        if spec.dtype.kind == "O":
            return self._rng.choice(_WORDS, shape)
        if spec.dtype.kind == "b" or "mask" in hint:
            return _padding_mask(shape)
        if "int" not in spec.dtype.name:
            return self._rng.standard_normal(shape)

        tables, use = self._tables(spec.name), self.use(spec.name)
        if use == "lengths":
            return np.full(shape, self._shortest_length(spec.name))
        if use == "order" and not tables and "offset" in hint and len(shape) == 1:
            return np.arange(shape[0]) * self._shortest_length(spec.name) // max(shape[0], 1)

        limits = ml_dtypes.iinfo(spec.dtype)
        if not tables and limits.bits <= 8:  # Pixels or quantised values, not ids.
            return self._rng.integers(limits.min, limits.max, shape, endpoint=True)
        count = min(*tables or [_UNKNOWN_ID_COUNT], _LARGEST_ID_COUNT, int(limits.max) + 1)
        if "position" in hint and shape and tables:
            return np.broadcast_to(np.arange(shape[-1]) % count, shape)
        return self._rng.integers(0, count, shape)

    def use(self, name: str) -> str:
        hint, tables, rank = name.lower(), self._tables(name), len(self._shapes[name])
        is_length = any((node.op_type, slot) in _LENGTH_SLOTS for node, slot in self._uses(name))
        if "mask" in hint:
            return "mask"
        if is_length or (not tables and _LENGTH_NAME.search(hint)):
            return "lengths"
        if ("offset" in hint and rank == 1 and not tables) or ("position" in hint and rank):
            return "order"
        return "ids" if tables else "integers"

    def _tables(self, name: str) -> list[int]:
        return [size for use in self._uses(name) if (size := self._table_size(*use))]

    def _uses(self, name: str) -> list[tuple[Node, int]]:
        """Every node and input slot that the values of `name` reach unchanged."""
        uses, pending, seen = [], [name], {name}
        while pending:
            for node, slot in self._readers[pending.pop()]:
                uses.append((node, slot))
                if node.op_type == "Concat" or (slot == 0 and node.op_type in _REARRANGING):
                    pending += [output for output in node.writes if output not in seen]
                    seen.update(node.writes)
        return uses

    def _table_size(self, node: Node, slot: int) -> int | None:
        """How many entries the input in `slot` chooses from, if it is an index."""
        if node.op_type == "OneHot" and slot == 0 and len(node.inputs) > 1:
            depth = self._constant(node.inputs[1])
            return int(depth.item()) if depth is not None and depth.size == 1 else None
        if node.op_type == "EmbedLayerNormalization" and slot < 2 and len(node.inputs) > 3:
            table, axis = node.inputs[2 + slot], 0
        elif node.op_type in _ROTATING and node.domain and slot == 1 and len(node.inputs) > 2:
            table, axis = node.inputs[2], 0
        elif node.op_type in _INDEXING and slot == 1:
            table = node.inputs[0]
            axis = attribute_of(node, "axis", attribute_of(node, "gather_axis", 0))
        else:
            return None
        shape = self._shape_of(table)
        size = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else 1  # Index 0 fits any table.

    def _shape_of(self, name: str) -> Sequence[object] | None:
        while (node := self._producers.get(name)) and node.op_type in _SAME_SHAPE and node.inputs:
            name = node.inputs[0]
        if name in self._shapes:
            return self._shapes[name]
        constant = self._constant(name)
        if constant is not None:
            return tuple(constant.shape)
        return self._graph.value_types.get(name, TensorSpec(name)).shape

    def _constant(self, name: str) -> Array | None:
        node = self._producers.get(name)
        if node is None or node.op_type != "Constant" or not node.payload.attribute:
            return self._graph.weights.get(name)
        attribute = node.payload.attribute[0]
        if attribute.HasField("t"):
            return numpy_helper.to_array(attribute.t)
        return np.asarray(helper.get_attribute_value(attribute))

    def _shortest_length(self, name: str) -> int:
        """A length that fits whichever axis of the other inputs it measures."""
        own_size = self._shapes[name][:1]
        lengths = []
        for spec in self._graph.inputs:
            if spec.name == name:
                continue
            shape = list(self._shapes[spec.name])
            dynamic = [not isinstance(dim, int) for dim in spec.shape or shape]
            if own_size and own_size[0] in shape:  # That one is the batch axis.
                batch_axis = shape.index(own_size[0])
                del shape[batch_axis], dynamic[batch_axis]
            lengths += [size for size, free in zip(shape, dynamic, strict=True) if free] or shape
        return min(lengths, default=1)


def _padding_mask(shape: _Shape) -> Array:
    """Ones, with the last quarter of the last row padded."""
    mask = np.ones(shape, bool)
    if mask.size and mask.ndim and (mask.ndim == 1 or mask.size > shape[-1]):
        mask.reshape(-1)[mask.size - shape[-1] // 4 :] = False
    return mask
