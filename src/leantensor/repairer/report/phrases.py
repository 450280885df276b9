"""What the terminal and the page both say."""

from collections.abc import Iterator

from leantensor.auditor.report.phrases import number
from leantensor.repairer.report.data import RepairData


def verdict(report: RepairData) -> str:
    if not report.ok:
        return "not mended"
    return "converted" if report.to else "mended" if report.changes else "unchanged"


def headline(report: RepairData) -> str:
    if not report.ok:
        return "the best model found was written, and it does not pass"
    if report.changes or report.to:
        return "the new model passes a fresh audit"
    return "the model passes its audit as it is"


def size(count: int, decimals: int = 1) -> str:
    unit, name = next(
        x for x in ((2**20, "MiB"), (2**10, "KiB"), (1, "bytes")) if count >= x[0] or x[0] == 1
    )
    return f"{count / unit:,.{decimals * (unit > 1)}f} {name}"


def costs(report: RepairData) -> Iterator[tuple[str, str, str]]:
    """Each measure's name, and its value before and after."""
    before, after = report.before, report.after
    yield "error", number(before.error), number(after.error)
    if report.held_out is not None:
        yield "held out", number(before.held_out_error), number(after.held_out_error)
    yield "size", size(before.size), f"{size(after.size)} ({after.size / before.size:.0%})"
    if before.seconds or after.seconds:
        old, new = (
            "no run" if x is None else f"{x * 1e3:,.3g} ms" if x < 1 else f"{x:.1f} s"
            for x in (before.seconds, after.seconds)
        )
        yield "time", old, new
