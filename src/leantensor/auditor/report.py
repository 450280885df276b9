"""What an audit found."""

import os
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from leantensor.auditor.evidence import Evidence
from leantensor.files.writing import to_strict_json, write_text

FORMAT = 1
_MOST_RAISED = 10

Verdict = Literal["clean", "faulty", "unexplained", "incomplete"]


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """One finding.

    Attributes:
        nodes: The names of the nodes at fault, worst first.
        kind: "op", "precision", "fusion" or "conversion".
        op_types: Each node's operator.
        shapes: The first node's inputs and outputs.
        error: Its relative L2 error; infinite for a wrong shape or a stray NaN.
        message: What is wrong, in a sentence.
        optimization_level: For a fusion, the lowest level that shows it, if the backend has levels.
        reference_source: Whose implementation gave the expected value. "onnx.reference" has been
            wrong before, so check such a culprit against the specification.
        impact: The share of the final output's error that goes when the first node's region alone
            is exact, at most 1. None if it was not measured.
    """

    nodes: list[str]
    kind: str
    op_types: list[str]
    shapes: str
    error: float
    message: str
    optimization_level: str | None = None
    reference_source: str | None = None
    impact: float | None = None


@dataclass(frozen=True, kw_only=True)
class NodeResult:
    """One node's own result.

    Attributes:
        status: "ok", "faulty" or "unchecked".
        error: The relative L2 error on the reference's inputs.
        score: The largest error as a share of what rounding explains; above 1 is faulty.
        reason: Why the node is faulty or unchecked.
        accumulated_error: The relative L2 error when the backend runs on its own results.
        sources: The nodes whose results it reads.
        impact: As for a culprit; measured for the leading suspects only.
    """

    name: str
    op_type: str
    status: str
    shapes: str = ""
    error: float | None = None
    score: float | None = None
    reason: str | None = None
    accumulated_error: float | None = None
    reference_source: str | None = None
    sources: list[str] = field(default_factory=list)
    impact: float | None = None


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """One output of the untouched model.

    Attributes:
        status: "matches", "rounding" (off, but rounding explains it), "differs" or "unchecked".
        error: The relative L2 error against the reference.
        error_to_original: The same against the original model, if one was given.
    """

    name: str
    status: str
    error: float | None = None
    error_to_original: float | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What a narrower type costs in one region of a converted model. It is not a fault.

    Attributes:
        nodes: The region's nodes, the one that does its main work first.
        error: Its relative L2 error on the original's values.
        impact: As for a culprit; measured for the leading suspects only.
    """

    nodes: list[str]
    error: float
    impact: float | None = None


@dataclass(frozen=True, kw_only=True)
class ConversionResult:
    """How a converted model compares with its original.

    Attributes:
        matched: How many of its nodes lie in a region that was compared with the original.
        total: How many nodes it has.
        losses: The regions that lose accuracy, by impact where measured and then by error.
    """

    matched: int
    total: int
    losses: list[Loss] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """The result of `audit`.

    Attributes:
        verdict: "clean"; "faulty"; "unexplained" if an output is wrong and no node is to blame;
            or "incomplete" if there is no culprit but something went unchecked.
        culprits: The findings, worst first.
        nodes: Every node, in execution order.
        outputs: Every output of the untouched model.
        notes: What to know before trusting the verdict.
        input_sets: Where each set of inputs came from. `inputs` describes the first.
        conversion: The comparison with the original, if one was given.
    """

    verdict: Verdict
    culprits: list[Culprit]
    nodes: list[NodeResult] = field(repr=False)
    outputs: list[OutputResult] = field(repr=False)
    model: str
    original: str | None
    backend: str
    backend_version: str
    reference: str
    inputs: dict[str, str] = field(repr=False)
    generated_inputs: bool
    seed: int
    notes: list[str] = field(repr=False)
    input_sets: list[str] = field(repr=False)
    # One for each culprit, or None where too much would have had to be kept.
    _evidence: list[Evidence | None] = field(repr=False, compare=False)
    conversion: ConversionResult | None = field(default=None, repr=False)

    @property
    def unchecked(self) -> list[NodeResult]:
        """The nodes that could not be judged, each with its `reason`."""
        return [node for node in self.nodes if node.status == "unchecked"]

    @property
    def ok(self) -> bool:
        """Whether something was checked and nothing was found."""
        if self.verdict == "incomplete":
            return len(self.unchecked) < len(self.nodes)
        return self.verdict == "clean"

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as strict JSON, also written to `path` if one is given."""
        public = asdict(replace(self, _evidence=[]))
        del public["_evidence"]
        unchecked = [asdict(node) for node in self.unchecked]
        text = to_strict_json({"format": FORMAT, **public, "unchecked": unchecked})
        if path is not None:
            write_text(path, text)
        return text

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one page that works offline, also written to `path` if one is given."""
        from leantensor.auditor.page import render_page  # the page imports this module

        text = render_page(self)
        if path is not None:
            write_text(path, text)
        return text

    def _repr_html_(self) -> str:
        from leantensor.auditor.page import render_notebook

        return render_notebook(self)

    def raise_if_failed(self) -> None:
        """For test suites: raise AssertionError, with the verdict and the culprits, unless `ok`."""
        __tracebackhide__ = True
        if self.ok:
            return
        lines = [f"the audit of {self.model} on {self.backend} has the verdict {self.verdict!r}"]
        for culprit in self.culprits[:_MOST_RAISED]:
            others = f" and {len(culprit.nodes) - 1} more" if len(culprit.nodes) > 1 else ""
            where = f"{culprit.nodes[0]} ({culprit.op_types[0]}){others}"
            lines.append(f"{culprit.kind} at {where}: {culprit.message}")
        if hidden := self.culprits[_MOST_RAISED:]:
            lines.append(f"and {len(hidden)} more")
        if not self.culprits:
            failed = [x for x in self.outputs if x.reason][:_MOST_RAISED]
            lines += [f"output {x.name!r} ({x.status}): {x.reason}" for x in failed]
        raise AssertionError("\n  ".join(lines))
