"""The words and numbers that the terminal and the page share, so that each figure has one name."""

import math

from leantensor.auditor.report.data import Culprit, Loss, OutputResult, ReportData

REFERENCE = "the reference"
SOURCES = "the expected outputs", "the original", REFERENCE
OUTPUT_STATUS = {"rounding": "rounding", "differs": "beyond rounding", "unchecked": "unchecked"}
EVIDENCE = {
    "outputs": "the outputs alone",
    "taps": "the inner tensors of a real run",
    "pieces": "parts of the model, run on inputs of the audit's choice",
}
FAR = 0.01  # an output's error from here on is in the headline


def distances(output: OutputResult) -> dict[str, float]:
    """Its error against each thing that it was compared with."""
    errors = output.error_to_expected, output.error_to_original, output.error
    named = zip(SOURCES, errors, strict=True)
    return {name: x for name, x in named if x is not None and not math.isnan(x)}


def worst_first(outputs: list[OutputResult]) -> list[OutputResult]:
    def badness(output: OutputResult) -> tuple[bool, float]:
        return output.status == "differs", max(distances(output).values(), default=math.inf)

    return sorted(outputs, key=badness, reverse=True)


def status(report: ReportData) -> str:
    """The verdict, unless it would hide that the gate failed or that the audit stopped early."""
    word = "failed" if report.failures and not report.culprits else report.verdict
    return f"{word}, partial" if report.partial else word


def tone(report: ReportData) -> str:
    if report.failures or report.verdict in ("faulty", "unexplained"):
        return "red"
    return "green" if report.verdict == "clean" and not _far_output(report) else "yellow"


def headline(report: ReportData) -> str:
    far = _far_output(report)
    if report.verdict == "faulty":
        found = f"{len(report.culprits):,} culprit{'s' * (len(report.culprits) != 1)}"
        return f"{found}; {far}" if far else found
    if report.partial:
        found = "no culprit so far"
    elif report.verdict == "unexplained":
        found = "the whole model goes wrong, though each node is right on its own"
    elif report.verdict == "incomplete" and report._is_empty:
        found = "nothing could be checked"
    elif report.verdict == "incomplete":
        found = "no culprit, but not everything could be checked"
    elif far or report.failures:
        found = "no single node is at fault"
    else:
        found = "every node is right to within rounding"
    return f"{far}; {found}" if far else found


def _far_output(report: ReportData) -> str | None:
    errors = [
        (x, output.name, to) for output in report.outputs for to, x in distances(output).items()
    ]
    error, name, source = max(errors, key=lambda x: x[0], default=(0.0, "", ""))
    if error < FAR:
        return None
    far = f"{error:.0%} off" if error < 10 else "nowhere near"
    return f"output {tail(name, 40)} is {far} {source}"


def error_name(culprit: Culprit, report: ReportData) -> str:
    """A group's error is not that of any of its nodes."""
    is_local = any(x.name == culprit.nodes[0] and x.error == culprit.error for x in report.nodes)
    return "local error" if is_local else "error"


def other_names(found: Culprit | Loss) -> list[str]:
    """The original's names, unless they say nothing new."""
    return [] if set(found.original_nodes) <= set(found.nodes[:1]) else found.original_nodes


def original_place(culprit: Culprit) -> str:
    """The original's module and line, unless they are the culprit's own."""
    module, source = culprit.original_module, culprit.original_source
    if (module, source) == (culprit.module, culprit.source) and culprit.kind != "port":
        return ""
    return ", ".join(filter(None, (module and f"module {module}", source and f"at {source}")))


def weight_share(loss: Loss) -> float | None:
    """Errors that are independent add up in their squares."""
    if loss.weight_error is None or loss.activation_error is None:
        return None
    both = math.hypot(loss.weight_error, loss.activation_error)
    return round((loss.weight_error / both) ** 2, 2) if both else None


def number(value: float | None) -> str:
    """As `formatNumber` in the page's script."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "inf"
    digits, _, exponent = f"{value:.1e}".partition("e")
    if -3 <= int(exponent) < 3:
        return f"{float(f'{value:.1e}'):g}"
    return f"{float(digits):g}e{int(exponent)}"


def share(value: float | None) -> str:
    return "–" if value is None else f"{round(100 * value)}%"


def tail(name: str, length: int) -> str:
    """Exporters put the telling part of a name last."""
    return name if len(name) <= length else "…" + name[1 - length :]
