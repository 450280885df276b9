"""The course of every audit: its sets of inputs, the time limit, the gate and the report."""

import abc
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from leantensor.auditor.baseline import Baseline
from leantensor.auditor.checks.backend import Effort
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.explore.search import InputSearch
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Begun,
    Beside,
    Compared,
    Fault,
    Figure,
    Finding,
    Listed,
    Progress,
    Ran,
    Remark,
    Stopped,
)
from leantensor.auditor.gate import Gate, compare_saved
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.report.advice import RepairCall
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import OutputResult, Strength
from leantensor.auditor.report.phrases import EXPECTED, ORIGINAL, REFERENCE
from leantensor.auditor.tasks import is_cache
from leantensor.auditor.time_limit import closing_generators, end_if_abandoned, finishes_by
from leantensor.auditor.verdict import collect, decide
from leantensor.feeds.expected import saved_outputs
from leantensor.feeds.sets import Inputs
from leantensor.program.errors import BackendError, list_names
from leantensor.program.nodes import Program
from leantensor.program.values import Values


@dataclass(kw_only=True)
class Heading:
    """What a report says of the audit itself."""

    model: str
    original: str | None
    backend: str
    backend_version: str
    inputs: dict[str, str]
    input_sets: list[str]
    reference: str = "exact"
    generated_inputs: bool = False
    seed: int = 0
    evidence: Strength = "pieces"
    repair_call: RepairCall | None = None


class Audit(abc.ABC):
    """One kind of model."""

    effort = Effort()  # A caller may spare it figures that nobody will read.

    def new_checks(self) -> Checks:
        """For the sets that the user has given."""
        return Checks(effort=self.effort)

    @abc.abstractmethod
    def open(self, stack: ExitStack) -> Heading:
        """Refuse bad input, and start the runtimes. The time limit does not cut this short."""

    @abc.abstractmethod
    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        """On one set of inputs. Most kinds pass a subject to `Checks.of`."""

    @abc.abstractmethod
    def program(self) -> Program:
        """One with the model's inputs and outputs, to read expected outputs by."""

    def space(self) -> Space | None:
        """The inputs that may be made from the first set. None if there is nothing to run."""
        raise ValueError("explore cannot be given with this kind of audit")

    def check_all(self, sets: Sequence[int], progress: Progress) -> Iterator[Iterable[Finding]]:
        """As `check` on each. An audit may work on several at once."""
        return (self.check(at, progress) for at in sets)

    def glance(self, at: int) -> Beside:
        """The outputs alone, as cheaply as they can be had. Raises BackendError."""
        raise ValueError("deep cannot be given with this kind of audit")

    def known(self) -> Iterable[Finding]:
        """What holds however far the checks have come."""
        return ()

    def cancel(self) -> None:  # noqa: B027
        """End whatever `check` may be waiting for."""


def run_audit(
    audit: Audit,
    gate: Gate,
    expected: Inputs | None = None,
    progress: Progress = lambda *_: None,
) -> AuditReport:
    baseline = None if gate.accept is None else Baseline(gate.accept)
    with ExitStack() as stack:
        run = _Course(audit, audit.open(stack), gate, baseline, expected, progress)
        resources = stack.pop_all()

    def work() -> None:
        # On the thread that uses them, which may outlast the time limit.
        with resources, closing_generators():
            collect(run.check_all(), run.findings)

    deadline = None if gate.time_limit is None else gate.start + gate.time_limit
    try:
        has_finished = finishes_by(deadline, work, audit.cancel)
    except KeyboardInterrupt as interrupt:
        why = str(interrupt) or "it was interrupted"
        interrupt.report = run.report(why)  # type: ignore[attr-defined]
        raise
    return run.report(None if has_finished else f"its {gate.time_limit:g} s ran out")


class _Course:
    def __init__(
        self,
        audit: Audit,
        heading: Heading,
        gate: Gate,
        baseline: Baseline | None,
        expected: Inputs | None,
        progress: Progress,
    ) -> None:
        self._audit, self._heading, self._labels = audit, heading, list(heading.input_sets)
        self._gate, self._baseline, self._shown = gate, baseline, progress
        self.findings: list[Finding] = []
        self._provisional: list[Fault] = []
        self._stage, self._where, self._program = "starting", "", Program()
        self._deep_sets: list[str] | None = None
        self._saved: Sequence[Callable[[], Values]] = [dict] * len(self._labels)
        if expected is not None:
            self._saved = saved_outputs(audit.program(), expected, len(self._labels))
        if gate.gate_on:
            gate.check_outputs(audit.program().output_names)
        # What the figures for the task are taken against.
        self._source = ORIGINAL if heading.original else REFERENCE if expected is None else EXPECTED
        # Outputs that a set has not yet been held to. Loading them all also checks them.
        self._waiting = [list(load()) for load in self._saved]

    def check_all(self) -> Iterator[Finding]:
        chosen = list(range(len(self._labels)))
        if self._source == REFERENCE and self._gate.limits.keys() & {"min_agreement", "min_cosine"}:
            yield Remark(
                "Without --original, agreement and cosine are against this same model, so they "
                "show what the runtime costs, and not what a conversion did."
            )
        if self._gate.deep and self._gate.deep < len(chosen):
            chosen = yield from self._worst_sets(self._gate.deep)
        space = self._audit.space() if self._gate.explore else None
        search = space and InputSearch(
            space, self._gate.explore, self._heading.seed, self._progress
        )
        chosen = [] if search and search.has_other_start else chosen
        checks = self._audit.check_all(chosen, self._progress)
        for at in chosen:
            self._where = f" on {self._labels[at]}" * (len(self._heading.input_sets) > 1)
            yield from self._of_a_set(at, next(checks))
        self._where = ""
        yield from self._of_a_set(0, search.findings(list(self.findings))) if search else ()

    def _of_a_set(self, at: int, findings: Iterable[Finding]) -> Iterator[Finding]:
        label = self._labels[at]
        for finding in findings:
            end_if_abandoned()  # or a worker that was cancelled could pass for one that crashed
            if isinstance(finding, Begun):
                self._labels.append(label := finding.label)
            elif isinstance(finding, Ran | Beside):
                yield from self._figures(finding, at, label)
            elif not isinstance(finding, Fault):
                if isinstance(finding, Listed) and finding.outputs:
                    self._program = Program(tuple(finding.nodes))
                yield finding
            elif finding.is_provisional:
                self._provisional.append(replace(finding, input_set=label))
            else:
                yield replace(finding, input_set=label)
        self._provisional = []

    def report(self, stop: str | None) -> AuditReport:
        found = [*self._audit.known(), *self.findings]
        found += [Compared(name, math.nan) for names in self._waiting for name in names]
        blamed = {x.culprit.nodes[0] for x in found if isinstance(x, Fault)}
        found += [x for x in self._provisional if x.culprit.nodes[0] not in blamed]
        found += [Stopped(f"{stop} while {self._stage}{self._where}")] if stop else []
        sets: dict[str, Any] = {"input_sets": list(self._labels), "deep_sets": self._deep_sets}
        return decide(found, self._gate, self._baseline, **vars(self._heading) | sets)

    def _progress(self, activity: str, done: int, total: int) -> None:
        self._stage = activity + f" ({done:,} of {total:,})" * (total > 1)
        self._shown(activity, done, total)

    def _figures(self, found: Ran | Beside, at: int, label: str) -> Iterator[Finding]:
        if isinstance(found, Ran):
            saved = self._saved[at]()
            for compared in compare_saved(found.outputs, saved):
                yield compared
                self._waiting[at] = [x for x in self._waiting[at] if x != compared.name]
            found = Beside(found.outputs, saved, EXPECTED)
        if found.source == self._source:
            yield from self._gate.figures(found.got, found.right, self._program, label)

    def _worst_sets(self, count: int) -> Generator[Finding, None, list[int]]:
        """Compare the outputs on every set. One that does not run is the worst of all."""
        errors, failed = dict[int, float](), dict[int, str]()
        self._program = self._audit.program()
        for at, label in enumerate(self._labels):
            end_if_abandoned()
            self._progress("comparing the outputs", at, len(self._labels))
            try:
                seen = self._audit.glance(at)
            except BackendError as error:
                errors[at], failed[at] = math.inf, str(error)
                continue
            found = [*self._figures(Ran(seen.got), at, label), *self._figures(seen, at, label)]
            gaps = {name: output_error(seen.got, {name: x}) for name, x in seen.right.items()}
            yield from found
            for name, gap in gaps.items():
                if seen.source == ORIGINAL:
                    yield Figure("error_to_original", name, gap)
                else:
                    yield OutputResult(name=name, status="matches", error=gap)
            named = [*gaps.items(), *((x.name, x.error) for x in found if isinstance(x, Compared))]
            chief = self._gate.gate_on or [x for x in gaps if not is_cache(x)] or gaps
            counted = [math.inf if math.isnan(x) else x for name, x in named if name in chief]
            errors[at] = max(counted, default=0.0)
        worst = sorted(errors, key=lambda at: (at not in failed, -errors[at]))[:count]
        self._deep_sets = [self._labels[at] for at in worst]
        yield Remark(
            f"The outputs were compared on {len(errors) - len(failed):,} sets of inputs. The nodes "
            f"were audited only on the worst: {list_names(self._deep_sets)}."
        )
        if left := [at for at in failed if at not in worst]:
            names = list_names(self._labels[at] for at in left)
            yield Remark(
                f"No outputs could be compared on {names}: {failed[left[0]]}", "unexplained"
            )
        return worst
