"""Whether the converter, a kernel or the delegate is at fault, and what to do about that."""

from collections.abc import Callable
from dataclasses import replace

from leantensor.auditor.findings import Fault
from leantensor.auditor.numerics.envelope import THOROUGH, Leeway, judge_outputs
from leantensor.backends.phone import Kernels
from leantensor.program.errors import BackendError
from leantensor.torch.audits.phones.subject import PhoneScript, PhoneSubject

_NAMES = {"converter": "the converter", "kernel": "a kernel", "delegate": "the XNNPACK delegate"}
_REWRITE = "Write that line with other operations"
_REPORT = "report it to the vendor: --reproducers DIR writes a script."


def with_stage(fault: Fault, stage: str, is_right_without: bool = False) -> Fault:
    """`is_right_without` is of the whole model, with no delegate."""
    advice = f"{_REWRITE}, and {_REPORT}"
    if stage == "delegate":
        tried = "the whole model was right" if is_right_without else "these nodes were right"
        advice = f"Without XNNPACK {tried}. Leave it off, or {_REWRITE.lower()}, and {_REPORT}"
    culprit = replace(
        fault.culprit,
        stage=stage,
        kind="export" if stage == "converter" else fault.culprit.kind,
        message=f"the fault enters in {_NAMES[stage]}: {fault.culprit.message}",
        advice=advice,
    )
    return replace(fault, culprit=culprit)


def staged(fault: Fault, is_right_without: Callable[[], bool]) -> Fault:
    """By the first of three runs of its piece that goes wrong. Each adds one stage."""
    evidence = fault.evidence
    if not isinstance(evidence, PhoneScript) or not isinstance(evidence.piece, PhoneSubject):
        return fault
    piece, expected = evidence.piece, evidence.expected

    def is_wrong(kernels: Kernels) -> bool:
        try:
            (got,) = replace(piece, kernels=kernels).run()
        except BackendError:
            return evidence.got is None
        outcomes = judge_outputs(piece, got, expected, Leeway(has_open_values=True), THOROUGH)
        return any(x.status == "differs" for x in outcomes.values())

    if piece.kernels == "xnnpack" and not is_wrong("plain"):
        return with_stage(fault, "delegate", is_right_without())
    return with_stage(fault, "converter" if is_wrong("reference") else "kernel")
