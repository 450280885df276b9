"""The original model, as something to look tensors up in: by name, or by their values."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, kind_of
from leantensor.auditor.align.layouts import Relayout, arrangements
from leantensor.auditor.numerics.deviation import is_float, is_half, sample_places
from leantensor.auditor.numerics.noise import has_nan
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.auditor.walk import Recall
from leantensor.program.dtypes import widen
from leantensor.program.nodes import Node
from leantensor.program.values import Value

_SKETCH = 128
_LARGEST = 1e4  # converters clamp masks to this or more, and all of them mean the same
_FEW_DISTINCT = 4
_OUTLYING = 3  # times what its sample suggests, for the norm of a tensor
_MOST_REARRANGED, _FURTHEST_AHEAD = 3, 128  # tensors; nodes


class Original:
    """A tensor in another layout has a name of its own, which `base` leads back from."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.program = subject, subject.program
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floats: set[str] = set()
        self.by_chance: set[str] = set()  # the tensors that depend on a random node
        self.idle: set[Node] = set()  # they only make another view or a copy
        self.has_halves = has_overflow = False
        self._draws: dict[str, Results | None] = {}
        self._sketches: dict[object, dict[str, Array]] = defaultdict(dict)
        self._norms: dict[int, dict[str, float]] = defaultdict(dict)
        self._rearranged: dict[str, tuple[str, Relayout]] = {}
        self._recall = Recall(subject, self._compute)
        for name in subject.given.keys() - subject.constants:
            self._remember(name, subject.given[name])
        for step in self._recall.steps:
            self.idle.update([step.node] * step.is_idle)
            for name, value in step.written.items():
                self._remember(name, value)
                is_copy = step.node in self.idle and step.is_constant
                if is_float(value) and not (is_copy or subject.has_names):
                    self._norms[value.size][name] = _norm(value)
            halves = list(filter(is_half, step.outputs))
            self.has_halves |= bool(halves)
            has_overflow |= any(np.isinf(x).any() for x in halves)
            if step.is_random or not self.by_chance.isdisjoint(step.node.reads):
                self.by_chance.update(step.node.writes)
        self.constants = self._recall.walk.constants
        self.outputs = self._recall.walk.known(subject.outputs)
        is_whole = self.outputs.keys() == set(subject.outputs)
        self.is_sound = (
            is_whole and not has_overflow and not any(map(has_nan, self.outputs.values()))
        )

    def has(self, name: str) -> bool:
        return name in self.shapes or name in self.subject.given

    def base(self, name: str) -> str:
        return self._rearranged[name][0] if name in self._rearranged else name

    def value(self, name: str) -> Value:
        return self.laid_out(name, self._recall.get([self.base(name)])[self.base(name)])

    def laid_out(self, name: str, value: Value, *, back: bool = False) -> Value:
        """A value of `base(name)` in the layout of `name`, or the other way."""
        if name not in self._rearranged:
            return value
        how = self._rearranged[name][1]
        return how.undo(value) if back else how.apply(value)

    def nearest(
        self, value: Value, most_error: float, among: Container[str] | None = None
    ) -> dict[str, float]:
        """The tensors of this shape that a sample puts within an error, nearest first."""
        sketch = sketch_of(value)
        if sketch is None or _kind(value) not in self._tables:
            return {}
        names, table, squares = self._tables[_kind(value)]
        # One product rules out most. It cancels, so the rest are then subtracted.
        gaps = squares - 2 * np.einsum("ij,j->i", table, sketch) + sketch @ sketch
        rows = np.flatnonzero(gaps <= (most_error**2 + 1e-12) * squares).tolist()
        rows = rows if among is None else [x for x in rows if names[x] in among]
        return _ranked([names[x] for x in rows], table[rows], sketch, most_error)

    def nearest_by_outliers(self, value: Array, most_error: float) -> dict[str, float]:
        """A sample misses a few huge elements. Beside those, the others may be far off.

        The tensors that only seem near, since they lack such elements, get an error above 1.
        """
        norms, sketch = self._norms[value.size], sketch_of(value)
        if not norms or sketch is None or not 0 < (norm := _norm(value)) < math.inf:
            return {}
        stretch = norm / (_norm(sketch) * math.sqrt(value.size / sketch.size) or norm)
        if stretch <= _OUTLYING:
            return {}
        alike = {name for name, x in norms.items() if abs(x - norm) <= norm / 20}
        others = {name for name, x in norms.items() if abs(x - norm) > most_error * norm}
        found = self.nearest(value, most_error * stretch, alike).items()
        seeming = self.nearest(value, most_error, others).items()
        return {n: min(x, 1) for n, x in found} | {n: 1 + x for n, x in seeming}

    def nearest_rearranged(self, value: Array, most_error: float, after: int) -> dict[str, float]:
        """The same in other layouts, among the results of the nodes soon `after` a position."""
        norm, position = _norm(value), self.program.position_of
        gaps = {name: abs(x - norm) for name, x in self._norms[value.size].items()}
        close = (x for x, gap in gaps.items() if gap <= most_error / 4 * norm)
        soon = [x for x in close if after < position(x) <= after + _FURTHEST_AHEAD]
        soon = [x for x in soon if self.program.writers[x] not in self.idle]
        names = sorted(soon, key=gaps.__getitem__)[:_MOST_REARRANGED]
        found = {x: sketch_of(self.value(x)) for y in names for x in self.layouts(y, value.shape)}
        return _ranked(list(found), np.array([*found.values()]), sketch_of(value), most_error)

    def layouts(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The names of a tensor in each other layout that has this shape."""
        ways = arrangements(self.shapes[name], shape) if not self.subject.has_names else []
        found = {f"{name} as {x[1:]}": (name, x) for x in ways if name in self.floats}
        self._rearranged |= found
        self.shapes |= dict.fromkeys(found, shape)
        return list(found)

    def twins(self, name: str) -> list[str]:
        """All tensors with its values, in running order."""
        value = self.value(self.base(name))
        return [x for x in self.nearest(value, 0) if np.array_equal(self.value(x), value)]

    def behind(self, name: str, claimed: Container[str]) -> list[Node]:
        """The nodes that compute a tensor from those `claimed`."""
        return self.program.upstream([self.base(name)], claimed)

    def working(self, nodes: Iterable[Node]) -> list[Node]:
        """Those that compute with the inputs. Constants are folded away unmatched."""
        return [x for x in nodes if x not in self.idle and self.constants.isdisjoint(x.writes)]

    def piece(self, nodes: list[Node], name: str) -> Subject:
        reads = {x for node in nodes for x in node.reads}.difference(*(x.writes for x in nodes))
        return self.subject.piece(nodes, self._recall.get(reads), reads & self.constants, [name])

    @cached_property
    def _tables(self) -> dict[object, tuple[list[str], Array, Array]]:
        tables = ((kind, list(x), np.array([*x.values()])) for kind, x in self._sketches.items())
        return {kind: (names, x, np.square(x).sum(1)) for kind, names, x in tables}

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
    lowest = -_LARGEST if is_float(value) else -1e100
    return np.where(sample == sample, np.minimum(np.maximum(sample, lowest), 1e100), 0)


def is_telling(value: Value) -> bool:
    """Zeros, masks and choices look alike whatever led to them, so they vouch for nothing."""
    sketch = sketch_of(value) if is_float(value) else None
    return sketch is not None and len(set(sketch.tolist())) >= min(_FEW_DISTINCT, sketch.size)


def _ranked(names: list[str], sketches: Array, ours: Value, most_error: float) -> dict[str, float]:
    if not names:
        return {}
    with np.errstate(all="ignore"):
        gaps, sizes = (np.linalg.norm(x, axis=1) for x in (sketches - ours, sketches))
        errors = np.where(gaps == 0, 0, gaps / sizes)
    order = np.argsort(errors, kind="stable")
    return {names[at]: float(errors[at]) for at in order[errors[order] <= most_error].tolist()}


def _norm(value: Array) -> float:
    flat = widen(value, FLOAT32).ravel("K")
    with np.errstate(all="ignore"):
        return math.sqrt(flat @ flat)


def _kind(value: Array) -> object:
    return value.shape, kind_of(value.dtype)
