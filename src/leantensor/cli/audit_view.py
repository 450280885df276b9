"""An audit's report on one screen."""

from collections import Counter

from leantensor.auditor.report.data import ConversionResult, Culprit, Loss, ReportData
from leantensor.cli.terminal import count_of, number, say, shorten

_MOST_CULPRITS = 4
_MOST_LISTED = 2
_MOST_LOSSES = 5
_COLOURS = {"clean": "green", "incomplete": "yellow", "faulty": "red", "unexplained": "red"}
_OUTPUT_WORDS = {
    "matches": "matches",
    "rounding": "is off by no more than rounding explains",
    "differs": "differs",
    "unchecked": "is unchecked",
}


def show_report(report: ReportData) -> None:
    for note in report.notes:
        say((note, "yellow"))
    say((report.verdict.upper(), f"bold {_COLOURS[report.verdict]}"), f": {_headline(report)}")
    for rank, culprit in enumerate(report.culprits[:_MOST_CULPRITS], start=1):
        _show_culprit(rank, culprit)
    if hidden := report.culprits[_MOST_CULPRITS:]:
        say(f"    and {len(hidden)} more; --json lists them all")
    say()
    _show_summary(report)


def _headline(report: ReportData) -> str:
    if report.verdict == "faulty":
        return count_of(len(report.culprits), "culprit")
    if report.verdict == "unexplained":
        return "the whole model goes wrong, though each node is right on its own"
    if report.verdict == "clean":
        return "every node is right to within rounding"
    if not report.ok:
        return "nothing could be checked"
    return "no culprit, but not everything could be checked"


def _show_culprit(rank: int, culprit: Culprit) -> None:
    name, operators = shorten(culprit.nodes[0], 56), culprit.op_types[0]
    if len(culprit.nodes) > 1:
        name += f" and {len(culprit.nodes) - 1} more"
        common = Counter(culprit.op_types).most_common(4)
        operators = ", ".join(op if count == 1 else f"{count} {op}" for op, count in common)
    say(f"{rank:>2}. ", (name, "bold"), f" ({shorten(operators, 60)})  ", (culprit.kind, "red"))
    say(("    " + shorten(culprit.shapes, 110), "dim"))
    say(f"    {_error_and_impact(culprit)}: {shorten(culprit.message, 220)}")
    if culprit.reference_source == "onnx.reference":
        say(("    the expected value is onnx.reference's, which can be the one in error", "yellow"))


def _error_and_impact(found: Culprit | Loss) -> str:
    impact = "" if found.impact is None else f", impact {round(100 * found.impact)}%"
    return f"error {number(found.error)}{impact}"


def _show_conversion(conversion: ConversionResult, most_losses: int) -> None:
    _row("matched", f"{conversion.matched:,} of {conversion.total:,} nodes with the original")
    for loss in conversion.losses[:most_losses]:
        _row("loss", f"{shorten(loss.nodes[0], 60)}: {_error_and_impact(loss)}")


def _show_summary(report: ReportData) -> None:
    statuses = Counter(node.status for node in report.nodes)
    against = "" if report.original is None else f", original {shorten(report.original, 40)}"
    _row("model", shorten(report.model, 60) + against)
    _row("backend", f"{report.backend} {report.backend_version}, reference {report.reference}")
    origin = f"generated with seed {report.seed}" if report.generated_inputs else "given"
    if len(report.input_sets) > 1:
        origin = f"{len(report.input_sets):,} sets, the first"
    listed = ", ".join(f"{name} {value}" for name, value in report.inputs.items())
    _row("inputs", f"{origin}: {shorten(listed, 120) or 'none'}")
    right, faulty, unchecked = statuses["ok"], statuses["faulty"], statuses["unchecked"]
    _row("nodes", f"{right:,} right, {faulty:,} faulty, {unchecked:,} unchecked")
    if report.conversion:
        _show_conversion(report.conversion, 0 if report.culprits else _MOST_LOSSES)
    reasons = Counter(node.reason for node in report.unchecked)
    for reason, count in reasons.most_common(_MOST_LISTED):
        node = next(node for node in report.unchecked if node.reason == reason)
        others = f" and {count - 1} more" if count > 1 else ""
        _row(
            "unchecked",
            f"{shorten(node.name, 40)} ({node.op_type}){others}: {shorten(str(reason), 160)}",
        )
    order = ("differs", "unchecked", "rounding", "matches")
    outputs = sorted(report.outputs, key=lambda x: (order.index(x.status), -(x.error or 0)))
    for output in outputs[:_MOST_LISTED]:
        text = f"{shorten(output.name, 40)} {_OUTPUT_WORDS[output.status]}"
        if output.error is not None:
            text += f" (error {number(output.error)})"
        if output.error_to_original is not None:
            text += f"; error against the original {number(output.error_to_original)}"
        _row("output", text + (f": {shorten(output.reason, 160)}" if output.reason else ""))
    if rest := outputs[_MOST_LISTED:]:
        _row("", f"and {count_of(len(rest), 'more output')}, none worse")


def _row(label: str, text: str) -> None:
    say((f"{label:<10}", "dim"), text)
