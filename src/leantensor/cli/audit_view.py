"""An audit's report on one screen."""

from collections import Counter
from collections.abc import Sequence

from leantensor.auditor.report import phrases
from leantensor.auditor.report.data import ConversionResult, Culprit, Loss, OutputResult, ReportData
from leantensor.cli.terminal import count_of, say, shorten

_MOST_CULPRITS = 4
_MOST_LISTED = 2
_MOST_OUTPUTS = 4
_MOST_LOSSES = 5


def show_report(report: ReportData) -> None:
    status = phrases.status(report).upper(), f"bold {phrases.tone(report)}"
    say(status, f": {phrases.headline(report)}")
    outputs = phrases.worst_first(report.outputs)
    for output in outputs[:_MOST_OUTPUTS]:
        _row("output", _describe_output(output))
    if rest := outputs[_MOST_OUTPUTS:]:
        _row("", f"and {count_of(len(rest), 'more output')}, none worse")
    for failure in report.failures[:_MOST_OUTPUTS]:
        _row("failed", shorten(failure, 240), "red")
    if others := report.failures[_MOST_OUTPUTS:]:
        _row("", f"and {len(others)} more; --json lists them all")
    for note in report.notes:
        _row("note", note, "yellow")
    advised = set[str]()
    for rank, culprit in enumerate(report.culprits[:_MOST_CULPRITS], start=1):
        _show_culprit(rank, culprit, report)
        if culprit.advice not in advised:
            say((f"    {culprit.advice}", "cyan"))
        advised.add(culprit.advice)
    if hidden := report.culprits[_MOST_CULPRITS:]:
        say(f"    and {len(hidden)} more; --json lists them all")
    say()
    _show_summary(report)


def _describe_output(output: OutputResult) -> str:
    errors = phrases.distances(output)
    text = ", ".join(f"{phrases.number(x)} against {source}" for source, x in errors.items())
    words = phrases.OUTPUT_STATUS.get(output.status)
    if phrases.REFERENCE in errors:
        text = f"error {text}" + f" ({words})" * bool(words)
    else:
        text = f"error {text}; " * bool(errors) + "unchecked"
    reason = f": {shorten(output.reason, 160)}" if output.reason else ""
    return f"{shorten(output.name, 40)}: {text}{reason}"


def _show_culprit(rank: int, culprit: Culprit, report: ReportData) -> None:
    common = Counter(culprit.op_types).most_common(4)
    operators = ", ".join(op if count == 1 else f"{count} {op}" for op, count in common)
    name = _first_of(culprit.nodes)
    say(f"{rank:>2}. ", (name, "bold"), f" ({shorten(operators, 60)})  ", (culprit.kind, "red"))
    places = [
        culprit.module and f"module {shorten(culprit.module, 70)}",
        culprit.source and f"at {culprit.source}",
        "" if culprit.kind == "port" else _in_the_original(culprit),
    ]
    if any(places):
        say("    " + ", ".join(filter(None, places)))
    if theirs := phrases.original_place(culprit):
        say(f"    in the original: {theirs}")
    say(("    " + shorten(culprit.shapes, 110), "dim"))
    figures = _figures(phrases.error_name(culprit, report), culprit)
    say(f"    {figures}: {shorten(culprit.message, 220)}")
    if culprit.reference_source == "onnx.reference":
        say(("    the expected value is onnx.reference's, which can be the one in error", "yellow"))


def _first_of(names: Sequence[str]) -> str:
    return shorten(names[0], 60) + f" and {len(names) - 1} more" * (len(names) > 1)


def _in_the_original(found: Culprit | Loss) -> str:
    names = phrases.other_names(found)
    return f"in the original: {_first_of(names)}" if names else ""


def _figures(name: str, found: Culprit | Loss) -> str:
    impact = "" if found.impact is None else f", impact {phrases.share(found.impact)}"
    return f"{name} {phrases.number(found.error)}{impact}"


def _show_conversion(conversion: ConversionResult, most_losses: int) -> None:
    _row("matched", f"{conversion.matched:,} of {conversion.total:,} nodes with the original")
    for loss in conversion.losses[:most_losses]:
        _row("region", ", ".join(filter(None, (_first_of(loss.nodes[:1]), _in_the_original(loss)))))
        text = _figures("conversion loss", loss)
        if (share := phrases.weight_share(loss)) is not None:
            text += f"; {phrases.share(share)} of the loss from weights"
            text += f", {phrases.share(1 - share)} from activations"
        _row("", f"  {text}")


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
    if report.evidence != "pieces":
        _row("evidence", phrases.EVIDENCE[report.evidence])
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


def _row(label: str, text: str, style: str = "") -> None:
    say((f"{label:<10}", "dim"), (text, style))
