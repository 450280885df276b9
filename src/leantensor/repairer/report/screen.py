"""A repair's report on one screen."""

from collections.abc import Iterator

from leantensor.auditor.report.screen import Line, row
from leantensor.program.plain_text import count_of, shorten
from leantensor.repairer.report import phrases
from leantensor.repairer.report.data import RepairData, Trade

_MOST_TRADES = 8


def lines_of(report: RepairData) -> Iterator[Line]:
    for note in report.notes:
        yield ((note, "yellow"),)
    style = "bold green" if report.ok else "bold red"
    yield (phrases.verdict(report).upper(), style), f": {phrases.headline(report)}"
    for text in report.remaining:
        yield row("remains", shorten(text, 300))
    for change in report.changes:
        first = shorten(change.nodes[0], 48) if change.nodes else "the model"
        others = f" and {len(change.nodes) - 1} more" if len(change.nodes) > 1 else ""
        yield ("changed   ", "dim"), (first + others, "bold"), f": {change.remedy}"
    for text in report.advice:
        yield row("advice", text)
    for text in report.assumptions:
        yield row("limit", text)
    yield ()
    if len(report.trade) > 1:
        for at, trade in enumerate(_worth_showing(report.trade)):
            figures = f"{phrases.size(trade.size):>11} {phrases.seconds(trade.seconds):>8} "
            figures += "".join(f" {name} {x:<7}" for name, x in phrases.figures(trade).items())
            yield row(
                "" if at else "trade", f"{figures} {trade.label}{'  <- chosen' * trade.is_chosen}"
            )
    for name, before, after, aside in phrases.costs(report):
        yield row(name, f"{before} -> {after}" + f" ({aside})" * bool(aside))
    audit = report.audit
    unchecked = f", {count_of(len(audit.unchecked), 'node')} unchecked" * bool(audit.unchecked)
    yield row("audit", f"{audit.verdict} on {audit.backend} {audit.backend_version}{unchecked}")
    yield row("wrote", report.output)
    yield row("next", phrases.next_step(report))


def _worth_showing(trade: list[Trade]) -> list[Trade]:
    """The worst, the chosen, and others spread between them."""
    ranked = sorted(trade, key=lambda x: -x.error)
    stride = -(-len(ranked) // _MOST_TRADES)
    return [x for at, x in enumerate(ranked) if x.is_chosen or not at % stride]
