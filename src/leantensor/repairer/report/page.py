"""A page without scripts, in the audit's style. All text from the model is escaped."""

import math
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import PurePath
from typing import NamedTuple

from markupsafe import Markup

from leantensor.auditor.report import page as audit_page
from leantensor.auditor.report.phrases import number
from leantensor.repairer.report import phrases
from leantensor.repairer.report.data import RepairData, Trade

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 400, 24, 220


class _Plot(NamedTuple):
    title: str
    points: list[tuple[float, float, Trade]]
    original: float | None  # It has no error, so it is a line across the plot.
    sizes: list[tuple[float, str]]
    errors: list[tuple[float, str]]
    bound: float | None


def render_page(report: RepairData) -> str:
    import jinja2  # slow to import, and most repairs write no page

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    style = resources.files(audit_page).joinpath("page.css").read_text(encoding="utf-8")
    page = environment.from_string(source).render(
        report=report,
        phrases=phrases,
        number=number,
        model_name=PurePath(report.model).name,
        plots=list(_plots(report)),
        style=Markup(style),
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates


def _plots(report: RepairData) -> Iterator[_Plot]:
    """Errors go on a logarithmic axis, with zero at its foot and infinity at its head."""
    trade, bound = report.trade, report.max_error
    errors = [x for x in (bound, *(x.error for x in trade)) if x and math.isfinite(x)] or [1.0]
    foot, head = math.floor(math.log10(min(errors))), math.floor(math.log10(max(errors))) + 1
    up = _scale(foot, head, _BOTTOM, _TOP)

    def height(error: float) -> float:
        return up(min(max(math.log10(error), foot), head) if error else foot)

    steps = (1, 2, 5) if head - foot < 4 else (1,)
    ticks = [x * 10.0**power for power in range(foot, head) for x in steps] + [10.0**head]
    axes: dict[str, tuple[str, Callable[[float], str]]] = {
        "size": ("Size", lambda x: phrases.size(round(x))),
        "seconds": ("Time", phrases.seconds),
    }
    for field, (title, word) in axes.items() if len(trade) > 1 else ():
        known = [(value, x) for x in trade if (value := getattr(x, field))]
        first = getattr(report.unconverted, field, None)
        if not known:
            continue
        largest = 1.1 * max(first or 0, *(x for x, _ in known))
        across = _scale(0, largest, _LEFT, _RIGHT)
        yield _Plot(
            title=title,
            points=[(across(at), height(x.error), x) for at, x in known],
            original=across(first) if first else None,
            sizes=[(across(largest * at / 4), word(largest * at / 4)) for at in range(1, 4)],
            errors=[(height(x), number(x)) for x in ticks],
            bound=height(bound) if bound else None,
        )


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda x: round(start + (end - start) * (x - low) / (high - low), 1)
