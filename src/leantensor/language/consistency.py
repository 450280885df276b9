"""Find the node at which feeding tokens in one way parts from feeding them at once.

The reference makes both runs, with no activation rounded to levels. So a sound model gives the same
tensors in both to the last few bits, however coarse its types are.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, kind_of
from leantensor.auditor.align.original import is_telling
from leantensor.auditor.align.regions import unrounded
from leantensor.auditor.findings import Fault, culprit_of
from leantensor.auditor.numerics.deviation import are_alike, furthest, is_float, is_half
from leantensor.auditor.subject import Subject
from leantensor.auditor.tasks import is_cache
from leantensor.auditor.walk import Walk
from leantensor.language.decoders import Feed, Look, OpenDecoder
from leantensor.language.ways import Way, at_once, calls, logits_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendError, list_names
from leantensor.program.nodes import Node
from leantensor.program.values import Values

Cuts = Callable[[int, int], list[slice]]  # the parts of an axis, by its number and its size

SAME_LOGITS, _SAME_IN_HALVES = 1e-4, 0.02
_SAME_TENSOR, _SAME_HALF_TENSOR = 2e-5, 4e-3
_AHEAD = 16  # tokens after a call's, which must not reach it
_BUCKETS = 16
_MASKED = -1e4
_SHORT = 8  # A vector of integers up to this long may be a shape.


def gap(got: Array, right: Array) -> float:
    """The relative error of one position's logits, without the mean that softmax ignores."""
    if got.shape != right.shape:
        return math.inf
    is_open = right > _MASKED
    ours, theirs = (x[is_open].astype(FLOAT64) for x in (got, right))
    with np.errstate(all="ignore"):
        ours, theirs = (
            ours - ours.sum() / max(ours.size, 1),
            theirs - theirs.sum() / max(ours.size, 1),
        )
        error = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
    return math.inf if math.isnan(error) or not is_open.any() else error


@dataclass
class Inconsistency:
    """One position of one row, at which the backend's logits depend on the way of feeding."""

    model: OpenDecoder
    source: Values
    tokens: Sequence[int]
    way: Way
    row: int
    position: int
    is_whole: bool = False  # whether every call before it is made too

    def __post_init__(self) -> None:
        # The call before is kept, since its cache may be what is wrong. Earlier ones become one.
        call = self.way.call_of(self.row, self.position)
        self.way = replace(
            self.way, ends=self.way.ends[0 if self.is_whole else max(call - 2, 0) : call + 1]
        )
        self._whole = at_once(min(self.way.ends[-1] + _AHEAD, len(self.tokens)))
        self._has_halves = False

    def is_the_models(self) -> bool:
        """Whether the model as it is written does so too."""
        try:
            got = logits_of(self.model, self.source, self.tokens, self.way, self._run)[self.row]
            right = logits_of(self.model, self.source, self.tokens, self._whole, self._run)[0]
        except BackendError:
            return False
        limit = _SAME_IN_HALVES if self._has_halves else SAME_LOGITS
        return self.position in right and gap(got[self.position], right[self.position]) > limit

    def fault(self, how: str, error: float, blamed: Container[str]) -> Fault | None:
        """None too if the node only shows what one of those `blamed` has handed it."""
        for look, whole, wrong, call in self._suspects():
            search = _Search(look, whole, *self._cuts(call))
            if node := search.first_to_part(wrong, bool(self.way.shift(self.row))):
                if _is_fed_by(look.subject, node, blamed):
                    return None
                caches = search.caches_behind(node)
                text = f"{how}: this is the first node whose result depends on the way of feeding"
                text += f"; it reads the cache {list_names(caches)}" * bool(caches)
                text += f"; it spoils the cache {list_names(wrong[:2])}" * is_cache(wrong[0])
                fields = {"shapes": search.shapes[node], "error": error, "message": text}
                culprit = culprit_of([node], "model", "inconsistent", **fields)
                return Fault(replace(culprit, position=self.position), None)
        return None

    def _suspects(self) -> Iterator[tuple[Look, Look, list[str], int]]:
        """In running order: a call, the same tokens at once, and the outputs that are wrong."""
        model, way, last = self.model, self.way, len(self.way.ends) - 1
        ours, alone = model.encoder(way.source(self.source)), model.encoder(self.source)
        if ours and alone and way.side:
            yield ours, alone, [ours.output], 0
        feeds = self._feeds(way)
        whole = model.look(self._feeds(self._whole)[0])
        if last > 1:
            prefix = Feed(
                feeds[0].cache, *(x[:, : way.start(last)] for x in way.batch(self.tokens))
            )
            right = dict(model.carried(self._run(prefix)[1]))
            wrong = [
                n for n, x in model.carried(feeds[-1].cache) if n in right and _differ(x, right[n])
            ]
            if wrong:
                yield model.look(feeds[-2]), whole, wrong, last - 1
        yield model.look(feeds[-1]), whole, [whole.output], last

    def _feeds(self, way: Way) -> list[Feed]:
        found = calls(self.model, self.source, self.tokens, way, self._run)
        return [feed for feed, _ in itertools.islice(found, len(way.ends))]

    def _run(self, feed: Feed) -> tuple[Array, Any]:
        subject = self.model.look(feed).subject
        walk = Walk(subject, unrounded(subject))
        for step in walk:
            self._has_halves = self._has_halves or any(map(is_half, step.outputs))
        if len(outputs := walk.known(subject.outputs)) < len(subject.outputs):
            raise BackendError("the reference cannot compute it")
        return self.model.after(feed, outputs)

    def _cuts(self, call: int) -> tuple[Cuts, Cuts]:
        """What corresponds in the call's tensors, and in those of the tokens at once."""
        way, row, shift = self.way, self.row, self.way.shift(self.row)
        start, end, length = way.start(call), way.ends[call], self._whole.ends[0]
        last = end - way.pads * (way.side == "right" and row)
        mask = way.source(self.source).get("attention_mask")
        kept = {end: slice(shift, last), end - start: slice(max(shift - start, 0), last - start)}
        if way.side and mask is not None:
            kept.setdefault(mask.shape[1], slice(mask.shape[1] - way.pads))

        def ours(axis: int, size: int) -> list[slice]:
            found = [slice(None), *([kept[size]] if size in kept else [])]
            if way.side and axis < 2 and size % 2 == 0:  # the batch, perhaps with heads or tokens
                half = range(row * size // 2, (row + 1) * size // 2)
                parts = [half, half[kept.get(len(half), slice(None))]]
                found += [slice(x.start, x.stop) for x in parts]
            return found

        def theirs(_: int, size: int) -> list[slice]:
            parts = [slice(max(start - shift, 0), last - shift), slice(last - shift)]
            return [slice(None), *parts * (size == length)]

        return ours, theirs


def _is_fed_by(subject: Subject, node: Node, blamed: Container[str]) -> bool:
    """Directly, or through nodes that only move values."""
    program = subject.program
    computed = {
        x
        for y in program.nodes
        if subject.model_of(y).arithmetic is not Arithmetic.MOVES
        for x in y.writes
    }
    chain = [node, *program.upstream(set(node.reads) - computed, computed)]
    writers = (program.writers.get(name) for x in chain for name in x.reads)
    return any(x.name in blamed for x in writers if x)


class _Search:
    """Holds only a sketch of each tensor."""

    def __init__(self, look: Look, whole: Look, ours: Cuts, theirs: Cuts) -> None:
        self._subject, self._program = look.subject, look.subject.program
        self.shapes: dict[Node, str] = {}
        self._telling, self._vague, self._cut_short = set[str](), set[str](), set[str]()
        given = look.subject.given.keys() - look.subject.constants
        self._past = {x for x in given if is_cache(x)}  # and all that follows from those alone
        self._data, self._counters = set(given), set[str]()  # Counters follow from shapes alone.
        self._sketches = defaultdict[object, list[tuple[str, Array, float]]](list)
        self._note(ours)
        self._matched = self._match(whole, theirs)

    def first_to_part(self, wrong: Sequence[str], is_shifted: bool) -> Node | None:
        """Behind padding, integers that count columns are rightly larger."""
        program, matched = self._program, self._matched
        sizes = {x for node in program.nodes if self._reads_shape(node) for x in node.writes}
        vouched = set(program.upstream(matched & self._telling, sizes))
        compared = {name for each in self._sketches.values() for name, *_ in each}
        suspects = (compared - matched - self._vague - self._past) | self._cut_short
        suspects -= self._counters if is_shifted else set()
        lost = program.upstream([x for x in wrong if x not in matched], matched | sizes)
        return next(
            (x for x in lost if x not in vouched and not suspects.isdisjoint(x.writes)), None
        )

    def caches_behind(self, node: Node) -> list[str]:
        reads = [x for x in node.reads if x in self._past]
        reads += [x for each in self._program.upstream(reads) for x in each.reads]
        return [x for x in dict.fromkeys(reads) if x in self._past and x in self._subject.given]

    def _note(self, cuts: Cuts) -> None:
        for step in (x for x in Walk(self._subject, unrounded(self._subject)) if not x.is_constant):
            self.shapes[step.node] = step.shapes
            data = [x for n, x in step.values.items() if is_float(x) and n not in step.constants]
            past = [x for n, x in step.values.items() if n in self._past]
            is_past = bool(past) and len(past) >= len(data) and not step.model.reads_shape
            if not (step.model.reads_shape or self._data.isdisjoint(step.node.reads)):
                self._data.update(step.node.writes)
            for name, value in step.written.items():
                if not _is_comparable(value) or step.model.reads_shape:
                    continue
                self._counters.update([name] * (name not in self._data and value.dtype.kind == "i"))
                self._telling.update([name] * is_telling(value))
                self._vague.update([name] * (value.ndim == 1 and value.size <= _SHORT))
                self._past.update([name] * (is_past and is_float(value)))
                self._cut_short.update([name] * (name in self._past and value.size < past[0].size))
                limit = _SAME_HALF_TENSOR if is_half(value) else _SAME_TENSOR
                for part in _parts(value, cuts):
                    self._sketches[_kind(part)].append((name, _sketch(part), limit))

    def _match(self, whole: Look, cuts: Cuts) -> set[str]:
        """With its namesake if it is the same program, and else with any tensor."""
        matched, is_same = set[str](), whole.subject.program is self._program
        for step in Walk(whole.subject, unrounded(whole.subject)):
            for name, value in step.written.items() if not step.is_constant else ():
                if not _is_comparable(value):
                    continue
                if is_same and value.ndim == 1 and len(cuts(0, value.size)) > 1:
                    self._vague.discard(name)  # It has an element for each position.
                for part in _parts(value, cuts):
                    rivals = self._sketches.get(_kind(part), ())
                    rivals = [
                        x for x in rivals if x[0] not in matched and (x[0] == name or not is_same)
                    ]
                    sketch = _sketch(part) if rivals else np.zeros(1)
                    for ours, other, limit in rivals:
                        matched.update(
                            [ours] * bool(np.linalg.norm(other - sketch) <= limit * sketch[0])
                        )
        return matched

    def _reads_shape(self, node: Node) -> bool:
        return self._subject.model_of(node).reads_shape


def _differ(got: Array, right: Array) -> bool:
    limit = _SAME_IN_HALVES if is_half(got) else SAME_LOGITS
    return not are_alike(got, right) or furthest(got, right).error > limit


def _is_comparable(value: object) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0 and value.size > 0
    return is_array and kind_of(value.dtype) not in ("other", "complex")  # type: ignore[attr-defined]


def _parts(value: Array, cuts: Cuts) -> Iterator[Array]:
    ranges = ({range(size)[x] for x in cuts(axis, size)} for axis, size in enumerate(value.shape))
    for chosen in itertools.product(*ranges):
        yield value[tuple(slice(x.start, x.stop) for x in chosen)]


def _kind(part: Array) -> object:
    """Exporters squeeze the axis of a single token."""
    return tuple(x for x in part.shape if x != 1), is_float(part)


def _sketch(part: Array) -> Array:
    """Its norm, then sums with random signs. These differ by about as much as two tensors do."""
    flat = np.zeros(-part.size // _BUCKETS * -_BUCKETS, FLOAT64)
    flat[: part.size] = part.ravel()
    flat[~(flat > _MASKED)] = -30  # A mask only has to be very negative.
    sums = (flat * _signs(flat.size.bit_length())[: flat.size]).reshape(-1, _BUCKETS).sum(0)
    return np.concatenate([[np.linalg.norm(flat)], sums])


@functools.lru_cache(32)
def _signs(bits: int) -> Array:
    return np.asarray(np.random.default_rng(0).integers(2, size=2**bits, dtype=np.int8) * 2 - 1)
