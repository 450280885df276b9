"""What a repair changed, what that costs, and what remains."""

from dataclasses import dataclass, field

from leantensor.auditor.report.audit_report import AuditReport


@dataclass(frozen=True)
class Change:
    """One remedy, and the nodes that it was applied to, by their names in the model given."""

    remedy: str
    nodes: list[str]


@dataclass(frozen=True, kw_only=True)
class Measures:
    """Of one model.

    Attributes:
        size: Of its files, in bytes.
        error: The worst output's relative L2 error, on the inputs that the search used.
        held_out_error: The same on the sets that were kept out of the search, if there were any.
        seconds: One run on the backend; None if that cannot run it.
        agreement, cosine: Those of the worst output that has one, on the search's inputs.
        held_out_agreement, held_out_cosine: The same on the other sets.
        kl, held_out_kl: For a language model, the mean KL(original ‖ model) in nats.
        metric: What the function given as `metric` returned on the search's worst set.
    """

    size: int
    error: float
    held_out_error: float | None = None
    seconds: float | None = None
    agreement: float | None = None
    cosine: float | None = None
    held_out_agreement: float | None = None
    held_out_cosine: float | None = None
    metric: float | bool | None = None
    kl: float | None = None
    held_out_kl: float | None = None


@dataclass(frozen=True, kw_only=True)
class Trade:
    """One model that the search measured, with figures as in `Measures`."""

    label: str
    size: int
    error: float
    is_chosen: bool = False
    seconds: float | None = None
    agreement: float | None = None
    cosine: float | None = None
    kl: float | None = None


@dataclass
class Log:
    """What the searches have to tell."""

    changes: list[Change] = field(default_factory=list)
    block_list: list[str] = field(default_factory=list)
    trade: list[Trade] = field(default_factory=list)
    remaining: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def record(self, remedy: str, *nodes: str) -> None:
        known = next((x for x in self.changes if x.remedy == remedy), None)
        if known:
            known.nodes.extend(x for x in nodes if x not in known.nodes)
        else:
            self.changes.append(Change(remedy, list(nodes)))


@dataclass(frozen=True, kw_only=True)
class RepairData:
    """All that a repair did.

    Attributes:
        ok: Whether the model that was written passes a fresh audit and `onnx.checker`.
        changes: The remedies that were applied.
        block_list: The original's nodes that another converter should leave in float32.
        before: The model that was given.
        after: The model that was written.
        trade: Size and time against error, for the models that the search measured.
        remaining: What is still wrong, and why it could not be mended.
        advice: Settings of the runtime that avoid a fault without any edit.
        notes: What to know before trusting the result.
        held_out: The sets of inputs that were kept out of the search.
        audit: The fresh audit of the model that was written.
        assumptions: What later inputs must be like, where the result does not hold for all.
        unconverted: The size and time of the original, or with `to` of the model given.
    """

    ok: bool
    model: str
    output: str
    original: str | None
    to: str | None
    max_error: float | None
    backend: str
    changes: list[Change]
    block_list: list[str] = field(repr=False)
    before: Measures
    after: Measures
    trade: list[Trade] = field(repr=False)
    remaining: list[str]
    advice: list[str]
    notes: list[str] = field(repr=False)
    held_out: str | None
    audit: AuditReport = field(repr=False)
    assumptions: list[str] = field(default_factory=list, repr=False)
    unconverted: Measures | None = field(default=None, repr=False)
    min_agreement: float | None = field(default=None, repr=False)
    min_cosine: float | None = field(default=None, repr=False)
    max_kl: float | None = field(default=None, repr=False)
    prefer: str = field(default="size", repr=False)
