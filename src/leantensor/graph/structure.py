"""An ONNX model as a program, which the executor, the backends and the audit share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import GraphProto, NodeProto, helper

from leantensor.program.nodes import Node, Program, distinct
from leantensor.program.values import TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Graph(Program):
    """A model, or a piece of one. Each node's payload is its `NodeProto`.

    `path` is the file that holds exactly this graph, so reset it to None in a changed copy.
    """

    opsets: Mapping[str, int]
    ir_version: int
    value_types: Mapping[str, TensorSpec] = field(default_factory=dict, repr=False)
    path: Path | None = None
    # What that file reads beside it: "links" if they lead out of its folder.
    external_data: Literal["none", "files", "links"] = "none"


def node_of(proto: NodeProto, name: str) -> Node:
    captured = distinct(name for body in subgraphs(proto) for name in _outer_names(body))
    ends, domain = (tuple(proto.input), tuple(proto.output)), canonical_domain(proto.domain)
    return Node(name, proto.op_type, *ends, captured, domain, payload=proto)


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def numpy_dtype(onnx_type: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def local_names(body: GraphProto) -> set[str]:
    """The tensor names that a subgraph defines for itself."""
    return {
        *(value.name for value in body.input),
        *(weight.name for weight in body.initializer),
        *(weight.values.name for weight in body.sparse_initializer),
        *(name for node in body.node for name in node.output),
    }


def _outer_names(body: GraphProto) -> list[str]:
    used: list[str] = []
    for node in body.node:
        used.extend(node.input)
        for inner in subgraphs(node):
            used.extend(_outer_names(inner))
    used.extend(value.name for value in body.output)
    local = local_names(body)
    return [name for name in used if name not in local]
