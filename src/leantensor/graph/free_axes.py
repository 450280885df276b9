"""Sizes that an input leaves open, though the nodes that read it allow only one."""

import functools
from collections.abc import Iterator
from typing import Any

from onnx import helper

from leantensor.graph.inferred_types import infer_types
from leantensor.graph.structure import Graph
from leantensor.program.nodes import Node
from leantensor.program.values import TensorSpec

_KEEP_WIDTH = frozenset({"Cast", "Identity", "MRotaryEmbedding", "RotaryEmbedding"})
_CACHE_SLOTS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7)}


def derived_sizes(graph: Graph) -> dict[str, int]:
    """By the name of a free axis, such as a cache's head size or the length of its window."""
    specs = {spec.name: spec for spec in graph.inputs}
    found = ((specs[name].shape or (), axis, n) for (name, axis), n in derived_axes(graph).items())
    return {dim: size for shape, axis, size in found if isinstance(dim := shape[axis], str)}


def derived_axes(graph: Graph) -> dict[tuple[str, int], int]:
    """By input and axis."""
    shapes = {spec.name: spec.shape or () for spec in graph.inputs if not spec.is_sequence}
    demands, found = _Demands(graph), dict[tuple[str, int], int]()
    for node in graph.nodes:
        for slot, name in enumerate(node.inputs):
            shape = shapes.get(name, ())
            free = {axis for axis, dim in enumerate(shape) if not isinstance(dim, int)}
            for axis, size in demands.of(node, slot, len(shape), free) if free else ():
                if axis in free and size:
                    found.setdefault((name, axis), size)
    return found


def attribute_of(node: Node, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(x) for x in node.payload.attribute if x.name == name)
    return next(found, default)


class _Demands:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {name: node for node in graph.nodes for name in node.writes}

    def of(self, node: Node, slot: int, rank: int, free: set[int]) -> Iterator[tuple[int, int]]:
        """The axes of one input whose size the node fixes. A size of 0 is not known."""
        kind, last = node.op_type, rank - 1
        weight = self._graph.weights.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if slot in _CACHE_SLOTS.get(kind, ()):
            yield last, self._head_size(node, slot) if last in free else 0
            if attribute_of(node, "sliding_window_cache"):  # every provider takes this length
                yield 2, max(attribute_of(node, "local_window_size", 0), 0)
        elif kind == "Concat" and rank > 1 and last in free:
            if attribute_of(node, "axis", last) % rank != last:
                yield last, max(map(self._width, node.inputs))
        elif slot == 0 and weight is not None and weight.ndim > 1:
            if kind == "MatMulNBits":
                yield last, attribute_of(node, "K", 0)
            elif kind == "Conv":
                yield 1, weight.shape[1] * attribute_of(node, "group", 1)
            elif kind in ("MatMul", "Gemm") and not attribute_of(node, "transA"):
                yield last, weight.shape[-1 if attribute_of(node, "transB") else -2]

    def _head_size(self, node: Node, slot: int) -> int:
        heads, source = attribute_of(node, "num_heads", 0), node.inputs[0]
        if node.op_type == "MultiHeadAttention":
            source = node.inputs[slot - 5]  # the values' heads may have a size of their own
        elif not node.inputs[1]:  # queries, keys and values side by side
            heads += 2 * attribute_of(node, "kv_num_heads", 0)
        size = self._width(source) // heads if heads > 0 else 0
        return (size + 1) // 2 if attribute_of(node, "kv_cache_bit_width") == 4 else size

    def _width(self, name: str) -> int:
        """The size of a tensor's last axis, or 0."""
        while (node := self._producers.get(name)) and node.op_type in _KEEP_WIDTH and node.inputs:
            name = node.inputs[0]
        if node and node.op_type == "MatMulNBits":  # ONNX infers nothing past ONNX Runtime's own
            return int(attribute_of(node, "N", 0))
        if node and node.op_type == "MatMul" and node.inputs[-1] in self._graph.weights:
            name = node.inputs[-1]
        if name in self._graph.weights:
            return _last(self._graph.weights[name].shape)
        declared = self._graph.value_types.get(name, TensorSpec(name))
        return _last(declared.shape) or _last(self._inferred.get(name, declared).shape)

    @functools.cached_property
    def _inferred(self) -> dict[str, TensorSpec]:
        return infer_types(self._graph) | {spec.name: spec for spec in self._graph.inputs}


def _last(shape: tuple[Any, ...] | None) -> int:
    return shape[-1] if shape and isinstance(shape[-1], int) else 0
