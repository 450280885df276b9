"""Run the copy beside its original, and pair their tensors by value.

A tensor that has a partner takes the original's value, so no difference reaches the nodes after
it. One without leaves its region open.
"""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from leantensor.auditor.align.names import Names
from leantensor.auditor.align.original import Original, is_telling
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.align.parts import parts_of_outputs, wiped_part
from leantensor.auditor.align.regions import (
    Region,
    Trait,
    clipped_shares,
    diagnose,
    is_mask,
    traits_of,
    without_levels,
)
from leantensor.auditor.checks.overflow import first_not_finite
from leantensor.auditor.findings import Diagnosis
from leantensor.auditor.numerics.deviation import are_alike, cast_like, furthest, is_float
from leantensor.auditor.numerics.envelope import QUICK, THOROUGH
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.auditor.walk import Walk, outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.interpreter import last_uses
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values

_NEAR, _NEAR_IF_NARROW = 1e-3, 0.3  # the error within which two tensors are worth comparing
_NEAR_IN_A_TRIAL = 0.05
_MOST_CANDIDATES = 3
_MOST_MISSES = 3  # in a row; then a small fault lies behind, and noisy runs would only grow longer
_FEW_NODES = 8
_MOST_KEPT = 8  # of the values that are not simply the original's


class Swap(NamedTuple):
    """From the node at `position` on, or just for that one, a tensor has the original's value."""

    position: int
    name: str
    theirs: str
    is_local: bool = False


class Cursor:
    """A place in the copy's run. Forking one is cheap."""

    def __init__(
        self,
        subject: Subject,
        original: Original,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        """`inputs` and `outputs` have the original's name for each of the copy's."""
        self.subject, self.original, self.outputs = subject, original, outputs
        self.names = Names(subject, original, inputs)
        self._dead = last_uses(subject.nodes, subject.outputs)
        self._parts = frozenset(parts_of_outputs(subject))
        self._verdicts: dict[object, bool] = {}
        self.position = 0
        self.live: dict[str, Value] = dict(subject.given)  # without what nothing could compute
        self.meanings, self.claimed = dict(inputs), set(inputs.values())
        self.constants = set(subject.constants)
        self.pairs: list[Pair] = []
        self.near_misses: dict[str, str] = {}
        self.failures: set[Node] = set()
        self.rounding: set[Node] = set()  # they compute with data, and not with sizes or masks
        self.overflowing: set[str] = set()  # nodes, on the original's values
        # Tensors with values out of range, and whom to blame for harm; nobody, for a mask.
        self.strained: dict[str, Pair | None] = {}
        self._open: dict[str, tuple[Trait, int]] = {}  # with the misses that led up to each
        self._guessed: set[str] = set()  # paired by a value that is near, and by nothing else
        self._swapped: set[str] = set()
        self._types: dict[str, Value] = {}  # an empty array for each that has a partner
        self._kept: dict[str, Value] = {}
        self._local: dict[str, Value] = {}
        self._local_meanings: dict[tuple[Node, str], str] = {}
        self._headroom, self._is_trial = Headroom(subject), False

    def fork(self) -> Self:
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | set | list) and name not in ("_dead", "_verdicts"):
                setattr(twin, name, value.copy())
        twin._headroom = Headroom(self.subject)
        twin._headroom.held.update(self._headroom.held)
        return twin

    def run_to(self, position: int) -> Self:
        while self.position < position:
            self.advance()
        return self

    def advance(self) -> Node:
        end_if_abandoned()
        node = self.subject.nodes[self.position]
        if all(name in self.live or name in self._local for name in node.reads):
            operands = [self._local.get(name, self.live.get(name)) for name in node.operands]
            constants = frozenset(self.constants.intersection(node.reads))
            self._take(self.subject.start(node, operands, constants))
        for name in self._dead[self.position]:
            self.live.pop(name, None)
        self.position, self._local = self.position + 1, {}
        return node

    def apply(self, swap: Swap, *, judged: bool = True) -> None:
        """A swap that is not `judged` is only a trial."""
        self._is_trial = not judged
        self._swapped.add(swap.name)
        pair = self._pair(swap.name, swap.theirs, self.region(swap.name))
        pair.replaces = self.meanings.get(swap.name)
        pair.reader = self.subject.nodes[swap.position] if swap.is_local else None
        self._close(self._judged(pair, THOROUGH, is_bound=True) if judged else pair)

    def region(self, name: str, reopened: Collection[str] = ()) -> Region:
        """The nodes since the last tensors that have a partner."""
        known = self.meanings.keys() - reopened if reopened else self.meanings
        nodes = [] if name in known else self.subject.program.upstream([name], known)
        reads = [
            (x, self._local_meanings.get((node, x), self.meanings[x]))
            for node in nodes
            for x in node.reads
            if x in known
        ]
        entries = dict(reads)
        traits = self._open[name][0] if nodes and name in self._open else Trait.NONE
        swapped = (x for node in nodes for x in node.writes if x in self._swapped)
        if len(set(reads)) > len(entries) or any(x in entries for x in swapped):
            traits |= Trait.SPLIT
        for earlier in reopened:
            traits |= self._open[earlier][0]
        varying = [x for x in nodes if x.op_type and self.constants.isdisjoint(x.writes)]
        return Region(self.subject, nodes, varying, entries, traits)

    def piece(self, region: Region, name: str, others: Values | None = None) -> Subject:
        """The region on the original's values, or on `others`."""
        nodes, values = region.nodes, {}
        for x in {x for node in nodes for x in node.reads}.difference(*(x.writes for x in nodes)):
            if x in self._types and x in region.entries and x not in self._kept:
                values[x] = cast_like(self.original.value(region.entries[x]), self._types[x])
            else:
                values[x] = self._kept.get(x, self.subject.given.get(x))
        constants = self.constants & values.keys()
        return self.subject.piece(nodes, {**values, **(others or {})}, constants, [name])

    def whole(self, name: str, theirs: str, got: Value) -> Pair:
        """An output with all that leads to it, on the copy's own values."""
        nodes, traits = self.subject.program.upstream([name]), Trait.NONE
        for each in (x for node in nodes for x in node.writes if x in self._open):
            traits |= self._open[each][0] & ~Trait.SPLIT
        region = Region(self.subject, nodes, nodes, {}, traits)
        skipped = self.original.behind(theirs, ())
        return Pair(name, theirs, region, skipped, got, self.original.value(theirs))

    def is_explained(self, whole: Pair) -> bool:
        """Where its regions lose to a narrow type, they have accounted for any finite error."""
        if Trait.NARROW in whole.region.traits and whole.deviation.error < math.inf:
            return True
        piece = partial(self.piece, whole.region, whole.name)
        return whole.fits(piece, self.original, THOROUGH)

    def _take(self, step: Step) -> None:
        node, held = step.node, self._headroom.held.keys()
        self._headroom(step)
        self.constants.update(node.writes if step.is_constant else ())
        self.failures.update([node] * (step.results is None))
        traits, misses = traits_of(step), 0
        for name in node.reads:
            if name in self.strained:
                traits |= Trait.NARROW
            elif name in self._open and name not in self.meanings:
                traits, misses = traits | self._open[name][0], max(misses, self._open[name][1])
        if not held.isdisjoint(node.reads + node.writes):
            traits |= Trait.OVERFLOWS | Trait.NARROW
            self.overflowing.add(node.name)
        if step.model.arithmetic is Arithmetic.ROUNDS and not step.is_constant:
            self.rounding.update([node] * any(map(is_telling, step.outputs[:1])))
        for name, value in step.written.items():
            self.live[name], self._open[name] = value, (traits, misses)
            # A converted constant is judged by what it does to its readers.
            if not (step.is_constant and Trait.NARROW in traits) or name in self.outputs:
                self._settle(step, name, traits, misses)

    def _settle(self, step: Step, name: str, traits: Trait, misses: int) -> None:
        got, named, original = self.live[name], self.names.guesses[name], self.original
        is_narrow = Trait.NARROW in traits or original.has_halves
        limit = _NEAR_IF_NARROW if is_narrow else _NEAR * is_float(got)
        if self._is_trial and Trait.QUANTISED not in traits:
            limit = min(limit, _NEAR_IN_A_TRIAL)
        near = original.nearest(got, limit)
        if Trait.QUANTISED in traits and is_float(got):
            near |= original.nearest_by_outliers(got, limit)
        may_rearrange = not (original.subject.has_names or step.is_idle or step.is_constant)
        if not (near or named or name in self.outputs or (may_rearrange and misses < _MOST_MISSES)):
            return
        region, bound = self.region(name), None
        if not (telling := is_telling(got)):
            near = {x: error for x, error in near.items() if not error or x in named}
        elif may_rearrange and min(near.values(), default=1) > limit / 10:
            start = max(map(self._position_of, region.entries.values()), default=-1)
            near |= original.nearest_rearranged(got, limit, start)
        found = [x for x in near if not near[x] or self._is_free(x, region)]
        if found and any(self.subject.model_of(x).multiplies for x in region.varying):
            # A residual branch that gives only zeros leaves its stream as it was.
            found = [x for x in found if x not in region.entries.values()]
        found.sort(key=lambda x: (x not in named, near[x], original.base(x) in self.claimed))
        if is_narrow and is_float(got):  # a coarse type can explain any distance
            found += [x for x in named if original.shapes.get(x) == got.shape]
        partner = self.outputs.get(name)
        if named and not partner:
            bound = self._namesake(step, region, name)
        candidates = list(dict.fromkeys(filter(None, [bound, partner, *found[:_MOST_CANDIDATES]])))
        for at, theirs in enumerate(candidates):
            is_short = theirs == partner and len(region.varying) < _FEW_NODES
            # Most trials fail, and noise in all the layers after one would cost minutes.
            is_hopeless = self._is_trial and not is_narrow and theirs not in near
            is_named = theirs in named and not (is_hopeless and is_float(got))
            is_known = theirs == bound or is_named or (is_short and not self._is_trial)
            runs = THOROUGH if is_known else QUICK * (theirs in near and (is_narrow or at < 2))
            runs *= misses < _MOST_MISSES or theirs == bound
            is_clipped = is_known and bool(runs) and Trait.QUANTISED in traits
            pair = self._judged(
                self._pair(name, theirs, region), runs, theirs == bound or is_clipped
            )
            if pair.is_rounding or theirs == bound:
                pair.vouches = telling
                return self._close(pair)
        if found and is_float(got):
            self.near_misses[name], self._open[name] = found[0], (traits, misses + 1)
        return None

    def _position_of(self, theirs: str) -> int:
        return self.original.program.position_of(self.original.base(theirs))

    def _is_free(self, theirs: str, region: Region) -> bool:
        """A tensor that is taken may be near for another reason, as a residual stream is."""
        entries = [x for x in region.entries if region.entries[x] == theirs]
        is_revised = entries and (region.only_converts or not self._guessed.isdisjoint(entries))
        return self.original.base(theirs) not in self.claimed or bool(is_revised)

    def _namesake(self, step: Step, region: Region, name: str) -> str | None:
        """The partner from which a difference is a break, if there is one.

        One node computes it from the same tensors, and the same nodes read it.
        """
        original, got, node = self.original, self.live[name], step.node
        if len(region.working) > 1 and Trait.QUANTISED not in region.traits:
            return None
        for theirs in self.names.guesses[name]:
            if is_float(got) != (theirs in original.floats):
                continue  # a quantiser may keep a name for the levels
            writer = original.program.writers.get(theirs)
            has_inputs = writer is not None and writer.inputs == node.inputs
            starts = {theirs}.union(*(x.reads for x in original.behind(theirs, self.claimed)))
            entries = {x for ours, x in region.entries.items() if ours not in self.constants}
            fits = original.shapes.get(theirs) == getattr(got, "shape", ()) and entries <= starts
            is_replaced = writer and (writer.name, writer.outputs) == (node.name, node.outputs)
            is_replaced = is_replaced and has_inputs and writer and writer.op_type != node.op_type
            is_read_alike = self.names.is_read_alike(name, theirs, any_type=bool(is_replaced))
            if (has_inputs and step.is_random) or ((has_inputs or fits) and is_read_alike):
                return theirs
        return None

    def _pair(self, name: str, theirs: str, region: Region, got: Value = None) -> Pair:
        skipped = self.original.behind(theirs, self.claimed)
        got = self.live.get(name) if got is None else got
        return Pair(name, theirs, region, skipped, got, self.original.value(theirs))

    def _judged(self, pair: Pair, runs: int, is_bound: bool) -> Pair:
        """With `is_bound`, a difference beyond rounding gets a diagnosis."""
        name, region = pair.name, pair.region
        # A tensor may have been paired too early, as before adding a small bias.
        early = [
            x for x in self._guessed & region.entries.keys() if region.entries[x] == pair.theirs
        ]
        if early and pair.deviation.score and pair.got is not None and not region.only_converts:
            longer = self.region(name, early)
            got = outputs_of(self.piece(longer, name)).get(name)
            if self._fits(revised := self._pair(name, pair.theirs, longer, got), runs):
                self.pairs = [x for x in self.pairs if x.name not in early]
                revised.is_rounding = True
                return revised
        pair.is_rounding = self._fits(pair, runs)
        if is_bound and not pair.is_rounding:
            pair.diagnosis = Diagnosis("code")
            if region.nodes and Trait.RANDOM not in region.traits:
                pair.diagnosis = diagnose(region, self.piece(region, name), pair.deviation)
            if pair.diagnosis.cause == "beyond_types" and self._only_clips(pair, runs):
                pair.is_rounding, pair.diagnosis = True, None
        return pair

    def _only_clips(self, pair: Pair, runs: int) -> bool:
        """Calibration clips a few outliers on purpose. That explains what it clips, and no more."""
        piece, got = self.piece(pair.region, pair.name), pair.got
        if Trait.QUANTISED not in pair.region.traits or not clipped_shares(piece):
            return False
        smooth = without_levels(piece, pair.name)
        if not (is_float(smooth) and are_alike(smooth, got)):
            return True
        # The end of a scale may also stand in for a Relu, and then clips just as the original does.
        moved = pair.expected + (got - smooth).astype(pair.expected.dtype)
        is_nearer = np.abs(got - moved) < np.abs(got - pair.expected)
        clipped = replace(pair, expected=np.where(is_nearer, moved, pair.expected))
        return clipped.fits(lambda: piece, self.original, runs)

    def _fits(self, pair: Pair, runs: int) -> bool:
        """Forks come to the same regions again and again."""
        key = pair.name, pair.theirs, runs, pair.deviation.gap, *pair.region.entries.items()
        if key not in self._verdicts:
            piece = partial(self.piece, pair.region, pair.name)
            self._verdicts[key] = pair.fits(piece, self.original, runs)
        return self._verdicts[key]

    def _close(self, pair: Pair) -> None:
        name, like = pair.name, pair.got
        if pair.is_rounding and name in self._parts and Trait.NARROW in pair.region.traits:
            pair.diagnosis = wiped_part(like, pair.expected)
        value = pair.expected if like is None else cast_like(pair.expected, like)
        if pair.reader:
            self._local, self._local_meanings[pair.reader, name] = {name: value}, pair.theirs
        else:
            if like is not None:
                value = self._headroom.store(
                    name, pair.expected, self._headroom.declared(name, like)
                )
            is_news = self.original.base(pair.theirs) not in self.claimed
            if pair.deviation.error and is_news and pair.theirs not in self.names.guesses[name]:
                self._guessed.update([name] * pair.is_rounding)
            self.live[name], self.meanings[name] = value, pair.theirs
            self.claimed.add(self.original.base(pair.theirs))
            self.near_misses.pop(name, None)
        self._types[name] = np.empty(0, value.dtype) if isinstance(value, np.ndarray) else None
        origin = next(filter(None, map(self.strained.get, pair.region.entries)), None)
        pair.origin = origin if pair.diagnosis else None
        if pair.beyond is not None:
            self.strained[name] = origin = origin or self._cut_short(pair)
            self._kept = dict([*self._kept.items(), (name, value)][-_MOST_KEPT:])
            pair.origin = origin if name in self.subject.outputs else pair.origin
        pair.got, pair.expected, pair.beyond = pair.got if pair.diagnosis else None, None, None
        self.pairs.append(pair)

    def _cut_short(self, pair: Pair) -> Pair | None:
        """The break to blame if the values that are out of range do harm. A mask has none."""
        true = self.original.value(pair.theirs)
        if is_mask(pair.got[pair.beyond], true[pair.beyond]) or not pair.region.nodes:
            return None
        stray = first_not_finite(Walk(self.piece(pair.region, pair.name)))
        whole = replace(
            pair, diagnosis=stray or Diagnosis("overflow", "large values are cut short")
        )
        whole.deviation = furthest(pair.got, true)
        return whole
