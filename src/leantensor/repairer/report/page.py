"""A page without scripts, in the audit's style. All text from the model is escaped."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import PurePath
from typing import NamedTuple

from markupsafe import Markup

from leantensor.auditor.report import page as audit_page
from leantensor.auditor.report.phrases import number
from leantensor.repairer.report import phrases
from leantensor.repairer.report.data import RepairData, Trade

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 700, 16, 250


class _Plot(NamedTuple):
    points: list[tuple[float, float, Trade]]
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
        plot=_plot(report.trade, report.max_error),
        style=Markup(style),
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates


def _plot(trade: Sequence[Trade], bound: float | None) -> _Plot | None:
    """Errors go on a logarithmic axis, with zero at its foot and infinity at its head."""
    if len(trade) < 2:
        return None
    errors = [x for x in (bound, *(x.error for x in trade)) if x and math.isfinite(x)] or [1.0]
    foot, head = math.floor(math.log10(min(errors))), math.floor(math.log10(max(errors))) + 1
    small, large = min(x.size for x in trade), max(x.size for x in trade)
    margin = max((large - small) / 12, large / 200)
    across = _scale(small - margin, large + margin, _LEFT, _RIGHT)
    up = _scale(foot, head, _BOTTOM, _TOP)

    def height(error: float) -> float:
        return up(min(max(math.log10(error), foot), head) if error else foot)

    sizes = [round(small - margin + (large - small + 2 * margin) * at / 4) for at in range(5)]
    steps = (1, 2, 5) if head - foot < 4 else (1,)
    ticks = [x * 10.0**power for power in range(foot, head) for x in steps] + [10.0**head]
    return _Plot(
        points=[(across(x.size), height(x.error), x) for x in trade],
        sizes=[(across(x), phrases.size(x, 1 + (large < 1.2 * small))) for x in sizes if x > 0],
        errors=[(height(x), number(x)) for x in ticks],
        bound=height(bound) if bound else None,
    )


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda x: round(start + (end - start) * (x - low) / (high - low), 1)
