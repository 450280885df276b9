"""What a diff found, and its JSON form."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from leantensor.comparison.summary import Summary
from leantensor.files.checkpoint import Checkpoint
from leantensor.kernels.summary import Rule

JSON_FORMAT = 1

# Worst first. "dtype" means that nothing else is known to differ.
Status: TypeAlias = Literal["values", "shape", "only_a", "only_b", "dtype", "not_compared", "same"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True)
class Description:
    """One side of a pair. Only a tensor has a shape, and only a plain value has a `value`."""

    name: str  # as it is written in the file
    position: int  # in the file's order, among the selected entries
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    value: str | None = None


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    a: Description | None
    b: Description | None
    summary: Summary | None = None
    rule: Rule | None = None  # None where values are compared by equality
    reason: str | None = None  # why values were not compared

    @property
    def shared_nans(self) -> int:
        """At least this many places hold NaN on both sides; exactly so if no NaN is mismatched."""
        summary = self.summary or Summary()
        return (summary.actual_nan + summary.expected_nan - summary.nan_mismatched) // 2

    @property
    def severity(self) -> tuple[float, ...]:
        """Sorts the worst first: a new NaN or infinity, then the relative L2 error."""
        summary = self.summary or Summary()
        broken = summary.nan_mismatched + summary.inf_mismatched
        error = summary.relative_l2 if self.status != "same" else 0
        return STATUSES.index(self.status), -bool(broken), -error, -summary.mismatched

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status,
            "a": self.a and vars(self.a),
            "b": self.b and vars(self.b),
            "reason": self.reason,
            "values": self.summary and self._statistics(self.summary),
        }

    def _statistics(self, summary: Summary) -> dict[str, Any]:
        counted = {
            "size": summary.size,
            "mismatched": summary.mismatched,
            "first_mismatch": summary.first_mismatch,
        }
        if self.rule is None:
            return counted
        max_abs, max_rel = summary.max_abs or (0.0, None), summary.max_rel or (0.0, None)
        return counted | {
            "rtol": self.rule.rtol,
            "atol": self.rule.atol,
            "max_abs_diff": max_abs[0],
            "max_abs_index": max_abs[1],
            "max_rel_diff": max_rel[0],
            "max_rel_index": max_rel[1],
            "relative_l2": summary.relative_l2,
            "cosine": summary.cosine,
            "nan_mismatched": summary.nan_mismatched,
            "inf_mismatched": summary.inf_mismatched,
            "a_nan": summary.actual_nan,
            "b_nan": summary.expected_nan,
            "a_inf": summary.actual_inf,
            "b_inf": summary.expected_inf,
        }


@dataclass(frozen=True)
class DiffReport:
    a: Checkpoint
    b: Checkpoint
    findings: list[Finding]  # in A's order, then what only B has
    suggested_prefixes: list[str]

    @property
    def verdict(self) -> Literal["same", "different", "incomplete"]:
        statuses = {finding.status for finding in self.findings}
        if statuses - {"same", "not_compared"}:
            return "different"
        return "incomplete" if "not_compared" in statuses else "same"

    @property
    def is_of_dumps(self) -> bool:
        return self.a.kinds is not None and self.b.kinds is not None

    @property
    def differing_metadata(self) -> list[str]:
        """Its keys. Only files of one format can be expected to agree, and dumps name a backend."""
        a, b = self.a.metadata, self.b.metadata
        if self.a.format != self.b.format or self.is_of_dumps:
            return []
        return [key for key in a | b if repr(a.get(key)) != repr(b.get(key))]

    @property
    def first_divergence(self) -> Finding | None:
        """The earliest tensor of two dumps that differs.

        Backends and globs differ in what they show, so a name on one side counts only if
        nothing else does.
        """
        if not self.is_of_dumps:
            return None
        differing = [x for x in self.findings if x.status not in ("same", "not_compared")]
        return next((x for x in differing if x.a and x.b), differing[0] if differing else None)

    def kind_of(self, finding: Finding) -> str | None:
        """The tensor's part in the run, if the files are dumps."""
        dump, side = (self.a, finding.a) if finding.a else (self.b, finding.b)
        return dump.kinds.get(side.name) if dump.kinds and side else None

    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: finding.severity)

    def to_dict(self) -> dict[str, Any]:
        counts = Counter(finding.status for finding in self.findings)
        document: dict[str, Any] = {
            "format": JSON_FORMAT,
            "verdict": self.verdict,
            "a": _source(self.a),
            "b": _source(self.b),
            "counts": {status: counts[status] for status in STATUSES},
            "suggested_prefixes": self.suggested_prefixes,
            "tensors": [finding.to_dict() for finding in self.worst_first()],
        }
        if self.is_of_dumps:
            first = self.first_divergence
            document["first_divergence"] = first and first.name
            document["tensors"] = [x.to_dict() | {"kind": self.kind_of(x)} for x in self.findings]
        return document


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    path = str(checkpoint.path)
    source = {"path": path, "format": checkpoint.format, "metadata": checkpoint.metadata}
    return source | {"skipped": checkpoint.skipped} if checkpoint.skipped else source
