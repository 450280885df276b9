"""Reach the nodes inside bodies and local functions, by the names that an audit gives them."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

_SHARED_NAME = "leantensor.shared_name"

Scope: TypeAlias = ir.Graph | ir.Function


def callee(model: ir.Model, node: ir.Node) -> ir.Function | None:
    return model.functions.get(node.op_identifier())


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    return {
        name: x.as_graph()
        for name, x in node.attributes.items()
        if x.type == ir.AttributeType.GRAPH and not x.is_ref()
    }


def nodes_by_path(
    model: ir.Model, scope: Scope | None = None, prefix: str = ""
) -> Iterator[tuple[str, ir.Node]]:
    """In running order: `call/node` inside a function, `loop/body/node` inside a body."""
    for node in list(model.graph if scope is None else scope):
        path = f"{prefix}{node.name}"
        yield path, node
        if (function := callee(model, node)) is not None:
            yield from nodes_by_path(model, function, f"{path}/")
        for name, body in bodies(node).items():
            yield from nodes_by_path(model, body, f"{path}/{name}/")


def separate_calls(model: ir.Model) -> None:
    """Give each call a function of its own, so that an edit reaches only one."""
    calls: Counter[ir.OperatorIdentifier] = Counter()
    for _, node in nodes_by_path(model):
        if (function := callee(model, node)) is not None:
            calls[node.op_identifier()] += 1
            own = function.clone()
            own.meta[_SHARED_NAME] = function.name
            own.name = f"{function.name}_{calls[node.op_identifier()]}"
            while own.identifier() in model.functions:
                own.name += "_"
            model.functions[own.identifier()] = own
            node.op_type = own.name
    for identifier in calls:
        del model.functions[identifier]


def merge_calls(model: ir.Model) -> None:
    """Undo `separate_calls` where the functions are still alike. The first keeps the name."""
    kept: dict[bytes, str] = {}
    calls = [x for _, x in nodes_by_path(model) if callee(model, x) is not None]

    def merge(node: ir.Node) -> None:
        function = callee(model, node)
        if function is None or _SHARED_NAME not in function.meta:
            return
        for _, inner in list(nodes_by_path(model, function)):
            merge(inner)
        del model.functions[function.identifier()]
        own_name, function.name = function.name, function.meta.pop(_SHARED_NAME)
        text = ir.serde.serialize_function(function, create_value_info=True).SerializeToString()
        if text not in kept:
            function.name = own_name if function.identifier() in model.functions else function.name
            model.functions[function.identifier()], kept[text] = function, function.name
        node.op_type = kept[text]

    for call in calls:
        merge(call)
