"""Guess from the two graphs which of the original's tensors each of the copy's stands for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.subject import Subject
from leantensor.feeds.checks import input_specs
from leantensor.graph.structure import Graph
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node
from leantensor.program.values import Values


def pair_inputs(copy: Graph, original: Graph) -> dict[str, str]:
    """The original's name for each input: the same, or failing that the one in its position."""
    same = {name: name for name in input_specs(copy) if name in input_specs(original)}
    ours, theirs = (
        [x.name for x in each.inputs if x.name not in same] for each in (copy, original)
    )
    if len(ours) < len(theirs):
        raise ValueError(f"the original takes the input {theirs[-1]!r}, which the model lacks")
    return same | dict(zip(ours, theirs, strict=False))


def pair_outputs(ours: Sequence[str], got: Values, original: Original) -> dict[str, str]:
    """By name, then by position. Where one was dropped or added, the values show which."""
    theirs = original.subject.outputs
    pairs = {name: name for name in ours if name in theirs}
    left, right = ([x for x in dict.fromkeys(names) if x not in pairs] for names in (ours, theirs))
    if len(left) == len(right):
        return pairs | dict(zip(left, right, strict=True))
    errors = {
        (a, b): furthest(got.get(a), original.outputs.get(b)).error for a in left for b in right
    }
    for a, b in sorted(errors, key=errors.__getitem__):
        if a not in pairs and b not in pairs.values():
            pairs[a] = b
    return pairs


class Names:
    """What the names suggest. Only values can confirm it: exporters reuse and shift their names."""

    def __init__(self, copy: Subject, original: Original, inputs: Mapping[str, str]) -> None:
        self._copy, self._original, self.inputs = copy, original, inputs
        self._readers: dict[str, list[Node]] = defaultdict(list)
        namesakes = {(x.op_type, x.name): x for x in original.subject.nodes}
        self.guesses: dict[str, tuple[str, ...]] = {name: (x,) for name, x in inputs.items()}
        for node in copy.nodes:
            for name in node.reads:
                self._readers[name].append(node)
            namesake = namesakes.get((node.op_type, node.name))
            for at, name in enumerate(node.outputs):
                found = [name, *(namesake.outputs[at : at + 1] if namesake else ())]
                found = [x for x in dict.fromkeys(found) if x in original.writers]
                if not found and copy.model_of(node).converts:
                    found += self.guesses.get(node.inputs[0], ())
                self.guesses[name] = tuple(filter(original.has, found))

    def is_read_alike(self, ours: str, theirs: str) -> bool:
        """Whether the same nodes read both. If not, the copy may have moved work between nodes."""
        mine, others = list(self._working_readers(ours)), self._original.readers[theirs]
        others = [x for x in others if not _is_cast(self._original.subject, x)] or others

        def are_same(a: Node, b: Node) -> bool:
            return a.op_type == b.op_type and (a.name == b.name or a.outputs == b.outputs)

        return bool(mine) and all(any(are_same(a, b) for b in others) for a in mine)

    def _working_readers(self, name: str) -> Iterator[Node]:
        for node in self._readers[name]:
            if _is_cast(self._copy, node) and any(self._readers[x] for x in node.writes):
                yield from (x for y in node.writes for x in self._working_readers(y))
            else:
                yield node


def _is_cast(subject: Subject, node: Node) -> bool:
    model = subject.model_of(node)
    return model.converts and model.arithmetic is Arithmetic.DISCRETE
