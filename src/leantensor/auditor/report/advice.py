"""What to do about each fault."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from leantensor.auditor.report import phrases
from leantensor.auditor.report.data import Cause, Culprit, ReportData

# Words the repair of the audited model, with these further arguments.
RepairCall: TypeAlias = Callable[[Mapping[str, object]], str]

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
    "swapped_inputs": "Give input_names in the order of forward()'s parameters, which is the "
    "order in which the exporter applies them, and export again.",
    "baked_value": "Keep that value in a tensor, with torch.where or torch.cond for a branch.",
    "weight": "That weight is not the original's. Check that both models come from the same "
    "checkpoint, and how the weight gets from one to the other.",
    "weight_transposed": "Transpose that weight where it is loaded, or where it is used.",
    "weight_permuted": "Check the order of heads, rows or channels where that weight is loaded.",
    "weight_misplaced": "Check the table that maps the original's names to these weights.",
    "weight_initial": "Check that the weight is loaded at all: load_state_dict(strict=False) "
    "passes over a name that does not match.",
    "weight_missing": "Convert again with a converter that knows this weight.",
    "setting": "Convert again from the original's config, or set that key.",
    "tokenizer": "Convert again with the original's tokenizer files, and with a converter that "
    "knows them.",
    "gradient_cut": "Remove the detach(), no_grad() or requires_grad_(False) there, or wrap code "
    "that autograd cannot follow in a torch.autograd.Function.",
    "shared_memory": "Return a clone of that result from outside the compiled code, and report it "
    "to PyTorch.",
    "stale_value": "Pass that value as a tensor, or keep that code eager with "
    "torch.compiler.disable, and report it to PyTorch.",
    "inconsistent": "Look at how that node joins the cache, or counts positions and padding. An "
    "export that was traced at one length often keeps that length.",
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
_INTEGER_PRODUCT = re.compile(
    r"MatMulInteger|QLinear(Conv|MatMul)|QGemm|DynamicQuantizeMatMul"
    r"|DequantizeLinear.* (Conv|MatMul|Gemm)\b"
)
_SATURATES = (
    "On x86 processors without VNNI, products of uint8 and int8 saturate. If this is one, quantise "
    "with reduce_range=True, which has not been tried, or let repair make the weights unsigned."
)
_BEYOND_REPAIR = (
    "cannot_run",
    "missing_output",
    "declaration",
    "precision",
    "failure",
    "inconsistent",
)
_NOT_RUN = "It has not been run, and audits its own result."


def for_culprit(culprit: Culprit, is_right: bool) -> str:
    """`is_right` is of the whole model, at the safe level."""
    if culprit.advice:
        return culprit.advice
    may_saturate = culprit.cause in ("wrong_result", "fusion") and culprit.kind in ("op", "fusion")
    first = f"{_SATURATES} " * bool(
        may_saturate and _INTEGER_PRODUCT.search(" ".join(culprit.op_types))
    )
    if (level := culprit.safe_optimization_level) and culprit.cause != "race":
        result = "the whole model was right" if is_right else "only other culprits remained"
        return (
            f"{first}Run with optimize={level}, the highest level at which {result}, and {_REPORT}"
        )
    text = _BY_KIND_AND_CAUSE.get((culprit.kind, culprit.cause), _BY_CAUSE[culprit.cause])
    return first + text + f" {_UNTRIED}" * (culprit.cause in _NAME_A_SETTING or text == _COMPILE)


def next_step(
    report: ReportData, limits: Mapping[str, float], repair: RepairCall | None
) -> tuple[str, str | None]:
    """In words, and as something to type."""
    more: dict[str, object] = {**limits, **({"gate_on": report.gate_on} if report.gate_on else {})}
    if culprits := [x for x in report.culprits if not x.is_accepted]:
        if all(x.found_on for x in culprits):
            return "Only inputs that the search made up show this. save_inputs() keeps them.", None
        if repair and any(x.cause not in _BEYOND_REPAIR for x in culprits):
            return f"This command tries to mend the model. {_NOT_RUN}", repair(more)
        return culprits[0].advice, None
    if report.partial:
        fewer = (
            "--deep 1" if len(report.input_sets) > 1 and not report.deep_sets else "smaller inputs"
        )
        return f"These are only the findings so far. Give the audit more time, or {fewer}.", None
    if report.verdict == "unexplained":
        return "Audit again with the backend's optimisations off, which has not been tried.", None
    if report.conversion and report.conversion.losses and (report.failures or not limits):
        if repair and (report.failures or phrases.far_output(report)):
            text = f"If that is too much, this command trades size for accuracy. {_NOT_RUN}"
            return text, repair(more if limits else more | _tighter_limit(report))
        if report.failures or phrases.far_output(report):
            return "If that is too much, keep the costliest layers in a wider type.", None
    if report.failures:
        return "Mend what the gate names, or widen the gate if the difference is intended.", None
    if report.verdict == "incomplete":
        return "Unchecked does not mean right. --strict fails an audit like this one.", None
    if phrases.far_output(report) and not limits:
        flag = "--max-kl" if report.language else "--max-error"
        return f"Decide whether your task can bear that, and gate on it with {flag}.", None
    if report.language and report.original is None:
        return "It was held only to itself. Give --original for the KL and the agreement.", None
    if report.generated_inputs and not report.exploration:
        return (
            "That was one generated set of inputs, which misses many faults. --explore 60 searches "
            "for hard ones. Audit real ones too, with --inputs."
        ), None
    if report.generated_inputs:
        return "The inputs were generated, so audit real ones too, with --inputs.", None
    return "Nothing to mend. This holds for these inputs and this backend.", None


def _tighter_limit(report: ReportData) -> dict[str, float]:
    """One that halves what is lost now, in the measure that suits the outputs."""
    if report.language and report.language.kl:
        return {"max_kl": float(f"{report.language.kl / 2:.2g}")}
    outputs = phrases.chief_outputs(report)
    scored = [x.agreement for x in outputs if x.role == "scores" and x.agreement is not None]
    if scored and min(scored) < 1:
        return {"min_agreement": round((1 + min(scored)) / 2, 3 if min(scored) > 0.98 else 2)}
    worst = max(x.error_to_original or 0 for x in report._counted)
    return {"max_error": float(f"{min(worst / 2, 0.5):.1g}")}
