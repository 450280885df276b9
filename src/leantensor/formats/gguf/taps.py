"""The nodes that llama.cpp has run, as steps for the referee."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.auditor.checks.taps import referee
from leantensor.auditor.findings import Finding, Listed
from leantensor.auditor.subject import Step, describe_shapes, explaining_failure
from leantensor.formats.gguf.file import GgmlType, GgufTensor
from leantensor.formats.gguf.operators import GgmlOperator, Setup, places_of_rows
from leantensor.formats.gguf.session import GgmlNode
from leantensor.program.nodes import Node

Described = Mapping[str, Any]  # a tensor

_MOST_DECODED = 2**22  # elements of a weight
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
            yield from self._judged([(node, when), *self._waiting.pop(_weight_of(node) or "", ())])
        while self._waiting:
            yield from self._judged(self._waiting.popitem()[1])
        self._held = {}

    def _judged(self, calls: Sequence[tuple[Node, str]]) -> Iterator[Finding]:
        """All have the same weight, or none. A large one is decoded some rows at a time."""
        parts = [(rows, node, when) for node, when in calls for rows in _rows_of(node.payload)]
        for rows, node, when in sorted(parts, key=lambda x: x[0].start if x[0] else -1):
            bare = Node(node.name, node.op_type, node.inputs, node.outputs)  # It holds no values.
            if node.name not in self.nodes:
                self.nodes[node.name] = bare
                yield Listed([bare])
            recorded, step, got = node.payload, Step(bare, None, [], frozenset()), np.empty(0)
            with explaining_failure(step):
                got = self._compute(step, _cut_to(recorded, rows) if rows else recorded)
            shapes = _shapes(bare, recorded) if rows or node.op_type == "GET_ROWS" else None
            where = f" and from row {rows.start:,} of its weight on" if rows and rows.start else ""
            yield from referee(step, [got], when + where, _ADVICE, shapes)

    def _compute(self, step: Step, recorded: GgmlNode) -> Array:
        """Gives what llama.cpp got."""
        step.operator = GgmlOperator(recorded.operation, setup_of(recorded))
        sources, got = sources_of(recorded), self._value(recorded.result)
        if recorded.operation == "GET_ROWS" and sources[0] and sources[1] and _is_table(sources[0]):
            step.operands = self._looked_up(sources[0], self._value(sources[1]))
        else:
            step.operands = [self._value(x) if x else None for x in sources]
        step.settle(step.operator.run_exact(step.operands))
        step.source = step.operator.source
        return got[places_of_rows(*step.operands)] if recorded.operation == "SET_ROWS" else got

    def _looked_up(self, table: Described, ids: Array) -> list[Array]:
        """Only the rows that are asked for, and their places among those."""
        rows, places = np.unique(ids, return_inverse=True)
        raw = self._tensors[table["weight"]].raw().reshape(table["shape"][2], -1)[rows]
        shape = 1, 1, len(rows), table["shape"][3]
        return [GgmlType.of(table["code"]).values(raw, shape), places.reshape(ids.shape)]

    def _value(self, tensor: Described) -> Array:
        storage, layout = GgmlType.of(tensor["code"]), (tensor["shape"], tensor["strides"])
        if "weight" not in tensor:
            return storage.values(tensor["data"], *layout)
        if (key := (tensor["weight"], tensor["offset"], *layout[0])) not in self._held:
            self._held = {}
            raw = self._tensors[tensor["weight"]].raw()[tensor["offset"] :]
            self._held[key] = storage.values(raw, *layout)
        return self._held[key]


def _is_table(tensor: Described) -> bool:
    is_whole = tensor["shape"] == tensor["root_shape"]
    return "weight" in tensor and is_whole and math.prod(tensor["shape"][:2]) == 1


def _rows_of(node: GgmlNode) -> Sequence[range | None]:
    """The runs of rows in which a product's weight is taken. None stands for all of a node."""
    weight = node.sources[0] if node.operation in ("MUL_MAT", "MUL_MAT_ID") else None
    if not weight or "weight" not in weight or math.prod(weight["shape"]) <= _MOST_DECODED:
        return [None]
    count = weight["shape"][2]
    step = max(_MOST_DECODED * count // math.prod(weight["shape"]), 1)
    return [range(at, min(at + step, count)) for at in range(0, count, step)]


def _cut_to(node: GgmlNode, rows: range) -> GgmlNode:
    weight, *others = node.sources
    assert weight
    weight = weight | {"offset": weight["offset"] + rows.start * weight["strides"][2]}
    weight["shape"] = [*weight["shape"][:2], len(rows), weight["shape"][3]]
    result = node.result | {"data": node.result["data"][rows.start * node.result["strides"][3] :]}
    result["shape"] = [*result["shape"][:3], len(rows)]
    return node._replace(sources=[weight, *others], result=result)


def _shapes(node: Node, recorded: GgmlNode) -> str:
    def blank(tensor: Described) -> Array:
        dtype = np.int32 if tensor["code"] == GgmlType.of("I32").code else FLOAT32
        return np.broadcast_to(np.zeros((), dtype), tensor["shape"])

    read = {name: blank(x) for name, x in zip(node.inputs, recorded.sources, strict=False) if x}
    return describe_shapes(read, {node.name: blank(recorded.result)})


def _weight_of(node: Node) -> str | None:
    return next((x["weight"] for x in node.payload.sources if x and "weight" in x), None)
