"""Chooses the implementation of a node."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx

from leantensor.graph.operators.attributes import attribute_value
from leantensor.graph.operators.fallback import FallbackOperator
from leantensor.graph.operators.microsoft.domain import DOMAIN as MICROSOFT
from leantensor.graph.operators.microsoft.domain import IN_DEFAULT_DOMAIN
from leantensor.graph.operators.native import NativeOperator
from leantensor.graph.operators.registry import Definition, find_definition, qualified_name
from leantensor.graph.operators.signatures import check_inputs, complete_attributes
from leantensor.graph.operators.standard import (  # noqa: F401  registers their operators
    activations,
    casts,
    containers,
    convolution,
    elementwise,
    generators,
    grid_sample,
    indices,
    matrices,
    normalization,
    pools,
    quantization,
    recurrent,
    reductions,
    resize,
    shapes,
    spectra,
)
from leantensor.program.operator import Operator, UnsupportedOperatorError

_GRAPH_TYPES = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


class _Implementation(NamedTuple):
    """What all nodes of one operator at one opset share."""

    schema: onnx.defs.OpSchema
    attribute_names: frozenset[str]
    required: frozenset[str]
    definition: Definition | None
    defaults: dict[str, Any]


def bind(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Operator:
    """Prepare a node for running; `opsets` maps domains, "" for the default one, to versions.

    Raises UnsupportedOperatorError if neither we nor `onnx.reference` can compute it.
    """
    op_type = node.op_type
    domain = "" if node.domain == "ai.onnx" else node.domain
    if domain not in opsets:
        raise UnsupportedOperatorError(f"{op_type}: the model imports no opset for {domain!r}")
    definition = _runtime_definition(domain, op_type, opsets[domain])
    if definition is not None:
        given = {name: attribute_value(each) for name, each in _attributes(node).items()}
        check_inputs(op_type, definition.function, node.input)
        attributes = complete_attributes(op_type, definition.function, given)
        return NativeOperator(op_type, definition, attributes, len(node.output))

    plan = _plan(domain, op_type, opsets[domain])
    names = set(_attributes(node))
    if unknown := names - plan.attribute_names:
        raise UnsupportedOperatorError(
            f"{op_type} has no attribute {min(unknown)!r} at opset {opsets[domain]}"
        )
    if missing := plan.required - names:
        raise UnsupportedOperatorError(f"{op_type} lacks its attribute {min(missing)!r}")

    if plan.definition is None or not names <= plan.definition.keywords:
        return FallbackOperator(node, plan.schema, opsets)
    given = {each.name: attribute_value(each) for each in node.attribute if each.name in names}
    return NativeOperator(op_type, plan.definition, plan.defaults | given, len(node.output))


def _attributes(node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
    if any(attribute.type in _GRAPH_TYPES for attribute in node.attribute):
        raise UnsupportedOperatorError(f"{node.op_type} holds a graph, so it is not one operator")
    # ONNX reserves a leading "__" for tools' own notes.
    return {each.name: each for each in node.attribute if not each.name.startswith("__")}


def _runtime_definition(domain: str, op_type: str, opset: int) -> Definition | None:
    """Ours for one of ONNX Runtime's own operators, which all are of version 1."""
    if domain == MICROSOFT:
        is_known = opset == 1
    else:
        is_known = not domain and op_type in IN_DEFAULT_DOMAIN and not onnx.defs.has(op_type, opset)
    return find_definition(op_type, 1, MICROSOFT) if is_known else None


@functools.cache
def _plan(domain: str, op_type: str, opset: int) -> _Implementation:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        raise UnsupportedOperatorError(
            f"{qualified_name(domain, op_type)} is not a standard ONNX operator at opset {opset}"
        ) from None
    definition = find_definition(op_type, schema.since_version, domain)
    declared = schema.attributes
    defaults = {
        name: attribute_value(attribute.default_value)
        for name, attribute in declared.items()
        if definition and name in definition.keywords and attribute.default_value.type
    }
    required = frozenset(name for name, attribute in declared.items() if attribute.required)
    return _Implementation(schema, frozenset(declared), required, definition, defaults)
