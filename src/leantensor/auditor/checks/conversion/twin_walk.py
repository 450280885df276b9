"""Walk the copy beside its original.

A matched tensor is compared and then set to the original's value, so that no difference reaches
the regions after it. A tensor without a match leaves its region open. Only where a match is
binding is a difference a break.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from leantensor.auditor.checks.conversion import regions
from leantensor.auditor.checks.conversion.matching import Matches
from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.checks.conversion.regions import Cause, Region, find_cause
from leantensor.auditor.checks.conversion.splitting import emptied
from leantensor.auditor.checks.overflow import first_not_finite
from leantensor.auditor.findings import Fault, Progress, culprit_of
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    are_alike,
    furthest,
    is_float,
    is_half,
    measure,
    roundoff,
    underflow,
)
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.subject import Step, Subject, describe_shapes
from leantensor.auditor.walk import Walk
from leantensor.program.interpreter import last_uses
from leantensor.program.values import Value

_WEIGHT_ROUNDINGS = 8


class Repair(NamedTuple):
    """Compute one of the copy's tensors as the original does, from the copy's own values."""

    sources: Mapping[str, str]  # the copy's tensors, and the original's name for each
    target: str
    theirs: str


@dataclass
class Suspect:
    """A region that differs from the original: a break if it has a fault, and else a loss."""

    nodes: list[str]
    error: float
    repairs: list[Repair] = field(default_factory=list)
    fault: Fault | None = None
    entries: Mapping[str, str] = field(default_factory=dict)  # as in `Repair.sources`
    quantised: Region | None = None  # a loss's region, without its entries' values


class _Pair(NamedTuple):
    name: str
    theirs: str
    got: Value
    expected: Value  # the same as `got` in the elements that are `beyond`
    deviation: Deviation
    beyond: np.ndarray | None  # where the copy's type cannot hold the original's value


class TwinWalk:
    def __init__(self, copy: Subject, original: Original, matches: Matches) -> None:
        self._copy, self._original, self.matches = copy, original, matches
        self._headroom = Headroom(copy)
        self._open: dict[str, Region] = {}  # by the unmatched tensor that each has reached
        # Tensors with values out of range, and whom to blame for harm; nobody, for a mask.
        self._strained: dict[str, Suspect | None] = {}
        self.matched: set[str] = set()
        self.originals: dict[str, list[str]] = {}  # the original's nodes for each of the copy's
        self.overflowing: set[str] = set()  # nodes, on the original's values
        self.losses: list[Suspect] = []
        self.breaks: dict[str, Suspect] = {}
        self.failed: list[Region] = []  # broken, and perhaps longer than they need be

    def run(self, progress: Progress) -> None:
        nodes = self._copy.nodes
        steps = zip(Walk(self._copy, self._take), last_uses(nodes), strict=True)
        for done, (_, dead) in enumerate(steps):
            progress("comparing with the original", done, len(nodes))
            for name in dead:
                self._open.pop(name, None)

    def _take(self, step: Step) -> None:
        self._headroom(step)
        region = self._region_up_to(step)
        if step.results is None:
            self.failed.append(region)
            return
        for at, name in enumerate(step.node.outputs):
            if name and not self._settle(step, region, at):
                self._open[name] = region

    def _region_up_to(self, step: Step) -> Region:
        region, held = Region(self._copy), self._headroom.held.keys()
        for name, value in step.values.items():
            if name in self._open:
                region.absorb(self._open[name])
            else:
                region.values[name] = value
                region.constants |= step.constants & {name}
                region.is_narrow |= name in self._strained
        region.add(step)
        if not held.isdisjoint(step.node.reads + step.node.writes):
            region.overflows = region.is_narrow = True
            self.overflowing.add(step.node.name)
        return region

    def _settle(self, step: Step, region: Region, at: int) -> bool:
        """Judge the region that ends in this result. False if it has to go on instead."""
        name, got = step.node.outputs[at], step.outputs[at]
        bound = self.matches.bound(step, region, name)
        if region.is_random and bound:
            self._close(step, at, region, self._pair(region, name, got, bound), None)
            return True
        # A converted constant is judged by what it does to its readers.
        is_deferred = step.is_constant and region.is_narrow and name not in self.matches.pinned
        if region.is_random or is_deferred:
            return False
        verdict: tuple[_Pair, Cause | None] | None = None
        for theirs in self.matches.candidates(region, name, got, bound):
            pair = self._pair(region, name, got, theirs)
            is_unchanged = theirs == bound and self._has_same_wiring(step, region, theirs)
            stored = regions.UNCHANGED if is_unchanged else regions.REWRITTEN
            cause = find_cause(region, name, pair.got, pair.expected, pair.deviation, stored)
            if is_unchanged and not (cause and cause.text):
                cause, pair = self._changed_weight(step, pair, cause)
            is_known = theirs == bound or self.matches.is_named(name, theirs)
            if not cause or (cause.kind == "outliers" and is_known):
                verdict = pair, None
                break
            verdict = (pair, cause) if theirs == bound else verdict
        if verdict:
            self._close(step, at, region, *verdict)
        return bool(verdict)

    def _pair(self, region: Region, name: str, got: Value, theirs: str) -> _Pair:
        expected, beyond = self._original.value(theirs), None
        has_halves = is_half(got) or (region.is_narrow and not region.is_quantised)
        if has_halves and is_float(got) and is_float(expected) and are_alike(got, expected):
            places = regions.out_of_range(got, expected)
            if places.any():
                beyond, expected = places, np.where(places, got, expected)
        return _Pair(name, theirs, got, expected, furthest(got, expected), beyond)

    def _has_same_wiring(self, step: Step, region: Region, theirs: str) -> bool:
        twin, node = self._original.writers.get(theirs), step.node
        if twin is None or len(region.nodes) > 1 or region.is_narrow:
            return False
        return (twin.op_type, twin.inputs) == (node.op_type, node.inputs)

    def _changed_weight(
        self, step: Step, pair: _Pair, cause: Cause | None
    ) -> tuple[Cause | None, _Pair]:
        """Even one that these inputs do not reach: an embedding row, a dead channel's weights."""
        for name in sorted(step.constants & self._original.subject.constants):
            ours, theirs = step.values[name], self._original.value(name)
            if is_float(ours) and ours is not theirs:
                allowed = Allowance(_WEIGHT_ROUNDINGS * roundoff(ours.dtype), underflow(ours.dtype))
                deviation = measure(ours, theirs, allowed)
                if deviation.score > 1 and not deviation.mismatch:
                    if cause:
                        return Cause("change", f"its weight {name!r} is not the original's"), pair
                    text = f"its weight {name!r} {deviation.describe()}, unseen on these inputs"
                    unseen = pair._replace(deviation=replace(deviation, score=0))
                    return Cause("change", text), unseen
        return cause, pair

    def _close(self, step: Step, at: int, region: Region, pair: _Pair, cause: Cause | None) -> None:
        origin = next(filter(None, map(self._strained.get, region.values)), None)
        repair = Repair(self._entries(region), pair.name, pair.theirs)
        if cause:
            self._blame(origin or self._break(region, pair, cause), repair)
            self.failed += [region] * (len(region.working) > 1 and not origin)
        elif region.is_narrow and pair.deviation.error and not region.is_random:
            names = dict.fromkeys(x.name for x in (region.working[0], *region.nodes))
            kept = emptied(region, repair.sources) if region.is_quantised else None
            self.losses.append(Suspect(list(names), pair.deviation.error, [repair], quantised=kept))
        if pair.beyond is not None:
            origin = origin or self._cut_short(region, pair)
            self._strained[pair.name] = origin
            if origin and pair.name in self._copy.outputs:
                self._blame(origin, repair)
        if not region.is_random:
            self.matched.update(node.name for node in region.nodes)
        self._name_originals(region, pair.theirs)
        self.matches.add(pair.name, pair.theirs, is_exact=not pair.deviation.error)
        like = self._headroom.declared(pair.name, pair.got)
        step.outputs[at] = self._headroom.store(pair.name, pair.expected, like)

    def _name_originals(self, region: Region, theirs: str) -> None:
        nodes = self._original.behind(theirs, self.matches.claimed)[0]
        names = self._original.main_first(nodes)
        for name in (x.name for x in region.nodes) if names else ():
            is_kept = name in names and len(region.nodes) >= len(names)
            self.originals.setdefault(name, [name] if is_kept else names)

    def _cut_short(self, region: Region, pair: _Pair) -> Suspect | None:
        """The break to blame if the values that are out of range do harm. A mask has none."""
        true = self._original.value(pair.theirs)
        if regions.is_mask(pair.got[pair.beyond], true[pair.beyond]):
            return None
        cause = Cause("change", "large values are cut short")
        if stray := first_not_finite(Walk(region.piece(pair.name))):
            cause = Cause("not finite", stray[1], stray[0].node)
        whole = pair._replace(expected=true, deviation=furthest(pair.got, true))
        return self._break(region, whole, cause)

    def _break(self, region: Region, pair: _Pair, cause: Cause) -> Suspect:
        # Nodes that an earlier region has vouched for, such as a mask's, are not to blame.
        nodes = [x for x in region.working if x.name not in self.matched] or region.working
        if cause.node:
            nodes = [cause.node]
        elif (
            region.is_quantised
            and len(self._original.behind(pair.theirs, self.matches.claimed)[0]) == 1
        ):
            nodes = nodes[:1]  # the others only handle its scales
        piece = region.piece(pair.name)
        first = next(x for x in Walk(piece) if x.node is nodes[0])
        sides = {name: region.values[name] for name in region.entries}, {pair.name: pair.got}
        described = pair.deviation.describe() if pair.deviation.score else ""
        culprit = culprit_of(
            nodes,
            "conversion",
            shapes=first.shapes if len(nodes) == 1 else describe_shapes(*sides),
            error=pair.deviation.error,
            message="; ".join(filter(None, (cause.text, described))),
            reference_source=first.source,
            span=[node.name for node in region.nodes],
        )
        evidence = piece.evidence({pair.name: pair.expected}, sides[1], strictly=True)
        return Suspect(
            culprit.nodes, culprit.error, [], Fault(culprit, evidence), self._entries(region)
        )

    def _blame(self, found: Suspect, repair: Repair) -> None:
        """The harm shows at the repair's target, so it has to reach from the cause to there."""
        known = self.breaks.setdefault(found.nodes[0], found)
        known.repairs.append(repair._replace(sources={**found.entries, **repair.sources}))

    def _entries(self, region: Region) -> dict[str, str]:
        sound = (
            x for x in region.entries if x not in self._strained and x in self.matches.meanings
        )
        return {name: self.matches.meanings[name] for name in sound}
