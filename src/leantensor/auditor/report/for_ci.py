"""A report as JUnit XML and as Markdown, which CI services show. Users' text stays text."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from leantensor.auditor.report import language, phrases
from leantensor.auditor.report.data import Culprit, ReportData
from leantensor.auditor.report.screen import as_text, lines_of
from leantensor.program.plain_text import count_of, printable

_MOST_ROWS = 20


def to_junit(report: ReportData) -> str:
    """One case for the whole, which fails unless it is `ok`, and one for each thing found."""
    suite = ElementTree.Element("testsuite", name=printable(f"leantensor audit {report.model}"))

    def add(name: str, outcome: str | None, message: str = "", text: str = "") -> None:
        names = {"classname": printable(report.model), "name": printable(name)}
        case = ElementTree.SubElement(suite, "testcase", names)
        if outcome:
            ElementTree.SubElement(case, outcome, message=printable(message)).text = text

    screen = as_text(lines_of(report))
    add("audit", None if report.ok else "failure", screen.partition("\n")[0], screen)
    for rank, x in enumerate(report.culprits, start=1):
        details = as_text([line] for line in (_place(x), x.shapes, x.advice) if line)
        outcome = "skipped" if x.is_accepted else "failure"
        add(f"culprit {rank}: {x.cause} at {x.nodes[0]}", outcome, x.message, details)
    for at, text in enumerate(report.failures, start=1):
        add(f"gate {at}", "failure", text)
    if unchecked := report.unchecked:
        reasons = as_text([f"{x.name} ({x.op_type}): {x.reason}"] for x in unchecked[:_MOST_ROWS])
        add("unchecked nodes", "skipped", count_of(len(unchecked), "node"), reasons)
    counts = {"tests": "*", "failures": "*/failure", "skipped": "*/skipped", "errors": "*/error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.SubElement(suite, "system-out").text = screen
    (root := ElementTree.Element("testsuites")).append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def to_markdown(report: ReportData) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: ReportData) -> Iterator[str]:
    yield f"### {phrases.status(report).upper()}: {_text(phrases.headline(report))}"
    yield _text(f"leantensor audit of {report.model} on {report.backend} {report.backend_version}.")
    yield from (f"**Failed:** {_text(x)}." for x in report.failures[:_MOST_ROWS])
    if start := phrases.start(report):
        yield f"**Starts at:** {_text(start)}"
    yield f"**Next:** {_text(report.next_step)}"
    if report.command:
        yield _fenced(printable(report.command))
    figures = language.figures(report.language) if report.language else ()
    yield from _table(["Figure", "Value"], [*map(list, figures)])
    rows = [
        [x.nodes[0] + f" and {len(alike)} more alike" * bool(alike), _place(x), x.message, x.advice]
        for (_, x), *alike in phrases.groups(report.culprits)
        if not x.is_accepted
    ]
    yield from _table(["Culprit", "Place", "Fault", "What to do"], rows)
    rows = [
        [x.name, errors, phrases.agreement(x), phrases.cosine(x)]
        for x in phrases.worst_first(report)
        for errors in [
            ", ".join(f"{phrases.number(e)} against {to}" for to, e in phrases.distances(x).items())
        ]
    ]
    yield from _table(["Output", "Error", "Agreement", "Worst cosine"], rows)
    yield f"<details><summary>The whole report</summary>\n\n{_fenced(as_text(lines_of(report)))}"
    yield "</details>"


def _place(culprit: Culprit) -> str:
    return ", ".join(filter(None, (culprit.module, culprit.source)))


def _table(titles: list[str], rows: list[list[str]]) -> Iterator[str]:
    cells = [titles, ["---"] * len(titles), *([*map(_text, x)] for x in rows[:_MOST_ROWS])]
    if rows:
        yield "\n".join(f"| {' | '.join(x)} |" for x in cells)
    if len(rows) > _MOST_ROWS:
        yield f"Those are {_MOST_ROWS} of {len(rows):,}."


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#@$!]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def _fenced(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 3)
    return f"{fence}text\n{text}\n{fence}"
