"""What a release asks of an audit, beyond its verdict."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from leantensor.auditor.findings import Compared, Metric
from leantensor.auditor.numerics.deviation import furthest, is_float, roundoff, tensor_pairs
from leantensor.auditor.report.data import OutputResult, ReportData, Role
from leantensor.auditor.report.phrases import REFERENCE, distances, number
from leantensor.auditor.tasks import Tally, tally
from leantensor.program.errors import did_you_mean, list_names
from leantensor.program.nodes import Program
from leantensor.program.values import Values

MetricFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], Any]

# Without `max_error`, how far an output may be from a saved one: in float32, or else in roundings.
_USUAL_ERROR, _USUAL_ROUNDINGS = 1e-4, 20
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "max_error": (lambda x: 0 <= x < math.inf, "finite, and 0 or more"),
    "time_limit": (lambda x: 0 < x < math.inf, "finite, and seconds above 0"),
    "max_kl": (lambda x: 0 <= x < math.inf, "finite, and 0 or more"),
    "min_agreement": (lambda x: 0 <= x <= 1, "a share from 0 to 1, such as 0.95"),
    "min_cosine": (lambda x: -1 <= x <= 1, "from -1 to 1, such as 0.99"),
}


@dataclass(frozen=True)
class Gate:
    max_error: float | None = None
    strict: bool = False
    time_limit: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    metric: MetricFunction | None = None
    gate_on: str | Sequence[str] | None = None
    accept: str | os.PathLike[str] | None = None
    deep: int | None = None
    max_kl: float | None = None
    explore: int = 0
    start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, (is_allowed, allowed) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} is {value!r}; it must be a number")
            if not is_allowed(float(value)):
                raise ValueError(f"{name} is {value}; it must be {allowed}")
            object.__setattr__(self, name, float(value))
        if self.metric is not None and not callable(self.metric):
            raise TypeError(f"metric is {self.metric!r}; it must be a function of (got, right)")
        if isinstance(self.deep, bool) or not isinstance(self.deep, Integral | None):
            raise TypeError(f"deep is {self.deep!r}; it must be a whole number")
        if self.deep is not None and self.deep < 1:
            raise ValueError(f"deep is {self.deep}; it must be 1 or more")
        if isinstance(self.explore, bool) or not isinstance(self.explore, Integral):
            raise TypeError(f"explore is {self.explore!r}; it must be a whole number")
        if self.explore < 0:
            raise ValueError(f"explore is {self.explore}; it must be 0 or more")
        if self.gate_on is not None:
            is_many = isinstance(self.gate_on, Iterable) and not isinstance(self.gate_on, str)
            names = list(self.gate_on) if is_many else [self.gate_on]
            if not names or not all(isinstance(x, str) for x in names):
                raise TypeError(f"gate_on is {self.gate_on!r}; it must name one or more outputs")
            object.__setattr__(self, "gate_on", names)

    @property
    def limits(self) -> dict[str, float]:
        """Those that were given, by the names of their arguments."""
        names = (x for x in _RANGES if x != "time_limit")
        return {x: getattr(self, x) for x in names if getattr(self, x) is not None}

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in (x for x in self.gate_on or () if x not in names):
            raise ValueError(
                f"gate_on holds {name!r}, but the model's outputs are "
                f"{list_names(names)}{did_you_mean(name, names)}"
            )

    def counted(self, outputs: Values) -> dict[str, Any]:
        return {n: x for n, x in outputs.items() if self.gate_on is None or n in self.gate_on}

    def figures(
        self, got: Values, right: Values, program: Program, label: str
    ) -> Iterator[Tally | Metric]:
        for name in (x for x in right if x in got):
            found = tally(name, got[name], right[name], program, self._asked_role(name))
            yield found._replace(input_set=label)
        if self.metric and (theirs := self.counted(right)) and theirs.keys() <= got.keys():
            sides = (
                {n: np.copy(x[n]) if is_float(x[n]) else x[n] for n in theirs} for x in (got, right)
            )
            yield Metric(_plain(self.metric(*sides)), label)

    def failures(self, report: ReportData, compared: Sequence[Compared]) -> Iterator[str]:
        """What was not measured does not pass."""
        has_own_error = self.metric and not isinstance(report.metric, bool)
        for output in report._counted if self.max_error is not None and not has_own_error else ():
            yield from self._too_far(report, output, any(x.name == output.name for x in compared))
        yield from self._too_low(report)
        yield from self._by_kl(report, self.max_kl) if self.max_kl is not None else ()
        yield from self._by_metric(report.metric) if self.metric else ()
        has_limit = bool(self.limits or self.metric)
        for x in (x for x in compared if self.gate_on is None or x.name in self.gate_on):
            if math.isnan(x.error):
                yield f"output {x.name!r} could not be compared with the expected one"
            elif x.mismatch:
                yield f"output {x.name!r} does not fit the expected one: it {x.mismatch}"
            elif x.error > x.usual_limit and not self._is_limited(x.name, report):
                yield (
                    f"output {x.name!r} has an error of {number(x.error)} against the expected "
                    f"outputs, and its type allows {number(x.usual_limit)}; --max-error sets "
                    "another limit" + " (the inputs were generated)" * report.generated_inputs
                )
        if report.partial and len(report.input_sets) > 1 and has_limit:
            yield "the audit stopped before it had finished every set of inputs"
        if self.strict and report.verdict == "incomplete" and self.accept is None:
            yield "the audit is incomplete, which --strict does not allow"

    def _asked_role(self, name: str) -> Role | None:
        """To name an output beside one kind of limit is to say what it holds."""
        if name not in (self.gate_on or ()) or (self.min_agreement is None) == (
            self.min_cosine is None
        ):
            return None
        return "scores" if self.min_cosine is None else "embeddings"

    def _is_limited(self, name: str, report: ReportData) -> bool:
        """Whether a limit of the user's holds an output to the saved one."""
        if self.max_error is not None and not (self.metric and report.original):
            return True
        limited = [x for figure, _ in self._floors() for x in having(figure, report._counted)]
        is_judged = isinstance(report.metric, bool) or any(x.name == name for x in limited)
        return is_judged and report.original is None

    def _floors(self) -> list[tuple[str, float]]:
        given = ("agreement", self.min_agreement), ("cosine", self.min_cosine)
        return [(figure, x) for figure, x in given if x is not None]

    def _too_low(self, report: ReportData) -> Iterator[str]:
        outputs, floors = report._counted, self._floors()
        is_otherwise_limited = self.max_error is not None or self.max_kl is not None or self.metric
        for x in outputs if floors and self.gate_on and not is_otherwise_limited else ():
            if all(getattr(x, figure) is None for figure, _ in floors):
                wanted = " or ".join(figure for figure, _ in floors)
                yield f"output {x.name!r} has no {wanted} to be held to"
        for figure, limit in floors:
            if not (found := having(figure, outputs)) and report.language and not report.original:
                yield f"the {figure} is not known without --original"
            elif not found:
                kind = "class scores" if figure == "agreement" else "embeddings"
                yield f"the {figure} is not known: no {kind} were compared; --gate-on names them"
            for x in (x for x in found if getattr(x, figure) < limit):
                shown = _apart(getattr(x, figure), limit)
                what = "an agreement" if figure == "agreement" else "a worst cosine"
                yield f"output {x.name!r} has {what} of {shown}, and the least allowed is {limit:g}"

    def _by_kl(self, report: ReportData, limit: float) -> Iterator[str]:
        if (kl := report.language.kl if report.language else None) is None:
            yield "the KL is not known, as no logits were compared with the original's"
        elif not kl <= limit:
            yield f"the mean KL is {_apart(kl, limit)}, and the limit is {limit:g}"

    def _by_metric(self, value: float | bool | None) -> Iterator[str]:
        if value is None:
            yield "the metric is not known, as no outputs could be compared"
        elif value is False:
            yield "the metric returned False"
        elif value is True:
            return
        elif self.max_error is None:
            yield f"the metric is {number(value)}, and a number passes only within a max_error"
        elif not value <= self.max_error:
            shown = _apart(value, self.max_error)
            yield f"the metric is {shown}, and the limit is {self.max_error:g}"

    def _too_far(self, report: ReportData, output: OutputResult, is_saved: bool) -> Iterator[str]:
        errors, limit = distances(output), self.max_error or 0.0
        if output.status == "unchecked" and not errors.get(REFERENCE):
            errors.pop(REFERENCE, None)  # agreeing on NaN, or on nothing, measures nothing
        for source, error in errors.items():
            if error > limit:
                shown = number(error) if float(f"{error:.2g}") > limit else repr(error)
                yield (
                    f"output {output.name!r} has an error of {shown} against {source}, "
                    f"and the limit is {limit:g}"
                )
        if not (errors or is_saved):
            yield f"the error of output {output.name!r} is not known: {output.reason}"
        elif report.original is not None and output.error_to_original is None and not is_saved:
            yield f"the error of output {output.name!r} against the original is not known"


def having(figure: str, outputs: Sequence[OutputResult]) -> list[OutputResult]:
    return [x for x in outputs if getattr(x, figure) is not None]


def worst_metric(values: Sequence[float | bool]) -> float | bool | None:
    if all(isinstance(x, bool) for x in values):
        return all(values) if values else None
    return max(math.inf if x is False or math.isnan(x) else 0.0 if x is True else x for x in values)


def _plain(value: Any) -> float | bool:
    found = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(found, bool | Real):
        raise TypeError(f"metric returned {value!r}; it must return True, False or an error")
    return found if isinstance(found, bool) else float(found)


def _apart(value: float, limit: float) -> str:
    """With as many digits as it takes not to look like the limit."""
    texts = (f"{value:.{digits}g}" for digits in range(3, 18))
    return next((x for x in texts if (float(x) - limit) * (value - limit) > 0), repr(value))


def compare_saved(got: Values, saved: Values) -> Iterator[Compared]:
    for name in (x for x in saved if x in got):
        sides = [x for pair in tensor_pairs(got[name], saved[name]) for x in pair if is_float(x)]
        limits = (max(_USUAL_ERROR, _USUAL_ROUNDINGS * roundoff(x.dtype)) for x in sides)
        deviation = furthest(got[name], saved[name])
        yield Compared(name, deviation.error, max(limits, default=0.0), deviation.mismatch)
