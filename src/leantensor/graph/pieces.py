"""Cut pieces out of a graph, so that they can run on their own."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from onnx import NodeProto

from leantensor.arrays.dtypes import Array
from leantensor.files.dump_format import unused_name
from leantensor.graph.order import sort_nodes
from leantensor.graph.protos import to_proto
from leantensor.graph.structure import Graph, local_names, node_of, subgraphs
from leantensor.program.nodes import Node
from leantensor.program.values import TensorSpec, Value, read_only

__all__ = ["between", "cut", "rename_node", "require_inputs", "to_proto"]


def cut(
    graph: Graph,
    nodes: Sequence[Node],
    values: Mapping[str, Value],
    outputs: Sequence[str] | None = None,
    *,
    constants: Mapping[str, Array] | None = None,
    declared: Mapping[str, TensorSpec] = MappingProxyType({}),
) -> Graph:
    """A graph of just `nodes`, which need not be connected. No array is copied.

    A tensor that they read from outside becomes a weight if it is in `constants` (by default,
    the weights of `graph`), and otherwise an input with the type and shape it has in `values`.
    `outputs` defaults to all that the nodes write. They are left undeclared, so that a backend
    works out their types and shapes for itself. A tensor in `declared` is declared so instead.
    """
    constants = graph.weights if constants is None else constants
    written = dict.fromkeys(name for node in nodes for name in node.writes)
    outputs = list(written if outputs is None else outputs)
    used = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    outside = dict.fromkeys(name for name in used if name not in written)

    weights = {name: read_only(constants[name]) for name in outside if name in constants}
    inputs = tuple(_describe(name, values, graph) for name in outside if name not in weights)
    inputs = tuple(_opened(x, declared[x.name]) if x.name in declared else x for x in inputs)
    typed = (name for name in written if name in declared and declared[name].dtype is not None)
    types = {name: replace(declared[name], name=name) for name in typed}
    return Graph(
        nodes=sort_nodes(nodes, outside, outputs),
        inputs=inputs,
        outputs=tuple(types.get(name, TensorSpec(name)) for name in outputs),
        weights=MappingProxyType(weights),
        opsets=graph.opsets,
        ir_version=graph.ir_version,
        value_types=MappingProxyType(types | {spec.name: spec for spec in inputs}),
    )


def between(graph: Graph, fed: Sequence[TensorSpec], outputs: Sequence[str]) -> Graph:
    """The part that computes `outputs` when the tensors in `fed` are given and not computed."""
    given = {spec.name: spec for spec in fed}
    taken = {name for node in graph.nodes for name in node.operands + node.outputs}
    used = set(outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if any(name in used and name not in given for name in node.writes):
            used.update(node.reads)
            # It runs for another of its outputs, and must not overwrite the one that is given.
            aside = {x: unused_name(f"{x}/replaced", taken) for x in node.writes if x in given}
            nodes.append(rename_node(node, writes=aside) if aside else node)
    # Sizes declared downstream may have followed from inputs that are now gone.
    types = given or graph.value_types
    return replace(
        graph,
        nodes=tuple(reversed(nodes)),
        inputs=tuple(spec for spec in (*graph.inputs, *fed) if spec.name in used),
        optional_inputs=tuple(spec for spec in graph.optional_inputs if spec.name in used),
        outputs=tuple(types.get(name, TensorSpec(name)) for name in outputs),
        weights={name: array for name, array in graph.weights.items() if name in used},
        value_types={name: spec for name, spec in types.items() if name in used},
        path=None,
    )


def rename_node(
    node: Node,
    *,
    reads: Mapping[str, str] | None = None,
    writes: Mapping[str, str] | None = None,
    name: str | None = None,
) -> Node:
    """A copy of `node` wired to other tensors, inside its subgraphs too. Other names are kept."""
    proto = NodeProto()
    proto.CopyFrom(node.payload)
    renamed = {old: reads[old] for old in node.reads if old in reads} if reads else {}
    _rename_reads(proto, renamed)
    if writes:
        proto.output[:] = [output and writes.get(output, output) for output in node.outputs]
    return node_of(proto, name or node.name)


def require_inputs(graph: Graph, names: Iterable[str]) -> Graph:
    """A copy of `graph` in which these optional inputs have lost their defaults."""
    required = set(names)
    moved = tuple(spec for spec in graph.optional_inputs if spec.name in required)
    weights = {name: array for name, array in graph.weights.items() if name not in required}
    return replace(
        graph,
        inputs=graph.inputs + moved,
        optional_inputs=tuple(spec for spec in graph.optional_inputs if spec.name not in required),
        weights=MappingProxyType(weights),
        path=None,
    )


def _rename_reads(proto: NodeProto, renamed: Mapping[str, str]) -> None:
    proto.input[:] = [renamed.get(name, name) for name in proto.input]
    for body in subgraphs(proto):
        local = local_names(body)
        visible = {old: new for old, new in renamed.items() if old not in local}
        for inner in body.node:
            _rename_reads(inner, visible)
        for value in (*body.output, *body.value_info):
            value.name = visible.get(value.name, value.name)


def _opened(spec: TensorSpec, declared: TensorSpec) -> TensorSpec:
    """`spec` with each size left open, unless the declaration fixes it."""
    if spec.shape is None:
        return spec
    dims = declared.shape if len(declared.shape or ()) == len(spec.shape) else None
    shape = (
        dim if dim == size or isinstance(dim, str) else f"{spec.name}.{axis}"
        for axis, (dim, size) in enumerate(itertools.zip_longest(dims or (), spec.shape))
    )
    return replace(spec, shape=tuple(shape))


def _describe(name: str, values: Mapping[str, Value], graph: Graph) -> TensorSpec:
    if name not in values:
        raise ValueError(f"the piece reads {name!r}, which is neither a constant nor in values")
    value = values[name]
    declared = graph.value_types.get(name, TensorSpec(name))
    # An empty sequence or optional has no element to take a type from.
    fallback = np.dtype(np.float32) if declared.dtype is None else declared.dtype
    if value is None:
        return TensorSpec(name, fallback, None, declared.is_sequence, is_optional=True)
    if isinstance(value, list):
        dtype = value[0].dtype if value else fallback
        return TensorSpec(name, dtype, None, is_sequence=True, is_optional=declared.is_optional)
    return TensorSpec(name, value.dtype, value.shape, is_optional=declared.is_optional)
