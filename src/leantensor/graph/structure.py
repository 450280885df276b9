"""The immutable form of a model, which the executor, the backends and the auditor share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TypeProto, helper

from leantensor.arrays.dtypes import Array
from leantensor.graph.errors import did_you_mean

# An array; a list of arrays for a sequence; None for an empty optional.
Value: TypeAlias = Any
Dim: TypeAlias = int | str | None


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A declared value. `dtype` and `shape` are None where the model does not say.

    For a sequence or an optional they describe the tensors inside it.
    """

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[Dim, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False
    # The declaration as written, which can also be of a kind that the fields cannot hold (a map).
    proto: TypeProto | None = field(default=None, compare=False, repr=False)

    @property
    def is_numeric_tensor(self) -> bool:
        """As far as is known."""
        holds_strings = self.dtype is not None and self.dtype.kind == "O"
        return not (self.is_sequence or self.is_optional or holds_strings)


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One operator call. `inputs` and `outputs` hold "" where an optional one is omitted.

    `captured` are the outer tensors that its subgraphs use, in order of first use. A bound node
    takes one value for each of `operands`: `inputs`, then `captured`. `reads` is the same
    without blanks and repeats.
    """

    name: str
    op_type: str
    domain: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...]
    reads: tuple[str, ...]
    proto: NodeProto = field(repr=False)

    @classmethod
    def from_proto(cls, proto: NodeProto, name: str) -> Self:
        inputs = tuple(proto.input)
        captured = _distinct(name for body in subgraphs(proto) for name in _outer_names(body))
        return cls(
            name=name,
            op_type=proto.op_type,
            domain=canonical_domain(proto.domain),
            inputs=inputs,
            outputs=tuple(proto.output),
            captured=captured,
            reads=_distinct(inputs + captured),
            proto=proto,
        )

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.captured

    @property
    def writes(self) -> tuple[str, ...]:
        """`outputs` without blanks."""
        return tuple(name for name in self.outputs if name)


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """A model, or a piece of one, with its nodes in an order in which they can run.

    `inputs` are required. `optional_inputs` have a default in `weights`. `path` is the file that
    holds exactly this graph, so reset it to None in a changed copy.
    """

    nodes: tuple[Node, ...] = field(repr=False)
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: Mapping[str, Array] = field(repr=False)
    opsets: Mapping[str, int]
    ir_version: int
    optional_inputs: tuple[TensorSpec, ...] = field(default=(), repr=False)
    value_types: Mapping[str, TensorSpec] = field(default_factory=dict, repr=False)
    path: Path | None = None
    # What that file reads beside it: "links" if they lead out of its folder.
    external_data: Literal["none", "files", "links"] = "none"

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.outputs)

    def select_outputs(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        """The requested tensor names, checked and without repeats; by default the graph's own."""
        if outputs is None:
            return _distinct(self.output_names)
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        known = {spec.name for spec in self.inputs}.union(self.weights, self.output_names)
        known.update(name for node in self.nodes for name in node.writes)
        for name in outputs:
            if name not in known:
                raise ValueError(f"the model has no tensor {name!r}{did_you_mean(name, known)}")
        if len(outputs) == 0:
            raise ValueError("outputs must name at least one tensor")
        return _distinct(outputs)

    def nodes_for(self, outputs: Iterable[str]) -> tuple[Node, ...]:
        """The nodes that `outputs` depend on, in running order."""
        needed = set(outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads)
        return tuple(reversed(kept))


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def format_shape(shape: Iterable[Dim]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def describe_value(value: Value) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype} {format_shape(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "none" if value is None else type(value).__name__


def read_only(value: Value) -> Value:
    """A view that cannot be written to. The original stays as it is."""
    if isinstance(value, list):
        return [read_only(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def copy_value(value: Value) -> Value:
    if isinstance(value, list):
        return [copy_value(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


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


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))
