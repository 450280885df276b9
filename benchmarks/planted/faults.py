"""Plant one fault in a network, audit it, and say how that came out."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import leantensor as lt
from benchmarks.planted.graphs import Network, Site

Result = Literal["right", "with innocents", "misplaced", "missed", "false alarm"]
# How far a wrong factor is from 1. A conversion to int8 alone costs some regions several percent.
_SIZES = {"float32": 1e-3, "float16": 0.05, "int8": 0.25}


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs(attribute.g)


def _find(graph: onnx.GraphProto, name: str) -> list[onnx.NodeProto]:
    """The audit puts a scope before a name in a body, and a number after one that it repeats."""
    return [x for x in graph.node if x.name.rpartition("/")[2].partition("#")[0] == name]


def append(graph: onnx.GraphProto, node: onnx.NodeProto, *steps: tuple[Any, ...]) -> None:
    """Pass its result through more nodes, each given as an operator, a constant and attributes."""
    at, result = list(graph.node).index(node) + 1, node.output[0]
    names = [f"{result}_{n}" for n in range(len(steps))] + [result]
    node.output[0], added = names[0], []
    for n, (op_type, value, attributes) in enumerate(steps):
        constants = [f"{names[n]}_by"] * (value is not None)
        for name in constants:
            tensor = numpy_helper.from_array(value)
            added.append(helper.make_node("Constant", [], [name], name, value=tensor))
        inputs = [names[n], *constants]
        added.append(helper.make_node(op_type, inputs, [names[n + 1]], names[n], **attributes))
    for new in reversed(added):
        graph.node.insert(at, new)


def _scale(graph: onnx.GraphProto, node: onnx.NodeProto, kind: str, size: float) -> None:
    append(graph, node, ("Mul", np.asarray(1 + size, "f2" if kind == "float16" else "f4"), {}))


def _backend(plant: Callable[[onnx.GraphProto], None]) -> Callable[..., Any]:
    def run(path: Path, feeds: dict[str, Any]) -> dict[str, Any]:
        model = onnx.load(path)
        for graph in list(_graphs(model.graph)):
            plant(graph)
        return lt.GraphModel(model).execute(feeds)

    return run


def fused(site: Site, plant: Callable[[onnx.GraphProto, Any], None]) -> Callable[..., Any]:
    """It goes wrong only where it has both nodes, and the tensor between them is no output."""

    def edit(graph: onnx.GraphProto) -> None:
        hidden = {x.output[0] for x in _find(graph, site.first)} - {x.name for x in graph.output}
        for node in (x for x in _find(graph, site.second) if hidden & {*x.input}):
            plant(graph, node)

    return _backend(edit)


def _judged(report: lt.AuditReport, *guilty: str) -> Result:
    """A culprit is right if it holds a guilty node, or one that was added after such a node."""

    def is_guilty(name: str) -> bool:
        return name.rpartition("/")[2].removeprefix("new_").partition("_")[0] in guilty

    hits = [any(map(is_guilty, x.nodes)) for x in report.culprits]
    if not any(hits):
        return "missed" if report.ok else "misplaced"
    return "right" if all(hits) else "with innocents"


def _renamed(model: onnx.ModelProto, seed: int) -> onnx.ModelProto:
    """Half of the copies share no name with their original."""
    model = copy.deepcopy(model)
    for graph in _graphs(model.graph) if seed % 2 else ():
        for each in (*graph.input, *graph.output, *graph.initializer, *graph.node):
            each.name = f"new_{each.name}" if each.name != "x" else "x"
        for names in (x for node in graph.node for x in (node.input, node.output)):
            names[:] = [f"new_{x}" if x != "x" else x for x in names]
    return model


def _site(network: Network, seed: int, in_bodies: bool = True) -> Site:
    sites = [x for x in network.sites if in_bodies or not x.in_body]
    return sites[np.random.default_rng(seed).integers(len(sites))]


def sound(seed: int, kind: str) -> Result:
    network, original = Network(seed, kind), Network(seed, "float32").model
    copied = _renamed(network.model, seed)
    report = lt.audit(copied, network.feeds, original=original, backend="onnxruntime")
    return "right" if report.verdict == "clean" else "false alarm"


def wrong_node(seed: int, kind: str) -> Result:
    network = Network(seed, kind)
    name, size = _site(network, seed).second, _SIZES["float16" if kind == "float16" else "float32"]

    def edit(graph: onnx.GraphProto) -> None:
        for node in _find(graph, name):
            _scale(graph, node, kind, size)

    return _judged(lt.audit(network.model, network.feeds, backend=_backend(edit)), name)


def wrong_fusion(seed: int, kind: str) -> Result:
    network = Network(seed, kind)
    site, size = _site(network, seed), _SIZES["float32" if kind == "float32" else "float16"]
    backend = fused(site, lambda graph, node: _scale(graph, node, kind, size))
    return _judged(lt.audit(network.model, network.feeds, backend=backend), site.second)


def truncating_fusion(seed: int, kind: str) -> Result | None:
    """Its results are half a step too low on average, or in float16 too near to zero."""
    network = Network(seed, kind)
    if kind == "float32":
        return None
    if kind == "float16":
        site = _site(network, seed)
        wide, narrow = (("Cast", None, {"to": x}) for x in (TensorProto.FLOAT, TensorProto.FLOAT16))
        # A third of the time this takes a whole step off, and else none.
        steps = wide, ("Mul", np.float32(1 - 0.72 * 2**-11), {}), narrow
    else:
        scales = {x.name: numpy_helper.to_array(x) for x in network.model.graph.initializer}
        names = [x.second for x in network.sites if f"{x.second}_scale" in scales]
        site = Site(name := names[seed % len(names)], f"{name}_q", False)

    def plant(graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
        if kind == "float16":
            return append(graph, node, *steps)
        first = next(x for x in graph.node if x.output[0] == node.input[0])
        return append(graph, first, ("Sub", scales[f"{site.first}_scale"] / 2, {}))

    report = lt.audit(network.model, network.feeds, backend=fused(site, plant))
    return _judged(report, site.first, site.second)


def _converted(seed: int, kind: str, edit: Callable[[Any, Any], None]) -> Result:
    network, original = Network(seed, kind), Network(seed, "float32").model
    name, model = _site(network, seed, in_bodies=False).second, copy.deepcopy(network.model)
    edit(model.graph, *_find(model.graph, name))
    report = lt.audit(_renamed(model, seed), network.feeds, original=original, backend="numpy")
    return _judged(report, name)


def inserted_node(seed: int, kind: str) -> Result:
    return _converted(seed, kind, lambda graph, node: _scale(graph, node, kind, _SIZES[kind]))


def other_operator(seed: int, kind: str) -> Result:
    def edit(_: onnx.GraphProto, node: onnx.NodeProto) -> None:
        others = {"Add": "Sub", "Mul": "Add", "LayerNormalization": "Mul", "Softmax": "Sigmoid"}
        node.op_type = others.get(node.op_type, "Softsign")

    return _converted(seed, kind, edit)


def leftover_cast(seed: int, kind: str) -> Result:
    own = TensorProto.FLOAT16 if kind == "float16" else TensorProto.FLOAT
    casts = [("Cast", None, {"to": x}) for x in (TensorProto.INT32, own)]
    return _converted(seed, kind, lambda graph, node: append(graph, node, *casts))


CASES: dict[str, Callable[[int, str], Result | None]] = {
    "No fault, on ONNX Runtime and against the original": sound,
    "A node is off by a factor": wrong_node,
    "A fused pair is off by a factor": wrong_fusion,
    "A fused pair truncates": truncating_fusion,
    "The copy has one more node": inserted_node,
    "The copy has another operator": other_operator,
    "The copy has a Cast to integers": leftover_cast,
}
