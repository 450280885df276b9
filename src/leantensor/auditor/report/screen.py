"""An audit's report on one screen: in the terminal, as a string and in an assertion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from leantensor.auditor.report import exploration, language, phrases
from leantensor.auditor.report.data import (
    ConversionResult,
    Culprit,
    LanguageResult,
    Loss,
    OutputResult,
    ReportData,
)
from leantensor.program.plain_text import Piece, count_of, printable, shorten

Line: TypeAlias = Sequence[Piece]

_MOST_GROUPS = 4
_MOST_LISTED = 2
_MOST_OUTPUTS = 4
_MOST_LOSSES = 5


def lines_of(report: ReportData) -> Iterator[Line]:
    status = phrases.status(report).upper(), f"bold {phrases.tone(report)}"
    yield status, f": {phrases.headline(report)}"
    yield from _language(report.language) if report.language else ()
    yield from _outputs(report)
    for failure in report.failures[:_MOST_OUTPUTS]:
        yield row("failed", shorten(failure, 240), "red")
    if others := report.failures[_MOST_OUTPUTS:]:
        yield row("", f"and {len(others)} more; --json lists them all")
    yield from (row("note", note, "yellow") for note in report.notes)
    advised, groups = set[str](), phrases.groups(report.culprits)
    for (rank, culprit), *alike in groups[:_MOST_GROUPS]:
        yield from _culprit(rank, culprit, report)
        if alike:
            names = ", ".join(shorten(x.nodes[0], 60) for _, x in alike[:_MOST_LISTED])
            rest = ", ..." * (len(alike) > _MOST_LISTED)
            yield (f"    and {len(alike)} more with the same cause: {names}{rest}",)
        if culprit.advice not in advised:
            yield ((f"    {culprit.advice}", "cyan"),)
        advised.add(culprit.advice)
    if hidden := sum(map(len, groups[_MOST_GROUPS:])):
        yield (f"    and {hidden} more; --json lists them all",)
    yield ()
    yield from _summary(report)
    if start := phrases.start(report):
        yield row("starts at", shorten(start, 240))
    yield row(
        "next", "Follow the advice above." if report.next_step in advised else report.next_step
    )
    if report.command:
        yield row("", report.command, "bold")


def as_text(lines: Iterable[Line]) -> str:
    plain = ("".join(x if isinstance(x, str) else x[0] for x in line) for line in lines)
    return "\n".join(map(printable, plain))


def row(label: str, text: str, style: str = "") -> Line:
    return (f"{label:<9} ", "dim"), (text, style)


def _language(found: LanguageResult) -> Iterator[Line]:
    yield from (row(name, text) for name, text in language.figures(found))
    for passage in [x for x in found.passages if x.text is not None][:_MOST_LISTED]:
        yield row("writes", repr(shorten(passage.text or "", 240)))
        if passage.parts_at is not None:
            yield row("original", repr(shorten(passage.original_text or "", 240)))
        yield from (row("", x) for x in [language.parting(passage)] if x)


def _outputs(report: ReportData) -> Iterator[Line]:
    outputs = phrases.worst_first(report)
    first_cache = next((at for at, x in enumerate(outputs) if x.role == "cache"), len(outputs))
    is_shown = not first_cache or any(x.status == "differs" for x in outputs[first_cache:])
    shown = outputs[: min(_MOST_OUTPUTS, max(first_cache + is_shown, len(report.gate_on or ())))]
    for output in shown:
        yield row("output", _describe_output(output))
        figures = {"agreement": phrases.agreement(output), "worst cosine": phrases.cosine(output)}
        is_wanted = output.role or report.min_agreement is not None or report.min_cosine is not None
        if is_wanted and not (report.language and output.role == "scores"):
            yield from (row("", f"{name} {x}") for name, x in figures.items() if x)
    if rest := outputs[len(shown) :]:
        noun = "cache output" if rest[0].role == "cache" and not report.gate_on else "output"
        are_alike = not report.gate_on and (shown[-1].role == "cache") == (rest[-1].role == "cache")
        yield row("", f"and {count_of(len(rest), f'more {noun}')}" + ", none worse" * are_alike)
    if report.metric is not None:
        value = report.metric if isinstance(report.metric, bool) else phrases.number(report.metric)
        yield row("metric", f"{value}")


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


def _culprit(rank: int, culprit: Culprit, report: ReportData) -> Iterator[Line]:
    name, operators = _first_of(culprit.nodes), shorten(phrases.operators(culprit.op_types), 60)
    kind = (f"{culprit.kind}, accepted", "yellow") if culprit.is_accepted else (culprit.kind, "red")
    yield f"{rank:>2}. ", (name, "bold"), f" ({operators})  ", kind
    places = [
        culprit.module and f"module {shorten(culprit.module, 70)}",
        culprit.source and f"at {culprit.source}",
        "" if culprit.kind == "port" else _in_the_original(culprit),
    ]
    if any(places):
        yield ("    " + ", ".join(filter(None, places)),)
    if theirs := phrases.original_place(culprit):
        yield (f"    in the original: {theirs}",)
    if culprit.shapes:
        yield (("    " + shorten(culprit.shapes, 110), "dim"),)
    figures = _figures(phrases.error_name(culprit, report), culprit)
    yield (f"    {figures}: {shorten(culprit.message, 320)}",)
    if origin := exploration.origin(culprit, report):
        yield (f"    {shorten(origin, 240)}",)
    if culprit.reference_source == "onnx.reference":
        yield (
            ("    the expected value is onnx.reference's, which can be the one in error", "yellow"),
        )


def _first_of(names: Sequence[str]) -> str:
    return shorten(names[0], 60) + f" and {len(names) - 1} more" * (len(names) > 1)


def _in_the_original(found: Culprit | Loss) -> str:
    names = phrases.other_names(found)
    return f"in the original: {_first_of(names)}" if names else ""


def _figures(name: str, found: Culprit | Loss) -> str:
    impact = "" if found.impact is None else f", impact {phrases.share(found.impact)}"
    return f"{name} {phrases.number(found.error)}{impact}"


def _conversion(conversion: ConversionResult, most_losses: int) -> Iterator[Line]:
    yield row("matched", f"{conversion.matched:,} of {conversion.total:,} nodes with the original")
    for loss in conversion.losses[:most_losses]:
        yield row(
            "layer", ", ".join(filter(None, (_first_of(loss.nodes[:1]), _in_the_original(loss))))
        )
        text = _figures("conversion loss", loss)
        text += f", a KL of about {phrases.number(loss.kl)}" * (loss.kl is not None)
        if (share := phrases.weight_share(loss)) is not None:
            text += f"; {phrases.share(share)} of the loss from weights"
            text += f", {phrases.share(1 - share)} from activations"
        yield row("", f"  {text}")
    if most_losses and len(conversion.losses) > most_losses:
        count = len(conversion.losses)
        yield row(
            "", f"those are {most_losses} of {count:,} narrowed layers; --json lists them all"
        )


def _summary(report: ReportData) -> Iterator[Line]:
    statuses = Counter(node.status for node in report.nodes)
    against = "" if report.original is None else f", original {shorten(report.original, 40)}"
    yield row("model", shorten(report.model, 60) + against)
    yield row("backend", f"{report.backend} {report.backend_version}, reference {report.reference}")
    origin = f"generated with seed {report.seed}" if report.generated_inputs else "given"
    if len(report.input_sets) > 1:
        origin = f"{len(report.input_sets):,} sets, the first"
    listed = ", ".join(f"{name} {value}" for name, value in report.inputs.items())
    yield row("inputs", f"{origin}: {shorten(listed, 120) or 'none'}")
    if found := report.exploration:
        for at, text in enumerate(exploration.coverage(found)):
            yield row("" if at else "explored", shorten(text, 240))
        for x in (x for x in found.failing if x.file):
            yield row("saved", f"{x.file}, with {shorten(x.label, 120)}")
            yield from [row("", x.replay or "")] * (x.replay not in (None, report.command))
    if report.evidence != "pieces":
        yield row("evidence", phrases.EVIDENCE[report.evidence])
    right, faulty, unchecked = statuses["ok"], statuses["faulty"], statuses["unchecked"]
    yield row("nodes", f"{right:,} right, {faulty:,} faulty, {unchecked:,} unchecked")
    if report.conversion:
        yield from _conversion(report.conversion, 0 if report.culprits else _MOST_LOSSES)
    reasons = Counter(node.reason for node in report.unchecked)
    for reason, count in reasons.most_common(_MOST_LISTED):
        node = next(node for node in report.unchecked if node.reason == reason)
        others = f" and {count - 1} more" if count > 1 else ""
        yield row(
            "unchecked",
            f"{shorten(node.name, 40)} ({node.op_type}){others}: {shorten(str(reason), 160)}",
        )
