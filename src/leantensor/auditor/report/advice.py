"""What to do about each fault."""

import re

from leantensor.auditor.report.data import Culprit, ReportData

_REPORT = "report it to the runtime: --reproducers DIR writes the files."
# The first that fits counts. Each has the kinds that it is for, and words of the checks' messages.
_BY_SYMPTOM = [
    (
        "model conversion",
        r"^overflows|^infinity starts here in \w+16|^large values are cut short",
        "Its values do not fit the narrow type. Keep it in float32, with the nodes after it "
        "until the values are small again, and with no Cast between them.",
    ),
    (
        "model conversion",
        r"starts here: its constant",
        "A constant became infinite. Make it the type's largest finite value, or keep the node "
        "in float32.",
    ),
    (
        "model conversion",
        r"^(NaN|infinity) starts here",
        "Look for a division by zero or an infinity in its inputs, such as from a mask or from "
        "an epsilon that is too small for the type. Keeping it in float32 may be enough.",
    ),
    (
        "conversion",
        r"^its scale saturates",
        "The scale is too small for these values. Calibrate again on real inputs, or leave this "
        "tensor unquantised.",
    ),
    (
        "conversion",
        r"^its weight",
        "That weight is not the original's. Check that both models come from the same "
        "checkpoint, and convert again.",
    ),
    (
        "conversion",
        r"^is further off than its types explain",
        "Check its converted constants, such as scales, zero points or an epsilon, or leave it "
        "out of the conversion.",
    ),
    ("conversion", r"^the original's output", "Convert again, and keep that output."),
    (
        "model conversion",
        r"^it cannot run on these inputs",
        "Look for a size that the export fixed. Export again with that axis dynamic, or give "
        "inputs of the exported shape.",
    ),
    (
        "model conversion",
        r"^invalid",
        "The node breaks the ONNX specification. Mend its types or attributes, or export again.",
    ),
    (
        "model conversion",
        r"the model declares",
        "A declared shape or type is wrong. Correct it, or drop the model's value_info and infer "
        "shapes again.",
    ),
    (
        "op fusion",
        r"varies from run to run",
        f"This looks like a race between threads. Run on one (threads=1), and {_REPORT}",
    ),
    (
        "op",
        r"^only with the shapes|only as the model wires it",
        f"Try fixed input shapes or a lower optimisation level, and {_REPORT}",
    ),
    (
        "op fusion",
        r"crashes|hangs|^refused",
        f"Try another release of the runtime or another backend, and {_REPORT}",
    ),
    (
        "op",
        r"^it loses small values",
        f"Rewrite the model so that it does not magnify tiny results, or {_REPORT}",
    ),
]
_BY_KIND = {
    "op": f"Write the node with other operators, or {_REPORT}",
    "fusion": f"Make a tensor inside the group an output, which stops the fusion, and {_REPORT}",
    "precision": "Ask the backend for full precision, or accept the error.",
    "model": "The model itself is at fault here, on any runtime. Mend it, or export it again.",
    "conversion": "Compare its operator, attributes and constants with the original's, or leave "
    "it out of the conversion.",
    "export": "The exported graph is not what the module computes. Write that line with other "
    "operations, or try the other exporter, and report it to PyTorch.",
    "compile": "Keep that code eager with torch.compiler.disable, and report it to PyTorch.",
}
_BY_VERDICT = {
    "clean": "This holds for these inputs and this backend.",
    "faulty": "Each culprit is wrong on right inputs, so none is blamed for an earlier node's "
    "error. Start with the first. The repair command can mend many of them.",
    "unexplained": "Audit again with the backend's optimisations off.",
    "incomplete": "Unchecked does not mean right. The table of nodes gives the reasons.",
}


def for_culprit(culprit: Culprit) -> str:
    message = re.sub(r"(?<!\w)'[^']*'", "", culprit.message)  # a name may hold any word
    if culprit.safe_optimization_level and "varies" not in message:
        level = culprit.safe_optimization_level
        return f"Run with optimize={level}, the highest safe level, and {_REPORT}"
    for kinds, symptom, advice in _BY_SYMPTOM:
        if culprit.kind in kinds.split() and re.search(symptom, message):
            return advice
    return _BY_KIND.get(culprit.kind, "")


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
