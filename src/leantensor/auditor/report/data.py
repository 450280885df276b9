"""What an audit found."""

from dataclasses import dataclass, field
from typing import Literal

from leantensor.auditor.report.evidence import Evidence, FoundInputs

Verdict = Literal["clean", "faulty", "unexplained", "incomplete"]
Role = Literal["scores", "embeddings", "cache"]
Strength = Literal["outputs", "taps", "pieces"]
Cause = Literal[
    "wrong_result", "race", "crash", "refusal", "wiring", "small_values", "fusion", "precision",
    "overflow", "infinite_constant", "not_finite", "cannot_run", "invalid", "declaration",
    "code", "beyond_types", "saturation", "wiped_out", "missing_output",
    "training_mode", "baked_value", "swapped_inputs",
    "weight", "weight_transposed", "weight_permuted", "weight_misplaced", "weight_initial",
    "gradient_cut", "failure", "shared_memory", "stale_value", "inconsistent",
    "weight_missing", "setting", "tokenizer",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """One finding.

    Attributes:
        nodes: The names of the nodes at fault, worst first.
        kind: "op", "precision", "fusion", "conversion" or "model"; from PyTorch also "export",
            "compile" or "port".
        op_types: Each node's operator.
        shapes: The first node's inputs and outputs.
        error: Its relative L2 error; infinite for a wrong shape or a stray NaN.
        message: What is wrong, in a sentence.
        optimization_level: For a fusion, the lowest level that shows it, if the backend has levels.
        reference_source: Whose implementation gave the expected value. "onnx.reference" has been
            wrong before, so check such a culprit against the specification.
        impact: The share of the final output's error that goes when the first node's region alone
            is exact, or that remains when it is the only break, if that is more. At most 1, and
            None if it was not measured.
        span: For an overflow or a conversion, all nodes of the stretch that is affected.
        module: The PyTorch module of the first node, such as "encoder.layers.0", if the export
            recorded it.
        source: The line that made the first node, as "file:line", if the export recorded it.
        original_nodes: The original model's nodes that these stand for, the main one first.
        safe_optimization_level: The highest level at which no fusion spoils the whole model.
        advice: What to do about it.
        cause: What is wrong, as a word that a program can test. `docs/audit.md` lists them.
        original_module: As `module`, in the original.
        original_source: As `source`, in the original.
        position: For a language model, the first position whose logits it spoils, from 0.
        is_accepted: Whether the report given as `accept` has it too.
        stage: On a phone's runtime, what is at fault: "converter", "kernel" or "delegate".
        found_on: The set that `explore` made up, if the fault does not show on the audit's own.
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
    span: list[str] = field(default_factory=list)
    module: str | None = None
    source: str | None = None
    original_nodes: list[str] = field(default_factory=list)
    safe_optimization_level: str | None = None
    advice: str = ""
    cause: Cause = "wrong_result"
    original_module: str | None = None
    original_source: str | None = None
    is_accepted: bool = False
    position: int | None = None
    found_on: str | None = None
    stage: str | None = None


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
        original_nodes: The original model's nodes that it stands for, the main one first.
        module: As for a culprit.
        provider: Where it ran, such as "CUDA" or "CPU", if a device was asked for.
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
    original_nodes: list[str] = field(default_factory=list)
    module: str | None = None
    provider: str | None = None


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """One output of the untouched model.

    Attributes:
        status: "matches", "rounding" (off, but rounding explains it), "differs" or "unchecked".
        error: The relative L2 error against the reference.
        error_to_original: The same against the original model, if one was given.
        error_to_expected: The same against the saved output, if one was given.
        role: "scores", "embeddings" or "cache", as far as its name and its last node tell.
        samples: How many rows the figures below are taken over, in all sets of inputs. They are
            against the original; without one the expected outputs, and else the reference.
        agreement: For class scores, the share of the samples with the same top class.
        agreement_interval: The least and the largest share that fit those, with 95% confidence.
        cosine: For embeddings, the cosine of the worst sample.
        cosine_tail: With 95% confidence, at most this share of like samples is worse than that.
    """

    name: str
    status: str
    error: float | None = None
    error_to_original: float | None = None
    reason: str | None = None
    error_to_expected: float | None = None
    role: Role | None = None
    samples: int = 0
    agreement: float | None = None
    agreement_interval: list[float] | None = None
    cosine: float | None = None
    cosine_tail: float | None = None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What a narrower type costs in one region of a converted model. It is not a fault.

    Attributes:
        nodes: The region's nodes, the one that does its main work first.
        error: Its relative L2 error on the original's values.
        impact: As for a culprit; measured for the leading suspects only.
        original_nodes: The original model's nodes that it stands for, the main one first.
        weight_error: For a leading quantised region, its error when no activation is rounded.
        activation_error: How far rounding and clipping its activations then moves its result.
        kl: For a tensor of a GGUF file, an estimate of the KL that its type costs.
    """

    nodes: list[str]
    error: float
    impact: float | None = None
    original_nodes: list[str] = field(default_factory=list)
    weight_error: float | None = None
    activation_error: float | None = None
    kl: float | None = None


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
class PassageResult:
    """One prompt with its continuation, or one window of a text.

    Attributes:
        label: Its name among the sets of inputs.
        prompt: What was continued. For a text, this and the next four are None.
        text: What the model goes on with, always taking its top token.
        original_text: The same for the original.
        parts_at: How many tokens the two have in common before they part, if they do.
        margin: By how much the original prefers its token there to the model's, in nats.
        pieces: For each position that was scored, the token that comes next.
        kls: For each, KL(original ‖ model) in nats. Empty without an original.
    """

    label: str
    prompt: str | None = None
    text: str | None = None
    original_text: str | None = None
    parts_at: int | None = None
    margin: float | None = None
    pieces: list[str] = field(default_factory=list, repr=False)
    kls: list[float] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class LanguageResult:
    """How a language model predicts, over all positions that were scored.

    Figures that need an original are None without one. An interval is for 95% confidence.

    Attributes:
        tokens: How many positions there were.
        kl: The mean of KL(original ‖ model), in nats.
        agreement: The share of the positions with the same top token.
        text, original_text, parts_at, margin: Those of the first prompt, as in `PassageResult`.
        ways: The ways of feeding it the same tokens that were held to feeding them at once.
        self_kl: The largest KL between any of those and the tokens at once.
    """

    tokens: int
    kl: float | None = None
    kl_interval: list[float] | None = None
    worst_kl: float | None = None
    agreement: float | None = None
    agreement_interval: list[float] | None = None
    perplexity: float | None = None
    perplexity_interval: list[float] | None = None
    original_perplexity: float | None = None
    original_perplexity_interval: list[float] | None = None
    text: str | None = None
    original_text: str | None = None
    parts_at: int | None = None
    margin: float | None = None
    ways: list[str] = field(default_factory=list)
    self_kl: float | None = None
    passages: list[PassageResult] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class FailingSet:
    """Inputs that the search made up and shrank, on which something new goes wrong.

    Attributes:
        label: How they differ from the first set. It is the `found_on` of their culprits.
        file: Where they have been saved, if they have.
        replay: What to type to audit that file.
    """

    label: str
    file: str | None = None
    replay: str | None = None


@dataclass(frozen=True, kw_only=True)
class Exploration:
    """What the search for inputs covered.

    Attributes:
        sets: How each set that was audited differs from the first.
        replaces_first: Whether the model could not take the generated set, so that was left out.
        skipped: How many more were made up that the model itself cannot take.
        reasons: The commonest reasons for that.
        sizes: Those that each free axis has had.
        reached, unreached: The hard cases that the model's operators declare, as "operator: case".
    """

    sets: list[str]
    replaces_first: bool
    skipped: int
    reasons: list[str]
    sizes: dict[str, list[int]]
    reached: list[str]
    unreached: list[str]
    failing: list[FailingSet]


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """All that an audit found.

    Attributes:
        verdict: "clean"; "faulty"; "unexplained" if an output is wrong and no node is to blame;
            or "incomplete" if there is no culprit but something went unchecked.
        culprits: The findings, worst first.
        nodes: Every node, in execution order.
        outputs: Every output of the untouched model.
        notes: What to know before trusting the verdict.
        input_sets: Where each set of inputs came from. `inputs` describes the first.
        conversion: The comparison with the original, if one was given.
        failures: Why the audit fails its gate, whatever its verdict.
        partial: Whether the time limit or Ctrl-C cut the audit short. It is then never "clean".
        evidence: What the runtime let the audit see: "outputs", "taps" (inner tensors of a real
            run) or "pieces" (any part, on inputs of the audit's choice).
        metric: What the function given as `metric` returned on its worst set of inputs.
        deep_sets: With `deep`, the sets on which the nodes were audited.
        accepted: The earlier report whose culprits and unchecked nodes pass.
        language: The figures of a language model, if it was given prompts or a text.
        next_step: What to do now, in a sentence or two.
        command: What to type for that, if there is something.
        exploration: What `explore` covered, and the sets that it found.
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
    max_error: float | None = field(default=None, repr=False)
    strict: bool = field(default=False, repr=False)
    failures: list[str] = field(default_factory=list)
    partial: bool = False
    evidence: Strength = field(default="pieces", repr=False)
    min_agreement: float | None = field(default=None, repr=False)
    min_cosine: float | None = field(default=None, repr=False)
    max_kl: float | None = field(default=None, repr=False)
    language: LanguageResult | None = field(default=None, repr=False)
    metric: float | bool | None = field(default=None, repr=False)
    gate_on: list[str] | None = field(default=None, repr=False)
    deep_sets: list[str] | None = field(default=None, repr=False)
    accepted: str | None = field(default=None, repr=False)
    next_step: str = field(default="", repr=False)
    command: str | None = field(default=None, repr=False)
    exploration: Exploration | None = field(default=None, repr=False)
    _found_inputs: list[FoundInputs] = field(default_factory=list, repr=False, compare=False)
    _is_vacuous: bool = field(default=False, repr=False)

    @property
    def unchecked(self) -> list[NodeResult]:
        """The nodes that could not be judged, each with its `reason`."""
        return [node for node in self.nodes if node.status == "unchecked"]

    @property
    def ok(self) -> bool:
        """Whether something was checked and nothing new was found, and the gate was passed."""
        if self.culprits:
            return all(x.is_accepted for x in self.culprits) and not self.failures
        is_enough = self.verdict == "incomplete" and not self._is_empty
        return (self.verdict == "clean" or is_enough) and not self.failures

    @property
    def _counted(self) -> list[OutputResult]:
        if self.gate_on is not None:
            return [x for x in self.outputs if x.name in self.gate_on]
        return [x for x in self.outputs if not (self.language and x.role == "cache")]

    @property
    def _is_empty(self) -> bool:
        return len(self.unchecked) == len(self.nodes) or self._is_vacuous
