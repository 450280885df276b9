"""Where a node came from in PyTorch, as far as the exporter recorded it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from leantensor.graph.structure import Graph
from leantensor.program.nodes import Node, Place

_PYTHON_FRAME = re.compile(r'File "(.+?)", line (\d+)')  # outermost first
_SCRIPT_FRAME = re.compile(r"^(.+?\.py|<.+?>)\((\d+)\): ", re.MULTILINE)  # innermost first
_TORCH_ITSELF = re.compile(r"(^|[/\\])torch[/\\](nn|onnx|jit|export|fx|functional|utils|_)")


def with_places(graph: Graph, scope: str = "") -> Graph:
    """The nodes of a body also get its `scope` before their names."""
    named = {x.payload.name: x for x in graph.nodes}
    nodes = (replace(x, name=scope + x.name, place=_place(x, graph, named)) for x in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _place(node: Node, graph: Graph, named: dict[str, Node]) -> Place:
    recorded = {x.key: x.value for x in node.payload.metadata_props if isinstance(x.value, str)}
    # The last scope is the FX node.
    scopes = re.findall(r"'([^']*)'", recorded.get("pkg.torch.onnx.name_scopes", ""))[-2:-1]
    frames = _PYTHON_FRAME.findall(recorded.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    frames = frames or _SCRIPT_FRAME.findall(str(node.payload.doc_string))
    module = scopes[0] if scopes else _module_in_name(node, graph, named)
    return Place(module or None, _source(frames))


def _module_in_name(node: Node, graph: Graph, named: dict[str, Node]) -> str:
    """TorchScript writes `block.layers.0.1` as `/block/layers.0/layers.0.1/Conv`."""

    def weights(of: Node) -> list[str]:
        computed = [x for x in of.inputs if x in graph.writers and graph.writers[x].reads]
        return [x for x in of.inputs[1:] if x not in computed and x[:1] != "/"]

    parts, path = node.name.split("/"), list[str]()
    for at in range(1, len(parts) - 1) if not parts[0] else ():
        # A module's second call gets `_1`, but so may the name of another module.
        bare = re.sub(r"_\d+$", "", parts[at])
        first = named.get("/".join([*parts[:at], bare, *parts[at + 1 :]]))
        part = bare if first and (first is node or weights(first) == weights(node)) else parts[at]
        if path and part.startswith(f"{path[-1]}."):
            path.pop()
        path.append(part)
    return ".".join(path)


def _source(frames: Iterable[tuple[str, str]]) -> str | None:
    """The innermost line that is not PyTorch's own, or failing that the innermost."""
    ranked = sorted(frames, key=lambda frame: bool(_TORCH_ITSELF.search(frame[0])))
    return ":".join(ranked[0]) if ranked else None
