"""Fill the page's template. All text from the model is escaped, or travels as JSON."""

import base64
import functools
import hashlib
import math
from collections import Counter
from importlib import resources
from pathlib import PurePath
from typing import Any

from markupsafe import Markup

from leantensor.auditor.report import exploration, language, phrases
from leantensor.auditor.report.data import ReportData
from leantensor.auditor.report.page.histogram import histogram_of
from leantensor.auditor.report.page.neighbourhood import Links

_MOST_DRAWN_CULPRITS = 200
# A sandboxed frame keeps the page's styles and script away from the notebook. The line above it
# is what remains where frames are stripped, as in an untrusted notebook.
_NOTEBOOK = Markup(
    "<div><p><b>{verdict}</b>: {headline}</p>"
    '<iframe title="Audit report" sandbox="allow-scripts" width="100%" height="720" '
    'style="border:0" srcdoc="{page}"></iframe></div>'
)


def render_page(report: ReportData) -> str:
    style, script = _read("page.css"), _read("plot.js") + _read("table.js")
    wiring = Links(report.nodes)
    drawn = zip(report.culprits[:_MOST_DRAWN_CULPRITS], report._evidence, strict=False)
    measured = {source for output in report.outputs for source in phrases.distances(output)}
    page: str = _template().render(
        report=report,
        phrases=phrases,
        exploration=exploration,
        language=language,
        headline=phrases.headline(report),
        sources=[x for x in phrases.SOURCES if x in measured or x == phrases.REFERENCE],
        model_name=PurePath(report.model).name,
        statuses=Counter(node.status for node in report.nodes),
        positions=wiring.positions,
        drawings=[(wiring.around(x), histogram_of(evidence)) for x, evidence in drawn],
        rows=_rows(report),
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates


def render_notebook(report: ReportData) -> str:
    headline, page = phrases.headline(report), render_page(report)
    return str(_NOTEBOOK.format(verdict=phrases.status(report), headline=headline, page=page))


def _rows(report: ReportData) -> list[list[Any]]:
    """One for each node, in the order in which `plot.js` unpacks them."""
    ranks: dict[str, int] = {}
    for rank, culprit in enumerate(report.culprits, start=1):
        for name in culprit.nodes:
            ranks.setdefault(name, rank)
    # A fusion's or a conversion's nodes are right on their own: the error is the group's.
    grouped = {name: x.error for x in report.culprits if x.kind != "precision" for name in x.nodes}
    losses = report.conversion.losses if report.conversion else []
    lost = {x.nodes[0]: x.error for x in sorted(losses, key=lambda x: x.error)}
    return [
        [
            *(x.name, x.op_type, x.status, x.shapes, x.reason or "", ranks.get(x.name, 0)),
            x.original_nodes[0] if x.original_nodes and x.original_nodes[0] != x.name else "",
            x.module or "",
            *map(_as_json, (x.error, x.accumulated_error, x.score, x.impact)),
            *map(_as_json, (lost.get(x.name), grouped.get(x.name, x.error))),
        ]
        for x in report.nodes
    ]


def _as_json(value: float | None) -> float | str | None:
    if value is None:
        return None
    return value if math.isfinite(value) else "Infinity"  # unrounded, to round as elsewhere


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> Any:
    import jinja2  # slow to import, and most audits write no page

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=phrases.number, share=phrases.share, tail=phrases.tail)
    return environment.from_string(_read("page.html"))
