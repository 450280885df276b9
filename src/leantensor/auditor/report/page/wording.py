"""What the page says about each verdict, and how it writes numbers."""

import math

from leantensor.auditor.report.data import ReportData

VERDICT_ADVICE = {
    "clean": "This holds for these inputs and this backend. Audit real inputs too, if you have "
    "not yet.",
    "faulty": "Each culprit is wrong on right inputs, so none is blamed for an earlier node's "
    "error. Start with the first.",
    "unexplained": "Look for where the accumulated error jumps, and audit again with the "
    "backend's optimisations off.",
    "incomplete": "Filter the nodes by “unchecked” to see why. Unchecked does not mean right.",
}
KIND_ADVICE = {
    "op": "Rewrite the node, or report it to the runtime: --reproducers DIR writes the files.",
    "precision": "Ask the backend for full precision, or accept the error.",
    "fusion": "Lower the optimisation level or rewrite the pattern, and report it to the "
    "runtime: --reproducers DIR writes the files.",
    "model": "The model itself is at fault here, on any runtime. Mend it, or export it again.",
    "conversion": "Check its weights, scales and attributes, or leave it out of the conversion.",
    "export": "The graph computes something else than the module. Rewrite that line, or try the "
    "other exporter.",
    "compile": "Rewrite that line or keep it out with torch.compiler.disable, and report it to "
    "PyTorch.",
}


def headline(report: ReportData) -> str:
    if report.verdict == "faulty":
        count, total = len(report.culprits), len(report.nodes)
        return f"{count:,} culprit{'s' * (count != 1)} among {total:,} node{'s' * (total != 1)}"
    if report.verdict == "unexplained":
        return "The whole model goes wrong, though each node is right on its own"
    if report.verdict == "clean":
        return "Every node is right to within rounding"
    if not report.ok:
        return "Nothing could be checked"
    return "No culprit, but not everything could be checked"


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.2g}".replace("e-0", "e-") if math.isfinite(value) else "∞"


def share(value: float | None) -> str:
    return "–" if value is None else f"{value:.0%}"


def tail(name: str, length: int) -> str:
    """Exporters put the telling part of a name last."""
    return name if len(name) <= length else "…" + name[1 - length :]
