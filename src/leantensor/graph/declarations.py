"""What a model declares about its tensors, and whether that and its nodes are valid."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import IR_VERSION, checker, defs, shape_inference

from leantensor.graph.inferred_types import infer_types, typed_model
from leantensor.graph.structure import Graph
from leantensor.program.errors import one_line
from leantensor.program.values import TensorSpec, Value, describe_value, format_shape


def declared_types(graph: Graph) -> dict[str, TensorSpec]:
    """What a runtime knows of each input and result before it runs the whole graph."""
    names = [spec.name for spec in graph.inputs] + [x for node in graph.nodes for x in node.writes]
    known = {**graph.value_types, **infer_types(graph)}
    return {name: known.get(name, TensorSpec(name)) for name in names}


def contradiction(spec: TensorSpec, value: Value, sizes: dict[Any, int]) -> str | None:
    """`sizes` has the size of each named dimension met so far, and gains those of this one."""
    if not (isinstance(value, np.ndarray) and spec.is_numeric_tensor):
        return None
    dims = value.shape if spec.shape is None else spec.shape
    wanted = [
        sizes.setdefault(dim, size) if isinstance(dim, str) else size if dim is None else dim
        for dim, size in zip(dims, value.shape, strict=False)
    ]
    dtype = value.dtype if spec.dtype is None else spec.dtype
    if dtype == value.dtype and len(dims) == value.ndim and tuple(wanted) == value.shape:
        return None
    named = "".join(f", where {x} is {sizes[x]}" for x in dict.fromkeys(dims) if x in sizes)
    return (
        f"it gives {describe_value(value)}, but the model declares {spec.name!r} "
        f"as {dtype} {format_shape(dims)}{named}"
    )


def without(graph: Graph, names: Collection[str]) -> Graph:
    """The graph with nothing declared about these results."""
    return replace(
        graph,
        outputs=tuple(TensorSpec(x.name) if x.name in names else x for x in graph.outputs),
        value_types={name: x for name, x in graph.value_types.items() if name not in names},
        path=None,
    )


def types_on_any_input(graph: Graph) -> dict[str, TensorSpec]:
    """Only what follows from the inputs. Other declarations may be left from an earlier model."""
    bare = without(graph, graph.value_types.keys() - {x.name for x in graph.inputs})
    return {x.name: x for x in graph.inputs} | infer_types(bare)


def objection(graph: Graph) -> str | None:
    """What ONNX's own inference has against the nodes, their attributes and their types."""
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, dict(graph.opsets)
    try:
        for node in (x.payload for x in graph.nodes if not x.captured):
            if defs.has(node.op_type, graph.opsets.get(node.domain, 0), node.domain):
                checker.check_node(node, context)
        shape_inference.infer_shapes(typed_model(graph), check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        return one_line(str(error).rpartition("Error] ")[2])
    return None
