"""All the checks of one subject, in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from leantensor.auditor.align.alignment import Alignment
from leantensor.auditor.checks.backend import Effort, check_backend
from leantensor.auditor.checks.levels import check_levels
from leantensor.auditor.checks.original import Behaviour, Counterpart, align_with, check_original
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
from leantensor.auditor.time_limit import Helpers
from leantensor.program.values import count_bytes

_LIGHT_BYTES = 2**27  # of weights and inputs; two walks of more would take much memory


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
        with Helpers(1, subject.cancel) as helpers:
            early = None
            # The alignment seldom needs the backend, so it uses the time spent waiting for that.
            if original and _suits_a_helper(subject) and _suits_a_helper(original.subject):
                early = helpers.start(align_with, subject, original, lambda *_: None)

            def aligned(counterpart: Counterpart) -> Alignment:
                if early is None:
                    return align_with(subject, counterpart, progress)
                progress("comparing with the original", 0, 1)
                return Helpers.wait(early)

            yield from self._of(subject, original, aligned, progress)

    def _of(
        self,
        subject: Subject,
        original: Counterpart | None,
        aligned: Callable[[Counterpart], Alignment],
        progress: Progress,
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
        compared = check_original(aligned(original), original, seen, progress) if original else ()
        for finding in compared:
            yield finding
            if isinstance(finding, Matched) and subject.offers == "taps":
                for node in (x for x in subject.nodes if x.name in finding.errors and x.op_type):
                    error = finding.errors[node.name]
                    yield Checked(
                        NodeResult(name=node.name, op_type=node.op_type, status="ok", error=error)
                    )
        if self.faulty_levels:
            yield from check_levels(subject, self.faulty_levels, progress)


def _suits_a_helper(subject: Subject) -> bool:
    """Whether it may be walked on another thread. PyTorch's modes belong to one."""
    return subject.width > 0 and count_bytes(list(subject.given.values())) < _LIGHT_BYTES
