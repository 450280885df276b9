"""The nodes that llama.cpp has run, as steps for the referee."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.auditor.checks.taps import referee
from leantensor.auditor.findings import Finding, Listed
from leantensor.auditor.subject import Step, explaining_failure
from leantensor.formats.gguf.file import GgmlType, GgufTensor
from leantensor.formats.gguf.operators import GgmlOperator, Setup, places_of_rows
from leantensor.formats.gguf.session import GgmlNode
from leantensor.program.nodes import Node

Described = Mapping[str, Any]  # a tensor

_ADVICE = (
    "Try another build of llama.cpp, or other options such as flash_attn=off, which has not been "
    "tried on this model, and report it to llama.cpp."
)


class Namer:
    """llama.cpp's names repeat, so a node goes by its name, its operation and its order."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str, int], str] = {}
        self._uses = Counter[str]()

    def nodes(self, call: Iterable[GgmlNode]) -> Iterator[tuple[Node, GgmlNode]]:
        """A tensor that is written in place has the name of its last writer."""
        seen, writers = Counter[tuple[str, str]](), dict[int, str]()
        for x in call:
            own = x.result["name"].partition(" (")[0].strip() or x.operation.lower()
            seen[own, x.operation] += 1
            if (key := (own, x.operation, seen[own, x.operation])) not in self._names:
                self._uses[own] += 1
                self._names[key] = own + f"#{self._uses[own]}" * (self._uses[own] > 1)
            name = self._names[key]
            reads = [root_name(each, writers) if each else "" for each in sources_of(x)]
            before = (root_name(x.result, writers),) * writes_in_part(x)
            writers[x.result["root"]] = name
            yield Node(name, x.operation, tuple(reads), (name,), before, payload=x), x


def root_name(tensor: Described, writers: dict[int, str]) -> str:
    return str(tensor.get("weight") or writers.setdefault(tensor["root"], f"input {len(writers)}"))


def writes_in_part(node: GgmlNode) -> bool:
    return node.operation == "SET_ROWS" or node.result["shape"] != node.result["root_shape"]


def sources_of(node: GgmlNode) -> list[dict[str, Any] | None]:
    """Without the one that is only written to."""
    sources = node.sources[: {"CPY": 1, "SET_ROWS": 2}.get(node.operation)]
    return sources[: max((at + 1 for at, x in enumerate(sources) if x), default=0)]


def setup_of(node: GgmlNode) -> Setup:
    storages = [GgmlType.of(x["code"]) if x else None for x in sources_of(node)]
    return Setup(
        node.settings, tuple(node.result["shape"]), storages, GgmlType.of(node.result["code"])
    )


class Referee:
    def __init__(self, tensors: Mapping[str, GgufTensor]) -> None:
        self._tensors, self._namer = tensors, Namer()
        self._held: dict[object, Array] = {}  # one weight
        self._waiting = defaultdict[str | None, list[tuple[Node, str]]](list)
        self.nodes: dict[str, Node] = {}

    def keep(self, call: Iterable[GgmlNode], when: str) -> None:
        """A short call waits for the long one, so that each weight is decoded only once."""
        for node, _ in self._namer.nodes(call):
            self._waiting[_weight_of(node)].append((node, when))

    def findings(self, call: Iterable[GgmlNode], when: str) -> Iterator[Finding]:
        for node, _ in self._namer.nodes(call):
            yield from self._judged(node, when)
            for each in self._waiting.pop(_weight_of(node) or "", ()):
                yield from self._judged(*each)
        while self._waiting:
            for each in self._waiting.popitem()[1]:
                yield from self._judged(*each)
        self._held = {}

    def _judged(self, node: Node, when: str) -> Iterator[Finding]:
        recorded: GgmlNode = node.payload
        bare = Node(node.name, node.op_type, node.inputs, node.outputs)  # which holds no values
        if node.name not in self.nodes:
            self.nodes[node.name] = bare
            yield Listed([bare])
        step, got = Step(bare, None, [], frozenset()), np.empty(0)
        with explaining_failure(step):
            step.operator = GgmlOperator(node.op_type, setup_of(recorded))
            step.operands = [self._value(x) if x else None for x in sources_of(recorded)]
            got = self._value(recorded.result)
            if node.op_type == "SET_ROWS":
                got = got[places_of_rows(*step.operands)]
            step.settle(step.operator.run_exact(step.operands))
            step.source = step.operator.source
        yield from referee(step, [got], when, _ADVICE)

    def _value(self, tensor: Described) -> Array:
        storage, layout = GgmlType.of(tensor["code"]), (tensor["shape"], tensor["strides"])
        if "weight" not in tensor:
            return storage.values(tensor["data"], *layout)
        if (key := (tensor["weight"], tensor["offset"], *layout[0])) not in self._held:
            self._held = {}
            raw = self._tensors[tensor["weight"]].raw()[tensor["offset"] :]
            self._held[key] = storage.values(raw, *layout)
        return self._held[key]


def _weight_of(node: Node) -> str | None:
    return next((x["weight"] for x in node.payload.sources if x and "weight" in x), None)
