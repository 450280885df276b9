"""Guess from the two graphs which of the original's tensors each of the copy's stands for."""

from typing import NamedTuple

from leantensor.graph.structure import Graph, Node

WRAPPERS = frozenset(["Cast", "QuantizeLinear", "DequantizeLinear"])


class Match(NamedTuple):
    candidates: tuple[str, ...]  # the original's tensors, of which the closest counts
    is_firm: bool  # if not, a difference may only mean that the name has a new meaning


def match_tensors(copy: Graph, original: Graph) -> dict[str, Match]:
    writers = {name: node for node in original.nodes for name in node.writes}
    namesakes = {node.proto.name: node for node in original.nodes if node.proto.name}
    quantised = {node.inputs[0] for node in copy.nodes if node.op_type == "QuantizeLinear"}
    unsettled = _read_by_vanished_nodes(copy, original)
    matches = {spec.name: Match((spec.name,), True) for spec in copy.inputs}
    for node in copy.nodes:
        namesake = namesakes.get(node.proto.name)
        for position, name in enumerate(node.outputs):
            renamed = _same_output(node, namesake, position)
            if name in writers:
                # A quantiser drops a Relu and leaves its work to the QuantizeLinear that follows.
                unfinished = name in quantised and writers[name].op_type != node.op_type
                candidates = tuple(dict.fromkeys((name, *renamed)))
                matches[name] = Match(candidates, name not in unsettled and not unfinished)
            elif name and renamed:
                matches[name] = Match(renamed, False)
            elif node.op_type in WRAPPERS and node.inputs[0] in matches:
                candidates = matches[node.inputs[0]].candidates
                matches[name] = Match(candidates, candidates[0] not in unsettled)
    return matches


def _same_output(node: Node, namesake: Node | None, position: int) -> tuple[str, ...]:
    if namesake is None or namesake.op_type != node.op_type:
        return ()
    return tuple(filter(None, namesake.outputs[position : position + 1]))


def _read_by_vanished_nodes(copy: Graph, original: Graph) -> set[str]:
    """A reader that is gone, such as a BatchNormalization, may be folded into the writer."""
    tensors = {name for node in copy.nodes for name in node.writes}
    kept = {(node.op_type, node.proto.name) for node in copy.nodes if node.proto.name}
    vanished = (
        node
        for node in original.nodes
        if tensors.isdisjoint(node.writes) and (node.op_type, node.proto.name) not in kept
    )
    return {name for node in vanished for name in node.reads}.difference(original.output_names)
