"""Audit the very file that is handed over."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.findings import Beside, Fault, Finding, Progress
from leantensor.program.nodes import Program


@dataclass
class Proof(Audit):
    """It may be run again on more sets of inputs, and then repeats none that showed no fault."""

    audit: Audit
    count: int | None = None  # of the sets of inputs; by default all
    _passed: dict[int, list[Finding]] = field(default_factory=dict)
    _glances: dict[int, Beside] = field(default_factory=dict)

    def open(self, stack: ExitStack) -> Heading:
        heading = self.audit.open(stack)
        heading.input_sets, heading.repair_call = heading.input_sets[: self.count], None
        return heading

    def glance(self, at: int) -> Beside:
        if at not in self._glances:
            self._glances[at] = self.audit.glance(at)
        return self._glances[at]

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        found: list[Finding] | None = []
        for finding in self._passed.get(at) or self.audit.check(at, progress):
            yield finding
            if found is None or isinstance(finding, Fault):
                found = None
            else:
                found.append(finding)
        self._passed[at] = found or []

    def program(self) -> Program:
        return self.audit.program()

    def known(self) -> Iterable[Finding]:
        return self.audit.known()

    def cancel(self) -> None:
        self.audit.cancel()
