"""Compute a tensor of the copy with the original's own nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnx import version_converter

from leantensor.arrays.dtypes import DType
from leantensor.graph.inferred_types import typed_model
from leantensor.graph.structure import Graph
from leantensor.repairer.editor import Editor, InapplicableError, given
from leantensor.repairer.storage import from_graph, tensor_of


@dataclass(frozen=True)
class Graft:
    piece: Graph  # of the original, with one output
    sources: Mapping[str, str]  # for each input of the piece, the copy's tensor
    target: str
    casts: Mapping[str, DType]  # the types that the copy's tensors lack, or have, at the edges
    is_guarded: bool = False  # ONNX Runtime would quantise a product between two scales again

    @property
    def size(self) -> int:
        return sum(x.nbytes for x in self.piece.weights.values())

    def __call__(self, editor: Editor) -> None:
        target = editor.tensor(self.target)
        build = editor.before(given(target.producer()))
        inputs = {}
        for theirs, ours in self.sources.items():
            value = editor.tensor(ours)
            inputs[theirs] = build.cast(value, self.casts[ours]) if ours in self.casts else value
        for domain, version in self.piece.opsets.items():
            if any(x.domain == domain for x in self.piece.nodes):
                editor.model.opset_imports.setdefault(domain, version)
        (result,) = build.splice(_at_opset(self.piece, editor.model.opset_imports.get("")), inputs)
        if self.target in self.casts:
            result = build.cast(result, self.casts[self.target])
        build.replace(target, build("Max", result, result) if self.is_guarded else result)


def _at_opset(piece: Graph, opset: int | None) -> ir.Graph:
    if opset is None or opset == piece.opsets.get("") or not piece.nodes:
        return from_graph(piece).graph
    try:
        converted = version_converter.convert_version(typed_model(piece), opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InapplicableError from error
    graph = ir.serde.deserialize_graph(converted.graph)
    for value in [x for x in graph.inputs if x.name in piece.weights]:
        graph.inputs.remove(value)
        value.const_value = tensor_of(piece.weights[str(value.name)])
        graph.register_initializer(value)
    return graph
