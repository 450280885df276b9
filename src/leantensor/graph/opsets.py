"""Bring nodes that were written for an older opset up to the model's, with the same meaning."""

from collections.abc import Iterator, Mapping
from functools import cache

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    defs,
    helper,
    inliner,
    shape_inference,
)

from leantensor.graph.structure import canonical_domain, subgraphs
from leantensor.program.errors import ModelError, one_line

# A marked node waits in this domain, followed by its opset, until the types around it are known.
_MARK = "leantensor.opset."


def mark_if_changed(node: NodeProto, written: Mapping[str, int], target: Mapping[str, int]) -> None:
    """Mark a node whose operator is defined otherwise in the `target` opsets."""
    if canonical_domain(node.domain) or "" not in written or any(subgraphs(node)):
        return  # ONNX converts no other domain, and control flow has only gained types.
    if _meaning(node.op_type, written[""]) != _meaning(node.op_type, target[""]):
        node.domain = f"{_MARK}{written['']}"


def upgrade_marked(model: ModelProto) -> ModelProto:
    """ONNX converts whole functions, so each marked node becomes a function of its own."""
    marked = list(_marked(model.graph))
    if not marked:
        return model
    listed = ", ".join(sorted({node.op_type for node in marked}))
    opsets = len(model.opset_import)
    model.opset_import.append(helper.make_opsetid(_MARK, 1))
    model.functions.extend(_as_function(node, f"f{n}") for n, node in enumerate(marked))
    try:
        typed = shape_inference.infer_shapes(model)
        upgraded = inliner.inline_local_functions(typed, convert_version=True)
    except Exception as error:  # The C++ side raises several unrelated types.
        raise ModelError(
            f"it mixes opsets, and ONNX cannot convert {listed} to the newest: {one_line(error)}"
        ) from error
    del upgraded.opset_import[opsets:]
    # Only what the model itself declares may be held against it.
    upgraded.graph.ClearField("value_info")
    upgraded.graph.ClearField("output")
    upgraded.graph.value_info.extend(model.graph.value_info)
    upgraded.graph.output.extend(model.graph.output)
    return upgraded


@cache
def _meaning(op_type: str, opset: int) -> object:
    """All of a schema but the types that it allows."""
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None
    attributes = {name: (x.default_value, x.description) for name, x in schema.attributes.items()}
    return schema.doc, [x.name for x in (*schema.inputs, *schema.outputs)], attributes


def _marked(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        if node.domain.startswith(_MARK):
            yield node
        for body in subgraphs(node):
            yield from _marked(body)


def _as_function(node: NodeProto, name: str) -> FunctionProto:
    """A function that holds the node, which is turned into its call."""
    opset = helper.make_opsetid("", int(node.domain.removeprefix(_MARK)))
    inner = NodeProto()
    inner.CopyFrom(node)
    inner.domain = ""
    node.domain, node.op_type = _MARK, name
    node.ClearField("attribute")
    node.input[:] = dict.fromkeys(filter(None, inner.input))
    node.output[:] = list(filter(None, inner.output))
    return helper.make_function(_MARK, name, node.input, node.output, [inner], [opset])
