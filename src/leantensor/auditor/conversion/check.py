"""Find what a conversion broke, and rank what it costs."""

import math
from collections.abc import Mapping
from dataclasses import replace

from leantensor.auditor.backend_check import Checked, Progress
from leantensor.auditor.conversion.feeding import feeds_for
from leantensor.auditor.conversion.walking import Break, Suspect, TwinWalk
from leantensor.auditor.findings import Finding, Findings
from leantensor.auditor.impact import RepairedRuns, output_error, recovery
from leantensor.auditor.reference import Reference
from leantensor.auditor.report.data import ConversionResult, Culprit, Loss, OutputResult
from leantensor.graph.structure import Graph, Value

# Each costs one more run of the model.
_MOST_SUSPECTS = 10
_ENOUGH_MATCHED = 0.5


class ConversionCheck:
    def __init__(
        self, reference: Reference, model: Graph, original: Graph, findings: Findings
    ) -> None:
        self._reference, self._model, self._original = reference, model, original
        self._findings = findings
        self._matched: set[str] = set()
        self._losses: dict[tuple[str, ...], Loss] = {}
        self._hidden: set[str] = set()

    def check(
        self, feeds: Mapping[str, Value], checked: Checked, progress: Progress
    ) -> list[OutputResult]:
        """Add what one set of inputs shows. Returns the outputs, also held to the original's."""
        walk = TwinWalk(self._reference, self._model, self._original, feeds, self._add_break)
        total = len(self._model.nodes)
        walk.run(lambda done: progress("comparing with the original", done, total))
        if not walk.matched:
            raise ValueError(
                "nothing in the model could be compared with the original: "
                "they have no tensor or node name in common that the reference can compute"
            )
        self._matched |= walk.matched
        expected = walk.expected_outputs()
        impacts = self._measure_impacts(walk, feeds, expected, checked, progress)
        self._findings.add_impacts("conversion", impacts)
        for loss in walk.losses:
            self._keep_worse(Loss(nodes=loss.nodes, error=loss.error), impacts.get(loss.nodes[0]))
        got = checked.got or {}
        return [
            replace(x, error_to_original=output_error(got, {x.name: expected[x.name]}))
            if x.name in got and x.name in expected
            else x
            for x in checked.outputs
        ]

    def result(self) -> ConversionResult:
        losses = sorted(
            self._losses.values(), key=lambda x: (x.impact is None, -(x.impact or 0), -x.error)
        )
        return ConversionResult(
            matched=len(self._matched), total=len(self._model.nodes), losses=losses
        )

    @property
    def is_mostly_matched(self) -> bool:
        return len(self._matched) >= _ENOUGH_MATCHED * len(self._model.nodes)

    def notes(self) -> list[str]:
        notes = []
        if not self.is_mostly_matched:
            notes.append(
                f"Only {len(self._matched):,} of {len(self._model.nodes):,} nodes could be "
                "matched with the original, so most of the conversion is unchecked."
            )
        if self._hidden:
            notes.append(
                f"The backend hides the overflow at {min(self._hidden)!r} by computing in a wider "
                "type. A device that computes in the declared type, such as a GPU, would hit it."
            )
        return notes

    def _add_break(self, found: Break) -> None:
        culprit = Culprit(
            nodes=found.nodes,
            kind="conversion",
            op_types=[found.cause.node.op_type],
            shapes=found.shapes,
            error=found.error,
            message=found.cause.text,
            reference_source=found.source,
        )
        self._findings.add(Finding(culprit, found.evidence))

    def _measure_impacts(
        self,
        walk: TwinWalk,
        feeds: Mapping[str, Value],
        expected: Mapping[str, Value],
        checked: Checked,
        progress: Progress,
    ) -> dict[str, float]:
        if not (expected and (walk.breaks or walk.losses)):
            return {}
        copy, original = ((x, feeds_for(x, feeds)) for x in (self._model, self._original))
        runs = RepairedRuns(self._reference, copy, original, expected)
        before = runs.error([])
        if checked.got and output_error(checked.got, expected) < before / 10:
            self._hidden |= {n for n, x in walk.breaks.items() if x.cause.kind == "overflow"}
        suspects: list[Suspect] = [*sorted(walk.breaks.values(), key=lambda x: -x.error)]
        if math.isfinite(before):  # behind a NaN, no loss shows
            losses = (x for x in walk.losses if x.nodes[0] not in walk.breaks)
            suspects += sorted(losses, key=lambda x: -x.error)
        leading = suspects[:_MOST_SUSPECTS]
        impacts: dict[str, float] = {}
        for done, suspect in enumerate(leading):
            progress("measuring impact", done, len(leading))
            after = runs.error(suspect.repairs)
            if not math.isnan(before + after):
                impacts.setdefault(suspect.nodes[0], recovery(before, after))
        return impacts

    def _keep_worse(self, loss: Loss, impact: float | None) -> None:
        known = self._losses.get(tuple(loss.nodes), loss)
        self._losses[tuple(loss.nodes)] = replace(
            loss,
            error=max(loss.error, known.error),
            impact=max((x for x in (impact, known.impact) if x is not None), default=None),
        )
