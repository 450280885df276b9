"""What an audit found."""

import os
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from leantensor.auditor.evidence import Evidence
from leantensor.files.writing import to_strict_json, write_text

FORMAT = 1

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
    """

    nodes: list[str]
    kind: str
    op_types: list[str]
    shapes: str
    error: float
    message: str
    optimization_level: str | None = None
    reference_source: str | None = None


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
