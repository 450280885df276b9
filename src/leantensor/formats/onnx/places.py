"""Where a node came from in PyTorch, as far as the exporter recorded it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from onnx import NodeProto

from leantensor.graph.structure import subgraphs
from leantensor.program.nodes import Node

_PYTHON_FRAME = re.compile(r'File "(.+?)", line (\d+)')  # outermost first
_SCRIPT_FRAME = re.compile(r"^(.+?\.py|<.+?>)\((\d+)\): ", re.MULTILINE)  # innermost first
_TORCH_ITSELF = re.compile(r"(^|[/\\])torch[/\\](nn|onnx|jit|export|fx|functional|utils|_)")


class Origins:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._protos = {x.name: x.payload for x in nodes}
        self._inner = [x for node in nodes for x in _inside(node.payload) if x.name]
        self._computed = {name for x in nodes if x.reads for name in x.writes}

    def of(self, name: str) -> tuple[str | None, str | None]:
        """The module and the "file:line" of a node, which may lie in a control-flow body."""
        inner = (x for x in self._inner if name.endswith(f"/{x.name}"))
        proto = self._protos.get(name) or max(inner, key=lambda x: len(x.name), default=None)
        if proto is None:
            return None, None
        recorded = {x.key: x.value for x in proto.metadata_props if isinstance(x.value, str)}
        # The last scope is the FX node.
        scopes = re.findall(r"'([^']*)'", recorded.get("pkg.torch.onnx.name_scopes", ""))[-2:-1]
        frames = _PYTHON_FRAME.findall(recorded.get("pkg.torch.onnx.stack_trace", ""))[::-1]
        frames = frames or _SCRIPT_FRAME.findall(str(proto.doc_string))
        module = scopes[0] if scopes else self._module_in_name(proto)
        return module or None, _source(frames)

    def _module_in_name(self, proto: NodeProto) -> str:
        """TorchScript writes `block.layers.0.1` as `/block/layers.0/layers.0.1/Conv`."""
        parts, path = proto.name.split("/"), list[str]()
        for at in range(1, len(parts) - 1) if not parts[0] else ():
            # A module's second call gets `_1`, but so may the name of another module.
            bare = re.sub(r"_\d+$", "", parts[at])
            first = self._protos.get("/".join([*parts[:at], bare, *parts[at + 1 :]]))
            is_called_again = first is not None and self._weights(first) == self._weights(proto)
            part = bare if is_called_again else parts[at]
            if path and part.startswith(f"{path[-1]}."):
                path.pop()
            path.append(part)
        return ".".join(path)

    def _weights(self, proto: NodeProto) -> list[str]:
        return [x for x in proto.input[1:] if x not in self._computed and x[:1] != "/"]


def _source(frames: Iterable[tuple[str, str]]) -> str | None:
    """The innermost line that is not PyTorch's own, or failing that the innermost."""
    ranked = sorted(frames, key=lambda frame: bool(_TORCH_ITSELF.search(frame[0])))
    return ":".join(ranked[0]) if ranked else None


def _inside(proto: NodeProto) -> Iterator[NodeProto]:
    for node in (x for body in subgraphs(proto) for x in body.node):
        yield node
        yield from _inside(node)
