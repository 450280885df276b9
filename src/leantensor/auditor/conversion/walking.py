"""Walk both models in step.

A matched tensor is compared and then set to the original's value, so that no difference reaches
the regions after it. Values out of the copy's range stay as they are, to show what harm they do.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from leantensor.auditor.conversion import breaks
from leantensor.auditor.conversion.breaks import Cause
from leantensor.auditor.conversion.explaining import may_tip, types_explain
from leantensor.auditor.conversion.feeding import feeds_for
from leantensor.auditor.conversion.matching import match_tensors
from leantensor.auditor.conversion.region import Region, is_narrow_float, is_quantised
from leantensor.auditor.conversion.unchanged import has_same_wiring, judge_unchanged
from leantensor.auditor.findings import describe_shapes
from leantensor.auditor.impact import Repair, cast_like
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    is_float,
    measure,
    tensor_pairs,
)
from leantensor.auditor.reference import Reference, Step
from leantensor.auditor.report.evidence import Evidence
from leantensor.graph.interpreter import last_uses
from leantensor.graph.structure import Graph, Value

_LEAST_SATURATION_ERROR = 0.1


@dataclass
class Suspect:
    """A region that differs from the original: a loss, unless it is a `Break`."""

    nodes: list[str]
    error: float
    repairs: list[Repair]


@dataclass
class Break(Suspect):
    cause: Cause
    shapes: str
    source: str | None
    evidence: Evidence | None
    entries: dict[str, str] = field(default_factory=dict)  # its region's, as in `Repair.sources`


@dataclass
class _Pair:
    """One of the copy's tensors beside the original's."""

    name: str
    theirs: str
    got: Value
    expected: Value
    twin: Step | None  # None for an input of the model
    deviation: Deviation = field(default_factory=Deviation)


class TwinWalk:
    def __init__(
        self,
        reference: Reference,
        copy: Graph,
        original: Graph,
        feeds: Mapping[str, Value],
        on_break: Callable[[Break], None],
    ) -> None:
        self._reference, self._graph, self._on_break = reference, copy, on_break
        self._feeds = feeds_for(original, feeds)
        self._copy = reference.walk(copy, feeds_for(copy, feeds))
        self._original = reference.walk(original, self._feeds)
        self._original_steps = iter(self._original)
        self._matches = match_tensors(copy, original)
        self._wanted = Counter(name for x in self._matches.values() for name in x.candidates)
        self._ahead: dict[str, Step] = {}
        self._open: dict[str, Region] = {}  # by the unmatched tensor that each has reached
        self._meanings = {name: name for name in feeds}
        # Tensors with values out of range, and whom to blame for harm; nobody, for a mask.
        self._strained: dict[str, Break | None] = {}
        self.matched: set[str] = set()
        self.losses: list[Suspect] = []
        self.breaks: dict[str, Break] = {}

    def run(self, advance: Callable[[int], None]) -> None:
        deaths = last_uses(self._graph.nodes)
        for done, (step, dead) in enumerate(zip(self._copy, deaths, strict=True), start=1):
            advance(done)
            region = self._region_up_to(step)
            for name in step.node.writes:
                pair = self._closest(step, name)
                if pair is None or not self._settle(step, region, pair):
                    self._open[name] = region
            for name in dead:
                self._open.pop(name, None)
        for _ in self._original_steps:
            pass

    def expected_outputs(self) -> dict[str, Value]:
        """After the run: the original's outputs, under the copy's names."""
        known = self._original.live.keys() - self._original.doubtful.keys()
        names = {name: self._meanings.get(name, name) for name in self._graph.output_names}
        return {name: self._original.live[x] for name, x in names.items() if x in known}

    def _region_up_to(self, step: Step) -> Region:
        region = Region(self._graph, in_doubt=bool(step.doubt))
        for name, value in step.values.items() if step.operands else ():
            if name in self._open:
                region.absorb(self._open[name])
            else:
                region.values[name] = value
                region.constants |= step.constants & {name}
                region.is_narrow |= name in self._strained
        region.nodes[step.node] = None
        around = (*step.operands, *step.written.values())
        region.is_narrow |= any(is_narrow_float(x) or is_quantised(x) for x in around)
        return region

    def _closest(self, step: Step, name: str) -> _Pair | None:
        pairs = []
        for theirs in self._matches[name].candidates if name in self._matches else ():
            twin = None if theirs in self._feeds else self._original_step(theirs)
            known = twin.written if twin else self._feeds
            if theirs in known:
                got = step.written.get(name)
                pair = _Pair(name, theirs, got, known[theirs], twin, _deviation(got, known[theirs]))
                # Another shape means another meaning, unless the node or the output is the same.
                is_same = twin is not None and twin.node.inputs == step.node.inputs
                is_bound = theirs == name and (is_same or name in self._graph.output_names)
                if is_bound or not pair.deviation.mismatch:
                    pairs.append(pair)
        return min(pairs, key=lambda pair: pair.deviation.error, default=None)

    def _original_step(self, name: str) -> Step:
        while name not in self._ahead:
            step = next(self._original_steps)
            self._ahead.update((x, step) for x in step.node.writes if self._wanted[x])
        self._wanted[name] -= 1
        return self._ahead[name] if self._wanted[name] else self._ahead.pop(name)

    def _settle(self, step: Step, region: Region, pair: _Pair) -> bool:
        """Judge the region that ends in this pair. False if it has to go on instead."""
        is_firm, twin = self._matches[pair.name].is_firm, pair.twin
        if region.in_doubt or (twin and twin.doubt):
            if is_firm:
                self._reset(pair, cast_like(pair.expected, pair.got))
            return is_firm
        is_alone = len(region.nodes) == 1 and self._strained.keys().isdisjoint(region.values)
        if twin and is_alone and has_same_wiring(step, twin):
            judgement = judge_unchanged(step, twin)
            if not judgement.is_right:
                if not is_firm:
                    region.disputed = step.node
                    return False
                pair.deviation = judgement.deviation
                self._blame(self._break(region, pair, Cause(step.node, "change", "")), region, pair)
            self._reset(pair, pair.expected)
        elif region.is_narrow and step.constants.issuperset(step.node.reads) and is_float(pair.got):
            return False  # a converted constant is judged by what it does to its readers
        elif not self._settle_converted(step, region, pair, is_firm):
            region.disputed = region.disputed or step.node
            return False
        self.matched.update(node.name for node in region.nodes)
        return True

    def _settle_converted(self, step: Step, region: Region, pair: _Pair, is_firm: bool) -> bool:
        value, in_range, beyond = cast_like(pair.expected, pair.got), pair, None
        if region.is_narrow and is_float(pair.got) and not pair.deviation.mismatch:
            beyond = breaks.out_of_range(pair.got, pair.expected)
            if beyond.any():
                value = np.where(beyond, pair.got, value)
                expected = np.where(beyond, 0, pair.expected)
                deviation = _deviation(np.where(beyond, 0, pair.got), expected)
                in_range = replace(pair, expected=expected, deviation=deviation)
                in_range.got = np.where(beyond, 0, pair.got)
        cause = self._cause(step, region, in_range)
        if cause and not is_firm and cause.kind in ("change", "saturation"):
            return False
        origin = next(filter(None, map(self._strained.get, region.values)), None)
        if cause:
            found = origin or self._break(
                region, replace(pair, deviation=in_range.deviation), cause
            )
            self._blame(found, region, pair)
        elif region.is_narrow and in_range.deviation.error:
            main = region.main_node
            names = [main.name, *(node.name for node in region.nodes if node is not main)]
            repair = Repair(self._entries(region), pair.name, pair.theirs)
            self.losses.append(Suspect(names, in_range.deviation.error, [repair]))
        if beyond is not None and beyond.any():
            if not origin and not breaks.is_mask(pair.got[beyond], pair.expected[beyond]):
                cause = breaks.first_not_finite(region.steps(self._reference, pair.name))
                clamped = Cause(region.main_node, "change", "large values are cut short")
                origin = self._break(region, pair, cause or clamped)
            self._strained[pair.name] = origin
            if origin and pair.name in self._graph.output_names:
                self._blame(origin, region, pair)
        self._reset(pair, value)
        return True

    def _cause(self, step: Step, region: Region, pair: _Pair) -> Cause | None:
        """What broke the region, unless its types explain the difference."""
        deviation = pair.deviation
        if not deviation.score:
            return None
        changed = Cause(region.disputed or region.main_node, "change", "")
        if deviation.mismatch or not isinstance(pair.got, np.ndarray) or pair.got.dtype == object:
            return changed
        if is_float(pair.got) and deviation.severity == math.inf:
            stray = breaks.first_not_finite(region.steps(self._reference, pair.name))
            if stray or not np.array_equal(np.isfinite(pair.got), np.isfinite(pair.expected)):
                return stray or changed
        if region.is_narrow and pair.twin and may_tip(step, pair.twin):
            return None
        if types_explain(self._reference, region, pair.name, pair.got, pair.expected):
            return None
        steps = list(region.steps(self._reference, pair.name))
        if clipping := breaks.worst_clipping(steps, step.node, pair.expected):
            saturates = clipping.kind == "saturation" and deviation.error > _LEAST_SATURATION_ERROR
            return clipping if saturates else None
        return breaks.first_not_finite(steps) or changed._replace(
            text="is further off than its types explain"
        )

    def _break(self, region: Region, pair: _Pair, cause: Cause) -> Break:
        step = next(x for x in region.steps(self._reference, pair.name) if x.node is cause.node)
        piece, feeds = region.piece(pair.name)
        sides = {pair.name: pair.expected}, {pair.name: pair.got}
        text = "; ".join(filter(None, (cause.text, pair.deviation.describe())))
        return Break(
            nodes=[cause.node.name],
            error=pair.deviation.severity,
            repairs=[],
            cause=cause._replace(text=text),
            shapes=describe_shapes(step),
            source=step.source,
            evidence=Evidence(piece, feeds, *sides, "exact"),
            entries=self._entries(region),
        )

    def _blame(self, found: Break, region: Region, pair: _Pair) -> None:
        """The harm shows in `pair`, so a repair has to reach from the cause to there."""
        known = self.breaks.setdefault(found.nodes[0], found)
        known.repairs.append(Repair(found.entries | self._entries(region), pair.name, pair.theirs))
        self._on_break(found)
        found.evidence = None  # the findings keep as much of it as fits

    def _entries(self, region: Region) -> dict[str, str]:
        sound = (name for name in region.values if name not in self._strained)
        return {
            n: self._meanings[n] for n in sound if n in self._meanings and n not in region.constants
        }

    def _reset(self, pair: _Pair, value: Value) -> None:
        self._copy.live[pair.name] = value
        self._meanings[pair.name] = pair.theirs


def _deviation(got: Value, expected: Value) -> Deviation:
    """Its worst element is the one that is furthest off, a stray NaN or infinity first."""
    deviations = (measure(*pair, Allowance(absolute=1)) for pair in tensor_pairs(got, expected))
    return max(deviations, key=lambda each: each.score, default=Deviation())
