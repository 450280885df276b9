"""The audit of generation: a model's predictions, the model beside itself, and its nodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Audit
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Beside,
    Consistent,
    Fault,
    Figure,
    Finding,
    Listed,
    Progress,
    Ran,
    Remark,
)
from leantensor.auditor.report.phrases import number
from leantensor.auditor.tasks import mean_divergence
from leantensor.language.consistency import SAME_LOGITS, Inconsistency, gap
from leantensor.language.decoders import Decoder, Look, OpenDecoder
from leantensor.language.passages import Material, Passage
from leantensor.language.scores import Prediction, divergence, read
from leantensor.language.ways import (
    SINGLE_STEPS,
    Logits,
    Way,
    at_once,
    calls,
    feed_of,
    ways_for,
)
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Values

# Of the call that is held to the original's. In float32, the logits show if it must be longer.
_USUAL_LENGTH, _COARSE_LENGTH = 96, 256
_FAR = 1e-3  # between the logits of two models in float32
_NOTICEABLE_KL = 0.05


class LanguageAudit(Audit):
    """A format opens the two models and the material. Each passage is one set of inputs."""

    model: OpenDecoder
    original: Decoder | None
    material: Material
    _examiner: "_Examiner | None" = None

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        self._examiner = self._examiner or _Examiner(
            self.model, self.original, self.material, progress, self.new_checks()
        )
        *earlier, passage = self.material.passages[: at + 1]
        is_first = all(x.is_prompt != passage.is_prompt for x in earlier)  # of its kind
        return self._examiner.findings(passage, is_first=is_first)

    def space(self) -> Space:
        def check(checks: Checks, passage: Passage, progress: Progress) -> Iterator[Finding]:
            examiner = _Examiner(self.model, self.original, self.material, progress, checks)
            return examiner.findings(passage, is_first=True)

        return self.material.space(check)

    def program(self) -> Program:
        names = (name for x in self.known() if isinstance(x, Listed) for name in x.outputs)
        return Program(outputs=tuple(map(TensorSpec, dict.fromkeys(names))))

    def known(self) -> Iterable[Finding]:
        return self.model.known()


@dataclass
class _WayResult:
    """How one way of feeding compares with the tokens at once, on the backend."""

    way: Way
    gaps: dict[tuple[int, int], float] = field(default_factory=dict)  # by position and row
    kl: float = 0.0
    failure: tuple[int, str] | None = None  # the call that does not run, and why

    @property
    def first(self) -> tuple[int, int] | None:
        return min((key for key, x in self.gaps.items() if x > SAME_LOGITS), default=None)

    @property
    def worst(self) -> tuple[int, int]:
        return max(self.gaps, key=self.gaps.__getitem__)


@dataclass
class _Examiner:
    model: OpenDecoder
    original: Decoder | None
    material: Material
    progress: Progress
    _checks: Checks
    _blamed: set[str] = field(default_factory=set)

    def findings(self, passage: Passage, *, is_first: bool) -> Iterator[Finding]:
        self.progress("predicting", 0, 1)
        seen = read(self.model, self.original, self.material, passage)
        self._passage, self._tokens, self._whole = seen.passage, seen.tokens, seen.whole
        yield from seen.figures(self.model.logits)
        ways = [*ways_for(self.model, len(seen.tokens), seen.prompt, bool(passage.source))]
        if not (seen.prompt or is_first):  # Further windows of a text would show the same.
            ways = []
        differences = [self._beside_itself(x, seen) for x in ways if seen.whole]
        yield from (Consistent(x.way.label, x.kl) for x in differences if x.gaps)
        odd = self._first_odd_position(seen)
        if is_first or (not self._blamed and (odd is not None or seen.failure)):
            yield from self._first_call(seen, odd)
        steps = self._steps(differences) if is_first else []
        steps += [(x.way, x.failure[0]) for x in differences if x.failure and x.way in ways[:1]]
        for way, call in dict.fromkeys(steps):
            yield from self._nodes_at(way, call)
        yield from self._explain(differences, steps)
        if not self._blamed and (seen.failure or (odd is not None and not self._is_coarse)):
            what = seen.failure or f"its logits leave the original's at position {odd}"
            yield Remark(
                f"On {passage.label}, {what}. No culprit accounts for that.", "unexplained"
            )

    @property
    def _is_coarse(self) -> bool:
        return self.model.is_coarse or bool(self.original and self.original.is_coarse)

    def _first_odd_position(self, seen: Prediction) -> int | None:
        """Where the logits are further from the original's than the model's types make usual."""
        gaps = {at: gap(x, seen.right[at]) for at, x in seen.whole.items() if at in seen.right}
        if not self._is_coarse:
            return min((at for at, x in gaps.items() if x > _FAR), default=None)
        early, late = (
            [x for at, x in gaps.items() if (at >= _COARSE_LENGTH) == is_late]
            for is_late in (False, True)
        )
        has_grown = early and late and np.percentile(late, 90) > 2 * np.percentile(early, 90)
        return max(gaps, key=gaps.__getitem__) if has_grown else None

    def _first_call(self, seen: Prediction, odd: int | None) -> Iterator[Finding]:
        """It takes the prompt and what follows, for faults that show only past some length."""
        usual = _COARSE_LENGTH if self._is_coarse and self.original else _USUAL_LENGTH
        source, length = self._passage.source, max(usual, (odd or 0) + 4)
        if self.original and self._is_coarse and length < len(seen.tokens):
            yield Remark(
                f"The nodes were held to the original's on {length} tokens. Further on, a small "
                "fault would show only in the KL."
            )
        if self.original and not self.model.has_exact_cache:
            yield Remark(
                "Its cache holds levels, so only its logits were held to the original's.",
                "incomplete",
            )
        way = at_once(len(seen.tokens) if seen.failure else min(length, len(seen.tokens)))
        encoder = self.model.encoder(source)
        try:
            feed = feed_of(self.model, source, self._tokens, way, 0)
        except BackendError:  # The encoder does not run, and its nodes show why.
            yield from self._nodes(encoder, None) if encoder else ()
            return
        for look in filter(None, (encoder, self.model.look(feed))):
            theirs = (
                self.original.counterpart(look, source, feed)
                if self.original and self.model.has_exact_cache
                else None
            )
            if theirs and self._is_coarse and not look.is_encoder:
                theirs.distance = _mean_kl
            for finding in self._nodes(look, theirs):
                if isinstance(finding, Fault) and not self._is_coarse and not look.is_encoder:
                    finding = replace(finding, culprit=replace(finding.culprit, position=odd))
                yield finding

    def _steps(self, differences: Sequence[_WayResult]) -> list[tuple[Way, int]]:
        """The first call with a cache, and the last."""
        ways = [x.way for x in differences if x.way.label == "one by one" and len(x.way.ends) > 1]
        late = max(ways, key=lambda x: x.ends[-1], default=None)
        return [(ways[0], 1), (late, len(late.ends) - 1)] if late else []

    def _nodes_at(self, way: Way, call: int) -> Iterator[Finding]:
        try:
            feed = feed_of(self.model, self._passage.source, self._tokens, way, call)
        except BackendError:  # An earlier call fails, and is looked into.
            return
        yield from self._nodes(self.model.look(feed), None)

    def _nodes(self, look: Look, theirs: Counterpart | None) -> Iterator[Finding]:
        for finding in self._checks.of(look.subject, theirs, self.progress):
            if isinstance(finding, Fault):
                self._blamed.update(finding.culprit.nodes, finding.culprit.span)
            # The figures of the logits are those of the passage, and not of one call.
            is_figure = isinstance(finding, Figure) and finding.field == "error_to_original"
            if look.is_encoder or not (isinstance(finding, Ran | Beside) or is_figure):
                yield finding

    def _beside_itself(self, way: Way, seen: Prediction) -> _WayResult:
        found, parts = _WayResult(way), list[list[Logits]]()
        try:
            if way == seen.way and seen.stepwise:
                parts.append([seen.stepwise])
            else:
                for at, (_, logits) in enumerate(
                    calls(self.model, self._passage.source, self._tokens, way)
                ):
                    self.progress(f"feeding it {way.label}", at, len(way.ends))
                    parts.append(logits)
        except BackendError as error:
            found.failure = max(len(parts) - 1, 0), str(error)
        for row, got in (x for each in parts for x in enumerate(each)):
            for at in got.keys() & self._whole.keys():
                found.gaps[at, row] = gap(got[at], self._whole[at])
                found.kl = max(found.kl, divergence(got[at], self._whole[at]))
        return found

    def _explain(
        self, differences: Sequence[_WayResult], steps: Sequence[tuple[Way, int]]
    ) -> Iterator[Finding]:
        for x in (x for x in differences if x.failure):
            is_usual = x.way.label == "one by one"
            text = f"Fed {x.way.label}, it does not run: {x.failure and x.failure[1]}"
            yield Remark(text, "unexplained" if is_usual else "incomplete")
        for x in sorted((x for x in differences if x.first), key=lambda x: x.first or ()):
            self.progress(f"explaining the logits {x.way.label}", 0, 1)
            yield from self._blame(x, is_seen=(x.way, x.way.call_of(*x.worst[::-1])) in steps)

    def _blame(self, found: _WayResult, *, is_seen: bool) -> Iterator[Finding]:
        """The model, if the reference parts too; else the runtime, at that call; else rounding."""
        way, (position, row) = found.way, found.worst
        how = f"fed {way.label}, its logits are up to a KL of {number(found.kl)} from those at once"
        if self.model.has_exact_cache and (case := self._earliest(found)):
            fault = case.fault(
                f"{how}, from position {case.position} on", found.gaps[found.worst], self._blamed
            )
            if fault and fault.culprit.nodes[0] not in self._blamed:
                self._blamed.update(fault.culprit.nodes)
                yield fault
            elif not (fault or self._blamed):
                yield Remark(
                    f"No node accounts for this: {how}, from position {case.position} on.",
                    "unexplained",
                )
        elif found.kl > _NOTICEABLE_KL or (
            found.gaps[found.worst] > _FAR and not self.model.is_coarse
        ):
            yield from (
                () if is_seen or self._blamed else self._nodes_at(way, way.call_of(row, position))
            )
            if self._blamed:
                return
            whole = Inconsistency(
                self.model, self._passage.source, self._tokens, way, row, position, is_whole=True
            )
            if self.model.is_coarse and not (self.model.has_exact_cache and whole.is_the_models()):
                yield Remark(f"The model is sensitive to rounding: {how}.")
            else:
                yield Remark(f"No node accounts for this: {how}.", "unexplained")

    def _earliest(self, found: _WayResult) -> Inconsistency | None:
        """Where rounding blurs the backend's logits, the reference finds the first wrong ones."""

        def case(position: int, row: int, way: Way = found.way) -> Inconsistency | None:
            one = Inconsistency(self.model, self._passage.source, self._tokens, way, row, position)
            return one if one.is_the_models() else None

        places = sorted(key for key, x in found.gaps.items() if x > SAME_LOGITS)
        # A call that damages the cache is far off, though later ones may be further.
        sizes = np.array([found.gaps[x] for x in places])
        jumps = sizes / np.maximum.accumulate([SAME_LOGITS, *sizes[:-1]])
        suspects = [found.worst]
        if found.kl > _NOTICEABLE_KL or not self.model.is_coarse:
            suspects += [places[0], *(places[1:][at] for at in jumps[1:].argsort()[-1:])]
        cases = ((x, case(*x)) for x in dict.fromkeys(suspects))
        place, latest = next((x for x in cases if x[1]), (places[0], None))
        if not latest:
            return None
        places = [x for x in places if x <= place]
        low, high = -1, len(places) - 1
        while high - low > 1:
            middle = 0 if low < 0 else (low + high) // 2
            earlier = case(*places[middle])
            low, high, latest = (low, middle, earlier) if earlier else (middle, high, latest)
        return self._before_the_last_steps(latest, found.way)

    def _before_the_last_steps(self, case: Inconsistency, way: Way) -> Inconsistency:
        """Between the first steps of a text and its last, no position has been fed on its own."""
        low, high, source = SINGLE_STEPS - 1, case.position, self._passage.source
        is_in_the_gap = (
            way.label == "one by one" and high == way.ends[0] and not self._passage.is_prompt
        )
        while is_in_the_gap and high - low > 1:
            middle = (low + high) // 2
            one = Inconsistency(
                self.model, source, self._tokens, replace(way, ends=(middle, middle + 1)), 0, middle
            )
            low, high, case = (low, middle, one) if one.is_the_models() else (middle, high, case)
        return case


def _mean_kl(got: Values, right: Values) -> float:
    return max(mean_divergence(got.get(name), x) for name, x in right.items())
