"""What the names in two models suggest. Only values can confirm it: exporters shift their names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from leantensor.auditor.align.original import Original
from leantensor.auditor.subject import Subject
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node


class Names:
    def __init__(self, copy: Subject, original: Original, inputs: Mapping[str, str]) -> None:
        self._copy, self._original = copy, original
        self.guesses = defaultdict[str, tuple[str, ...]](tuple)
        self.guesses.update((name, (x,)) for name, x in inputs.items())
        namesakes = {(x.op_type, x.name): x for x in original.program.nodes}
        for node in copy.nodes if copy.has_names and original.subject.has_names else ():
            namesake = namesakes.get((node.op_type, node.name))
            for at, name in enumerate(node.outputs):
                found = [name, *(namesake.outputs[at : at + 1] if namesake else ())]
                found = [x for x in dict.fromkeys(found) if x in original.program.writers]
                if not found and copy.model_of(node).converts:
                    found += self.guesses[node.inputs[0]]
                self.guesses[name] = tuple(filter(original.has, found))

    def is_read_alike(self, ours: str, theirs: str, any_type: bool = False) -> bool:
        """Whether the same nodes read both. If not, the copy may have moved work between nodes."""
        mine, others = list(self._working_readers(ours)), self._original.program.readers[theirs]
        others = [x for x in others if not _is_cast(self._original.subject, x)] or others

        def are_same(a: Node, b: Node) -> bool:
            is_alike = any_type or a.op_type == b.op_type
            return is_alike and (a.name == b.name or a.outputs == b.outputs)

        return bool(mine) and all(any(are_same(a, b) for b in others) for a in mine)

    def _working_readers(self, name: str) -> Iterator[Node]:
        for node in self._copy.program.readers[name]:
            if _is_cast(self._copy, node) and any(
                self._copy.program.readers[x] for x in node.writes
            ):
                yield from (x for y in node.writes for x in self._working_readers(y))
            else:
                yield node


def _is_cast(subject: Subject, node: Node) -> bool:
    model = subject.model_of(node)
    return model.converts and model.arithmetic is Arithmetic.DISCRETE
