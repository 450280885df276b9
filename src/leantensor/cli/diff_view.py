"""A diff on one screen: the worst differences, or the first of two dumps, then the verdict."""

from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len

from leantensor.backends.shell import command_line
from leantensor.cli.terminal import number, say
from leantensor.comparison.checkpoints.report import (
    STATUSES,
    Description,
    DiffReport,
    Finding,
    Status,
)
from leantensor.program.plain_text import count_of, printable, shorten

_MOST_ROWS = 12  # shared between the sections
_ROWS_BEFORE = 2  # the first divergence of two dumps
_MOST_NAMED = 3
_NAME_WIDTH, _VALUE_WIDTH = 44, 30
_HEADINGS: dict[Status, str] = {
    "values": "Values differ",
    "shape": "Shapes differ",
    "only_a": "Only in A",
    "only_b": "Only in B",
    "dtype": "Dtypes differ",
    "not_compared": "Not compared",
}
_STYLES = {"same": "bold green", "different": "bold red", "incomplete": "bold yellow"}

Row = Sequence[str]


def show_diff(report: DiffReport) -> None:
    for label, side in (("A", report.a), ("B", report.b)):
        say((f"{label}: ", "bold"), f"{side.path} ({side.format})")
    if report.is_of_dumps:
        _show_in_execution_order(report)
    else:
        _show_worst_first(report)
    _show_verdict(report)


def _show_in_execution_order(report: DiffReport) -> None:
    first = report.first_divergence
    if first is None:
        return
    findings = report.findings
    if first.a and first.b:
        findings = [x for x in findings if x.a and x.b]
    # A little of what still matched, then only what differs.
    place = findings.index(first)
    differing = [x for x in findings[place:] if x.status != "same"]
    shown = [*findings[max(place - _ROWS_BEFORE, 0) : place], *differing][:_MOST_ROWS]
    hidden = len(differing) - sum(x.status != "same" for x in shown)
    say(
        ("In execution order:", "bold"),
        f" ({hidden:,} not shown; --json has all)" if hidden else "",
    )
    _show_table([_dump_row(x, report.kind_of(x), x is first) for x in shown])
    for status in ("only_a", "only_b"):
        if alone := [x for x in report.findings if x.status == status]:
            example = f" (first: {shorten(alone[0].name, _NAME_WIDTH)})"
            say((f"{_HEADINGS[status]}: {len(alone):,}", "bold"), example)
    say(("first divergence: ", "bold red"), first.name)


def _dump_row(finding: Finding, kind: str | None, is_first: bool) -> Row:
    details: Row
    if finding.status == "same":
        details = ["matches"]
    elif finding.status == "dtype":
        details = [_dtype_change(finding)]
    elif finding.a and finding.b:
        details = _details(finding)
    else:
        details = ["only in A" if finding.a else "only in B"]
    return [">" if is_first else " ", shorten(finding.name, _NAME_WIDTH), kind or "", *details]


def _show_worst_first(report: DiffReport) -> None:
    ranked = report.worst_first()
    groups = {status: [x for x in ranked if x.status == status] for status in STATUSES}
    sections = {status: _rows(status, groups[status]) for status in _HEADINGS if groups[status]}
    room = _share_rows({status: len(rows) for status, rows in sections.items()})
    for status, rows in sections.items():
        hidden = len(rows) - room[status]
        note = f" ({hidden:,} not shown; --json has all)" if hidden else ""
        say((f"{_HEADINGS[status]}: {len(groups[status]):,}", "bold"), note)
        _show_table(rows[: room[status]])


def _show_verdict(report: DiffReport) -> None:
    if with_nans := [x for x in report.findings if x.shared_nans]:
        say(
            ("note: ", "yellow"),
            f"NaN in the same places counts as equal, in {count_of(len(with_nans), 'tensor')} ",
            f"(first: {shorten(with_nans[0].name, _NAME_WIDTH)})",
        )
    for label, side in (("A", report.a), ("B", report.b)):
        if side.skipped:
            say(("note: ", "yellow"), f"not read in {label}: {_list_some(side.skipped)}")
    if keys := report.differing_metadata:
        say(("note: ", "yellow"), f"metadata differs, which is not judged: {_list_some(keys)}")
    if report.suggested_prefixes:
        options = " ".join(command_line(["--strip-prefix", x]) for x in report.suggested_prefixes)
        say(("hint: ", "yellow"), f"more names would match with {options}")
    same = [x for x in report.findings if x.status == "same"]
    say((f"{report.verdict}: ", _STYLES[report.verdict]), _tally(same, len(report.findings)))


def _list_some(names: Sequence[str]) -> str:
    listed = ", ".join(shorten(name, _VALUE_WIDTH) for name in names[:_MOST_NAMED])
    hidden = len(names) - _MOST_NAMED
    return f"{listed} and {hidden:,} more; --json has all" if hidden > 0 else listed


def _tally(same: list[Finding], total: int) -> str:
    inexact = sum(bool(x.summary and x.summary.max_abs and x.summary.max_abs.value) for x in same)
    detail = f", {inexact:,} of them only within tolerance" if inexact else ""
    return f"{len(same):,} of {count_of(total, 'tensor')} matched{detail}"


def _share_rows(wanted: dict[Status, int]) -> dict[Status, int]:
    """Equal shares; what a short section leaves goes to the longer ones."""
    room: dict[Status, int] = {}
    for status in sorted(wanted, key=wanted.__getitem__):
        share = (_MOST_ROWS - sum(room.values())) // (len(wanted) - len(room))
        room[status] = min(wanted[status], share)
    return room


def _rows(status: Status, findings: list[Finding]) -> list[Row]:
    if status == "dtype":
        return _dtype_rows(findings)
    return [(shorten(x.name, _NAME_WIDTH), *_details(x)) for x in findings]


def _dtype_rows(findings: list[Finding]) -> list[Row]:
    """A cast model changes every tensor alike, so each change of dtype gets one row."""
    counts = Counter(map(_dtype_change, findings))
    worst = {_dtype_change(x): x for x in reversed(findings)}
    rows: list[Row] = []
    for change, count in counts.items():
        name = shorten(worst[change].name, _NAME_WIDTH)
        others = f" and {count - 1:,} more" if count > 1 else ""
        rows.append((name + others, change, worst[change].reason or "values match"))
    return rows


def _dtype_change(finding: Finding) -> str:
    return " vs ".join(x.dtype or _describe(x) for x in (finding.a, finding.b) if x)


def _details(finding: Finding) -> Row:
    a, b, summary = finding.a, finding.b, finding.summary
    if finding.reason:
        return [finding.reason]
    if not (a and b and summary) or a.value or b.value:
        return [" vs ".join(_describe(x) for x in (a, b) if x)]
    cells = [f"{summary.mismatched:,} of {summary.size:,}"]
    notes = []
    if summary.max_abs and summary.max_abs.value:
        gap, at = summary.max_abs
        cells.append(f"rel L2 {number(summary.relative_l2)}")
        notes.append(f"max {gap if isinstance(gap, int) else number(gap)} at {list(at)}")
    else:
        cells.append("")
        notes.append(f"first at {list(summary.first_mismatch or ())}")
    if summary.nan_mismatched:
        notes.append(f"NaN: {summary.actual_nan:,} in A, {summary.expected_nan:,} in B")
    if summary.inf_mismatched:
        notes.append(f"inf: {summary.actual_inf:,} in A, {summary.expected_inf:,} in B")
    if a.dtype != b.dtype:
        notes.append(_dtype_change(finding))
    return [*cells, "; ".join(notes)]


def _describe(side: Description) -> str:
    if side.shape is None:
        return shorten(side.value or "unreadable", _VALUE_WIDTH)
    return f"{side.dtype} {list(side.shape)}"


def _show_table(rows: list[Row]) -> None:
    escaped = [[printable(cell) for cell in row] for row in rows]
    widths: Counter[int] = Counter()
    for row in escaped:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths[column], cell_len(cell))
    for row in escaped:
        padded = (cell + " " * (widths[i] - cell_len(cell)) for i, cell in enumerate(row))
        say("  " + "  ".join(padded).rstrip())
