"""What to do about each fault."""

from leantensor.auditor.report.data import Cause, Culprit, ReportData

_REPORT = "report it to the runtime: --reproducers DIR writes the files."
_ELSEWHERE = f"Try another release of the runtime or another backend, and {_REPORT}"
_BY_CAUSE: dict[Cause, str] = {
    "wrong_result": f"Write the node with other operators, or {_REPORT}",
    "race": f"This looks like a race between threads. Run on one (threads=1), and {_REPORT}",
    "crash": _ELSEWHERE,
    "refusal": _ELSEWHERE,
    "wiring": f"Try fixed input shapes or a lower optimisation level, and {_REPORT}",
    "small_values": f"Rewrite the model so that it does not magnify tiny results, or {_REPORT}",
    "fusion": f"Make a tensor inside the group an output, which stops the fusion, and {_REPORT}",
    "precision": "Ask the backend for full precision, or accept the error.",
    "overflow": "Its values do not fit the narrow type. Keep it in float32, with the nodes after "
    "it until the values are small again, and with no Cast between them.",
    "infinite_constant": "A constant became infinite. Make it the type's largest finite value, or "
    "keep the node in float32.",
    "not_finite": "Look for a division by zero or an infinity in its inputs, such as from a mask "
    "or from an epsilon that is too small for the type. Keeping it in float32 may be enough.",
    "cannot_run": "Look for a size that the export fixed. Export again with that axis dynamic, or "
    "give inputs of the exported shape.",
    "invalid": "The node breaks the ONNX specification. Mend its types or attributes, or export "
    "again.",
    "declaration": "A declared shape or type is wrong. Correct it, or drop the model's value_info "
    "and infer shapes again.",
    "code": "Compare its operator, attributes and constants with the original's.",
    "beyond_types": "Check its converted constants, such as scales, zero points or an epsilon, or "
    "leave it out of the conversion.",
    "saturation": "The scale is too small for these values. Calibrate again on real inputs, or "
    "leave this tensor unquantised.",
    "wiped_out": "Values of very different sizes share one scale. Leave this node unquantised, or "
    "give the small part an output of its own.",
    "missing_output": "Give that output too, or make the original leave it out.",
    "training_mode": "Call eval() on the module before you export or compare it.",
    "baked_value": "Keep that value in a tensor, with torch.where or torch.cond for a branch.",
    "weight": "That weight is not the original's. Check that both models come from the same "
    "checkpoint, and how the weight gets from one to the other.",
    "weight_transposed": "Transpose that weight where it is loaded, or where it is used.",
    "weight_permuted": "Check the order of heads, rows or channels where that weight is loaded.",
    "weight_misplaced": "Check the table that maps the original's names to these weights.",
    "weight_initial": "Check that the weight is loaded at all: load_state_dict(strict=False) "
    "passes over a name that does not match.",
    "gradient_cut": "Remove the detach(), no_grad() or requires_grad_(False) there, or wrap code "
    "that autograd cannot follow in a torch.autograd.Function.",
    "shared_memory": "Return a clone of that result from outside the compiled code, and report it "
    "to PyTorch.",
    "stale_value": "Pass that value as a tensor, or keep that code eager with "
    "torch.compiler.disable, and report it to PyTorch.",
    "failure": "Start from the error and the line that are given.",
}
_NAME_A_SETTING = ("race", "wiring", "fusion", "precision", "shared_memory", "stale_value")
_UNTRIED = "That has not been tried on this model."
_EXPORT = (
    "Write that line with other operations, or try the other exporter, and report it to PyTorch."
)
_COMPILE = "Keep that code eager with torch.compiler.disable, and report it to PyTorch."
_BY_KIND_AND_CAUSE = {
    ("export", "code"): f"The exported graph is not what the module computes. {_EXPORT}",
    ("export", "failure"): _EXPORT,
    ("compile", "wrong_result"): _COMPILE,
    ("compile", "failure"): _COMPILE,
    ("compile", "crash"): _COMPILE,
    ("port", "code"): "Compare the code at the two places.",
}
_BY_VERDICT = {
    "clean": "This holds for these inputs and this backend.",
    "faulty": "Each culprit is wrong on right inputs, so none is blamed for an earlier node's "
    "error. Start with the first. For an ONNX model, the repair command tries to mend them.",
    "unexplained": "Audit again with the backend's optimisations off, which has not been tried.",
    "incomplete": "Unchecked does not mean right. The table of nodes gives the reasons.",
}


def for_culprit(culprit: Culprit, is_right: bool) -> str:
    """`is_right` is of the whole model, at the safe level."""
    if (level := culprit.safe_optimization_level) and culprit.cause != "race":
        result = "the whole model was right" if is_right else "only other culprits remained"
        return f"Run with optimize={level}, the highest level at which {result}, and {_REPORT}"
    text = _BY_KIND_AND_CAUSE.get((culprit.kind, culprit.cause), _BY_CAUSE[culprit.cause])
    return f"{text} {_UNTRIED}" if culprit.cause in _NAME_A_SETTING or text == _COMPILE else text


def for_report(report: ReportData) -> str:
    if report.partial:
        return "These are only the findings so far. Give the audit more time, or smaller inputs."
    if report.verdict != "clean":
        return _BY_VERDICT[report.verdict]
    has_losses = bool(report.conversion and report.conversion.losses)
    return (
        _BY_VERDICT["clean"]
        + " What the narrower types cost is listed below, the costliest region first." * has_losses
        + " The inputs were generated, so audit real ones too." * report.generated_inputs
    )
