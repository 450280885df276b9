"""A repair's report on one screen."""

from leantensor.cli.terminal import count_of, number, say, shorten
from leantensor.repairer.report import phrases
from leantensor.repairer.report.data import RepairData, Trade

_MOST_TRADES = 8


def show_repair(report: RepairData) -> None:
    for note in report.notes:
        say((note, "yellow"))
    style = "bold green" if report.ok else "bold red"
    say((phrases.verdict(report).upper(), style), f": {phrases.headline(report)}")
    for text in report.remaining:
        _row("remains", shorten(text, 300))
    for change in report.changes:
        first = shorten(change.nodes[0], 48) if change.nodes else "the model"
        others = f" and {len(change.nodes) - 1} more" if len(change.nodes) > 1 else ""
        say(("changed   ", "dim"), (first + others, "bold"), f": {change.remedy}")
    for text in report.advice:
        _row("advice", text)
    for text in report.assumptions:
        _row("limit", text)
    say()
    if len(report.trade) > 1:
        for at, trade in enumerate(_worth_showing(report.trade)):
            figures = f"{phrases.size(trade.size):>11}  error {number(trade.error):<8}"
            _row("" if at else "trade", f"{figures} {trade.label}{'  <- chosen' * trade.is_chosen}")
    for name, before, after in phrases.costs(report):
        bound = f" (at most {report.max_error:g})" if name == "error" and report.max_error else ""
        _row(name, f"{before} -> {after}{bound}")
    audit = report.audit
    unchecked = f", {count_of(len(audit.unchecked), 'node')} unchecked" * bool(audit.unchecked)
    _row("audit", f"{audit.verdict} on {audit.backend} {audit.backend_version}{unchecked}")
    _row("wrote", report.output)


def _worth_showing(trade: list[Trade]) -> list[Trade]:
    """The worst, the chosen, and others spread between them."""
    ranked = sorted(trade, key=lambda x: -x.error)
    stride = -(-len(ranked) // _MOST_TRADES)
    return [x for at, x in enumerate(ranked) if x.is_chosen or not at % stride]


def _row(label: str, text: str) -> None:
    say((f"{label:<10}", "dim"), text)
