"""The original model, as something to look tensors up in: by name, or by their values."""

from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, kind_of
from leantensor.auditor.numerics.deviation import is_float, is_half, sample_places
from leantensor.auditor.numerics.noise import has_nan
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.auditor.walk import Recall, Walk
from leantensor.program.nodes import Node
from leantensor.program.values import Value

_SKETCH = 128
_LARGEST = 1e4  # converters clamp masks to this or more, and all of them mean the same


class Original:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.writers = {name: node for node in subject.nodes for name in node.writes}
        self._positions = {node: at for at, node in enumerate(subject.nodes)}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self._draws: dict[str, Results | None] = {}
        self._sketches: dict[object, dict[str, Array]] = defaultdict(dict)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floats: set[str] = set()
        self.by_chance: set[str] = set()  # the tensors that depend on a random node
        for name in subject.given.keys() - subject.constants:
            self._remember(name, subject.given[name])
        walk, has_overflow = Walk(subject, self._compute), False
        for step in walk:
            for name in step.node.reads:
                self.readers[name].append(step.node)
            for name, value in step.written.items():
                self._remember(name, value)
            has_overflow |= any(is_half(x) and np.isinf(x).any() for x in step.outputs)
            if step.is_random or not self.by_chance.isdisjoint(step.node.reads):
                self.by_chance.update(step.node.writes)
        self.constants, self.outputs = walk.constants, walk.known(subject.outputs)
        self.is_finite = not any(map(has_nan, self.outputs.values())) and not has_overflow
        self._recall = Recall(subject, self._compute)

    def has(self, name: str) -> bool:
        return name in self.shapes or name in self.subject.given

    def value(self, name: str) -> Value:
        return self._recall.get([name])[name]

    def nearest(self, value: Value, most_error: float) -> dict[str, float]:
        """The tensors of this shape that a sample puts within an error, nearest first."""
        sketch = sketch_of(value)
        known = {} if sketch is None else self._sketches.get(_kind(value), {})
        if not known:
            return {}
        theirs = np.array(list(known.values()))
        gaps, sizes = (np.linalg.norm(x, axis=1) for x in (theirs - sketch, theirs))
        errors = np.divide(gaps, sizes, out=np.where(gaps, np.inf, 0), where=sizes > 0)
        ranked = sorted(zip(known, errors.tolist(), strict=True), key=lambda pair: pair[1])
        return {name: error for name, error in ranked if error <= most_error}

    def behind(self, name: str, claimed: Container[str]) -> tuple[set[Node], set[str]]:
        """The nodes that compute a tensor from those `claimed`, and those that they start at."""
        nodes, starts, pending = set[Node](), set[str](), [name]
        while pending:
            node = self.writers.get(pending.pop())
            if node and node not in nodes:
                nodes.add(node)
                varying = [x for x in node.reads if x not in self.constants]
                starts.update(x for x in varying if x in claimed)
                pending += [x for x in varying if x not in claimed]
        return nodes, starts

    def main_first(self, nodes: Iterable[Node]) -> list[str]:
        """Their names in running order, but with those that multiply by a weight in front."""

        def place(node: Node) -> tuple[bool, bool, int]:
            multiplies = self.subject.model_of(node).multiplies
            return (
                not multiplies,
                self.constants.isdisjoint(node.reads) and multiplies,
                self._positions[node],
            )

        return [node.name for node in sorted(nodes, key=place)]

    def _compute(self, step: Step) -> None:
        """A random node draws once, so that every walk has the same values."""
        self.subject.compute(step)
        if step.is_random:
            step.results = self._draws.setdefault(step.node.name, step.results)

    def _remember(self, name: str, value: Value) -> None:
        self.shapes[name] = getattr(value, "shape", ())
        self.floats.update([name] * is_float(value))
        if (sketch := sketch_of(value)) is not None:
            self._sketches[_kind(value)][name] = sketch


def sketch_of(value: Value) -> Array | None:
    if not isinstance(value, np.ndarray) or kind_of(value.dtype) in ("other", "complex"):
        return None
    sample = value.flat[sample_places(value.size, _SKETCH)].astype(FLOAT64)
    is_mask = (sample < -_LARGEST) & (kind_of(value.dtype) == "float")
    return np.nan_to_num(np.where(is_mask, -_LARGEST, sample), posinf=1e100).clip(-1e100, 1e100)


def _kind(value: Array) -> object:
    return value.shape, kind_of(value.dtype)
