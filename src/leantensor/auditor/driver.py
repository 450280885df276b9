"""The course of every audit: its sets of inputs, the time limit, the gate and the report."""

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from leantensor.auditor.checks.backend import check_backend
from leantensor.auditor.checks.levels import check_levels
from leantensor.auditor.checks.original import Behaviour, Counterpart, check_original
from leantensor.auditor.findings import (
    Begun,
    Checked,
    Compared,
    Fault,
    Finding,
    Listed,
    Matched,
    OverNan,
    Progress,
    Ran,
    Stopped,
)
from leantensor.auditor.gate import Gate, compare_saved
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import NodeResult, Strength
from leantensor.auditor.subject import Subject
from leantensor.auditor.time_limit import end_if_abandoned, finishes_by
from leantensor.auditor.verdict import collect, decide
from leantensor.feeds.expected import saved_outputs
from leantensor.feeds.sets import Inputs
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


class Audit(abc.ABC):
    """One kind of model."""

    @abc.abstractmethod
    def open(self, stack: ExitStack) -> Heading:
        """Refuse bad input, and start the runtimes. The time limit does not cut this short."""

    @abc.abstractmethod
    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        """On one set of inputs. Most kinds pass a subject to `Checks.of`."""

    @abc.abstractmethod
    def program(self) -> Program:
        """One with the model's inputs and outputs, to read expected outputs by."""

    def known(self) -> Iterable[Finding]:
        """What holds however far the checks have come."""
        return ()

    def cancel(self) -> None:  # noqa: B027
        """End whatever `check` may be waiting for."""


@dataclass
class Checks:
    """Those of a subject, which remember what earlier sets of inputs have shown."""

    faulty_levels: set[str] = field(default_factory=set)

    def of(
        self, subject: Subject, original: Counterpart | None, progress: Progress
    ) -> Iterator[Finding]:
        seen = Behaviour()
        yield Listed(subject.nodes, subject.outputs)
        for finding in check_backend(subject, progress):
            if isinstance(finding, Fault):
                self.faulty_levels.update(filter(None, [finding.culprit.optimization_level]))
                # Only the comparison can tell whether the model's own faults came with the copying.
                if original and finding.culprit.kind == "model":
                    finding = replace(finding, is_provisional=True)
                is_own = finding.is_provisional
                seen.own_faults += [finding] * is_own
                seen.has_culprits |= not is_own
            if isinstance(finding, OverNan):
                seen.over_nan.append(finding.fault)
                continue
            seen.outputs = finding.outputs if isinstance(finding, Ran) else seen.outputs
            yield finding
        for finding in check_original(subject, original, seen, progress) if original else ():
            yield finding
            if isinstance(finding, Matched) and subject.offers == "taps":
                for node in (x for x in subject.nodes if x.name in finding.errors and x.op_type):
                    error = finding.errors[node.name]
                    yield Checked(
                        NodeResult(name=node.name, op_type=node.op_type, status="ok", error=error)
                    )
        if self.faulty_levels:
            yield from check_levels(subject, self.faulty_levels, progress)


def run_audit(
    audit: Audit,
    gate: Gate,
    expected: Inputs | None = None,
    progress: Progress = lambda *_: None,
) -> AuditReport:
    with ExitStack() as stack:
        run = _Course(audit, audit.open(stack), expected)
        resources = stack.pop_all()

    def work() -> None:
        with resources:  # on the thread that uses them, which may outlast the time limit
            collect(run.check_all(progress), run.findings)

    deadline = None if gate.time_limit is None else gate.start + gate.time_limit
    try:
        has_finished = finishes_by(deadline, work, audit.cancel)
    except KeyboardInterrupt as interrupt:
        interrupt.report = run.report(gate, "it was interrupted")  # type: ignore[attr-defined]
        raise
    return run.report(gate, None if has_finished else f"its {gate.time_limit:g} s ran out")


class _Course:
    def __init__(self, audit: Audit, heading: Heading, expected: Inputs | None) -> None:
        self._audit, self._heading, self._labels = audit, heading, list(heading.input_sets)
        self.findings: list[Finding] = []
        self._provisional: list[Fault] = []
        self._saved: Sequence[Callable[[], Values]] = [dict] * len(self._labels)
        if expected is not None:
            self._saved = saved_outputs(audit.program(), expected, len(self._labels))
        # Outputs that a set has not yet been held to. Loading them all also checks them.
        self._waiting = [list(load()) for load in self._saved]

    def check_all(self, progress: Progress) -> Iterator[Finding]:
        for at, label in enumerate(self._heading.input_sets):
            for finding in self._audit.check(at, progress):
                end_if_abandoned()  # or a worker that was cancelled could pass for one that crashed
                if isinstance(finding, Begun):
                    self._labels.append(label := finding.label)
                elif isinstance(finding, Ran):
                    for compared in compare_saved(finding.outputs, self._saved[at]()):
                        yield compared
                        self._waiting[at].remove(compared.name)
                elif not isinstance(finding, Fault):
                    yield finding
                elif finding.is_provisional:
                    self._provisional.append(replace(finding, input_set=label))
                else:
                    yield replace(finding, input_set=label)
            self._provisional = []

    def report(self, gate: Gate, stop: str | None) -> AuditReport:
        found = [*self._audit.known(), *self.findings]
        found += [Compared(name, math.nan) for names in self._waiting for name in names]
        blamed = {x.culprit.nodes[0] for x in found if isinstance(x, Fault)}
        found += [x for x in self._provisional if x.culprit.nodes[0] not in blamed]
        found += [Stopped(stop)] if stop else []
        return decide(found, gate, **vars(self._heading) | {"input_sets": list(self._labels)})
