"""What providers are documented not to take, as far as a remedy could bring it into a model.

From the operator tables of onnx-tensorrt, and of ONNX Runtime's QNN and Core ML providers. A run on
the provider itself shows more, so these only warn.
"""

from collections.abc import Iterator

from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names
from leantensor.program.nodes import Node

_ON_INTEGERS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger")
_LACKING = {
    "TensorRT": _ON_INTEGERS,
    "QNN": (*_ON_INTEGERS, "Atanh", "Mod", "Range", "ScatterElements"),
    "Core ML": (
        *_ON_INTEGERS, "Abs", "Atanh", "DequantizeLinear", "Equal", "Expand", "Greater", "Less",
        "Mod", "Neg", "Pad", "ReduceMin", "ScatterElements", "Where",
    ),
}  # fmt: skip
_SHIFTED = "zero points other than 0"


def lost_providers(before: Graph, after: Graph) -> Iterator[str]:
    """A sentence for each provider that could take all of `before`, by these rules, and no more."""
    for provider in _LACKING:
        if not _obstacles(before, provider) and (found := _obstacles(after, provider)):
            nodes = list_names(name for each in found.values() for name in each)
            yield (
                f"By its documentation, {provider} does not take {' or '.join(sorted(found))}, "
                f"which the repair put in {nodes}."
            )


def _obstacles(graph: Graph, provider: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.op_type in _LACKING[provider]:
            found.setdefault(node.op_type, []).append(node.name)
        elif provider == "TensorRT" and _is_shifted(node, graph):
            found.setdefault(_SHIFTED, []).append(node.name)
    return found


def _is_shifted(node: Node, graph: Graph) -> bool:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.inputs) < 3:
        return False
    zero = graph.weights.get(node.inputs[2])
    return zero is not None and bool(zero.any())
