"""Say which nodes of a region that differs are to blame, and for what."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from leantensor.auditor.align.cursor import Cursor
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.align.regions import Trait
from leantensor.auditor.align.weights import blame_weights
from leantensor.auditor.findings import Diagnosis, culprit_of
from leantensor.auditor.report.data import Culprit
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Step, Subject, describe_shapes
from leantensor.auditor.walk import Walk
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node, Place
from leantensor.program.values import Value

_MOST_NAMED = 4


@dataclass(eq=False)
class Break:
    """A region of the copy, beside the original's nodes that it should have computed."""

    cursor: Cursor  # at the end of the run
    pair: Pair
    vouched: frozenset[Node]  # by earlier regions, as a mask's nodes are
    known: frozenset[str]  # the original's tensors that had a partner by then

    @cached_property
    def piece(self) -> Subject:
        return self.cursor.piece(self.pair.region, self.pair.name)

    @cached_property
    def expected(self) -> Value:
        return self.cursor.original.value(self.pair.theirs)

    @cached_property
    def skipped(self) -> list[Node]:
        """The original's nodes. An exporter computes equal values once, and drops copies."""
        original, pair = self.cursor.original, self.pair
        entries = {*pair.region.entries.values(), pair.replaces or ""}
        if not entries.isdisjoint(original.twins(pair.theirs)):
            return []
        results = (x for node in pair.skipped[:-1] for x in node.writes if original.has(x))
        same = {x for x in results if not self.known.isdisjoint(original.twins(x))}
        return original.behind(pair.theirs, self.known | same)

    @cached_property
    def theirs(self) -> list[Node]:
        """Those of them that do the work."""
        original, real = self.cursor.original, [x for x in self.skipped if x.op_type]
        return original.working(real) or [x for x in real if x not in original.idle] or real

    @cached_property
    def doubt(self) -> str | None:
        """Why the two cannot be compared."""
        for step in (x for x in self._steps if x.doubt and not x.is_random):
            if not step.operator or step.results is not None:
                return None if step.results else f"nothing can compute {step.node.name!r}"
        if Trait.RANDOM in self.pair.region.traits and self._draws:
            return "both are random" if bool(self._training[0]) == bool(self._training[1]) else None
        return None

    @cached_property
    def diagnosis(self) -> Diagnosis:
        found, (ours, theirs) = self.pair.diagnosis, self._training
        assert found
        if bool(ours) != bool(theirs):
            side = "it is" if ours else f"the original's {theirs[0].op_type} is"
            text = f"{side} in training mode, and {'the original' if ours else 'it'} is not"
            return Diagnosis("training_mode", text, ours[0] if ours else None)
        if Trait.RANDOM in self.pair.region.traits:
            return Diagnosis("code", "it is random here, and the original is not")
        if self._draws:
            return Diagnosis("code", "the original is random here, and it has fixed the values")
        for step in (x for x in self._steps if x.results is None):
            return Diagnosis(
                "cannot_run", f"it cannot run on these inputs: {step.doubt}", step.node
            )
        is_open = found.cause in ("code", "beyond_types") and not self.pair.deviation.mismatch
        return (blame_weights(self.cursor, self._with_its_makers()) if is_open else None) or found

    def _with_its_makers(self) -> Pair:
        """A wrong weight can give another of the original's tensors, as ones in a norm do."""
        pair, original = self.pair, self.cursor.original
        first = next(x for x in (*self.cursor.pairs, pair) if x.name == pair.name)
        if not pair.replaces or first is pair:
            return pair
        starts = set(map(original.base, first.region.entries.values()))
        return replace(pair, region=first.region, skipped=original.behind(pair.theirs, starts))

    @cached_property
    def nodes(self) -> list[Node]:
        """The one that leads comes first. Where one is lacking, it is the next."""
        pair, subject = self.pair, self.cursor.subject
        if self.diagnosis.node:
            return [self.diagnosis.node]
        nodes = [x for x in pair.region.working if x not in self.vouched] or pair.region.working
        if Trait.QUANTISED in pair.region.traits and len(self.theirs) == 1:
            return nodes[:1]  # the others only handle its scales
        if nodes:
            # A region that spans modules is blamed on the one that holds them all.
            outer = _common_module(nodes)
            moves = {x for x in nodes if subject.model_of(x).arithmetic is Arithmetic.MOVES}
            lead = min(nodes, key=lambda x: (x in moves, x.place.module != outer))
            return [lead, *(x for x in nodes if x is not lead)]
        readers = [pair.reader] if pair.reader else subject.program.readers[pair.name]
        later = [x for x in readers if x not in self.vouched and x.op_type]
        return later[:1] or [x for x in subject.program.upstream([pair.name]) if x.op_type][-1:]

    @property
    def their_place(self) -> Place:
        """Of the original's last node, unless the cause points to another."""
        training, weights = self._training[1], self.diagnosis.cause.startswith("weight")
        if nodes := training[:1] or self.theirs:
            given = self.cursor.original.constants
            nodes = [x for x in nodes if weights and not given.isdisjoint(x.reads)][:1] or nodes
            return nodes[-1].place
        writer = self.cursor.original.program.writers.get(
            self.cursor.original.base(self.pair.theirs)
        )
        node = self.stands_for or writer
        return node.place if node else Place()

    @property
    def stands_for(self) -> Node | None:
        """A node of the original that changes nothing, where its like in the copy does."""
        original = self.cursor.original
        idle = filter(None, map(original.program.writers.get, original.twins(self.pair.theirs)[1:]))
        kinds = {x.op_type.lower() for x in self.pair.region.working if x.op_type}
        return next((x for x in idle if any(kind in x.op_type.lower() for kind in kinds)), None)

    def culprit(self, kind: str) -> Culprit:
        pair, (cause, text, _) = self.pair, self.diagnosis
        is_telling = pair.got is not None and pair.deviation.score and cause != "wiped_out"
        outcome = pair.deviation.describe() if is_telling else ""
        types = list(dict.fromkeys(x.op_type for x in self.theirs))
        named = ", ".join(types[-_MOST_NAMED:]) + " and more" * (len(types) > _MOST_NAMED)
        if outcome and cause in ("code", "beyond_types"):
            if lacking := self._lacking:
                outcome = f"it lacks the original's {lacking} before it, and {outcome}"
            elif not types:
                outcome = f"it does something here that the original does not, and {outcome}"
            elif not pair.region.working:
                outcome = f"it lacks {named}, and {outcome}"
            elif types != [x.op_type for x in self.nodes]:
                outcome = f"in place of {named}, it {outcome}"
        if types and cause == "not_finite" and types != [x.op_type for x in self.nodes]:
            outcome = f"in place of {named}, it {outcome}"
        first = [x for x in self._steps if [x.node] == self.nodes]
        given = self.piece.given.items() if pair.region.nodes else ()
        fed = {name: x for name, x in given if name not in self.piece.constants}
        return culprit_of(
            self.nodes or [Node(pair.name, "output", (), ())],
            kind,
            cause,
            shapes=first[0].shapes if first else describe_shapes(fed, {pair.name: self.expected}),
            error=pair.deviation.error,
            message="; ".join(filter(None, (text, outcome))),
            reference_source=next((x.source for x in first or self._steps), None),
            span=[x.name for x in pair.region.nodes],
            original_module=self.their_place.module,
            original_source=self.their_place.source,
        )

    @property
    def _lacking(self) -> str:
        """The original's nodes that it does without, if it has all that come after them."""
        ours = [x.op_type for x in self.pair.region.working]
        theirs = self.cursor.original.working(x for x in self.pair.skipped if x.op_type)
        if not ours or [x.op_type for x in theirs[-len(ours) :]] != ours:
            return ""
        return ", ".join(f"{x.op_type} {x.name!r}" for x in theirs[: -len(ours)][:_MOST_NAMED])

    def evidence(self) -> Evidence:
        name, got = self.pair.name, self.pair.got
        if not self.pair.region.nodes:
            return Evidence({name: self.expected}, {name: got})
        actual = None if got is None else {name: got}
        return self.piece.evidence({name: self.expected}, actual, strictly=True)

    @cached_property
    def _steps(self) -> list[Step]:
        return list(Walk(self.piece)) if self.pair.region.nodes else []

    @property
    def _draws(self) -> bool:
        return any(
            self.cursor.original.subject.start(x, [], frozenset()).is_random for x in self.skipped
        )

    @cached_property
    def _training(self) -> tuple[list[Node], list[Node]]:
        """The nodes in training mode: the copy's, and the original's."""
        original = self.cursor.original
        theirs = (
            Walk(original.piece(self.skipped, original.base(self.pair.theirs)))
            if self.skipped
            else ()
        )
        return [x.node for x in self._steps if x.trains], [x.node for x in theirs if x.trains]


def _common_module(nodes: list[Node]) -> str:
    paths = [(x.place.module or "").split(".") for x in nodes]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)
