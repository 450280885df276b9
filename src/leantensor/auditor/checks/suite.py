"""All the checks of one subject, in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from leantensor.auditor.checks.backend import Effort, check_backend
from leantensor.auditor.checks.levels import check_levels
from leantensor.auditor.checks.original import Behaviour, Counterpart, check_original
from leantensor.auditor.checks.outputs import REPEAT_SECONDS
from leantensor.auditor.findings import (
    Checked,
    Fault,
    Finding,
    Listed,
    Matched,
    OverNan,
    Progress,
    Ran,
)
from leantensor.auditor.report.data import NodeResult
from leantensor.auditor.subject import Subject


@dataclass
class Checks:
    """Those of a subject, which remember what earlier sets of inputs have shown."""

    faulty_levels: set[str] = field(default_factory=set)
    ranked: set[str] = field(default_factory=set)  # the nodes whose impact has been measured
    effort: Effort = field(default_factory=Effort)

    @classmethod
    def brief(cls, known: Iterable[str]) -> "Checks":
        """For a set that the search has made up, whose losses nobody reads."""
        return cls(effort=Effort(REPEAT_SECONDS / 12, frozenset(known), False, False))

    def of(
        self, subject: Subject, original: Counterpart | None, progress: Progress
    ) -> Iterator[Finding]:
        seen = Behaviour(ranked=self.ranked, ranks_losses=self.effort.ranks_losses)
        yield Listed(subject.nodes, subject.outputs)
        for finding in check_backend(subject, progress, self.effort):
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
