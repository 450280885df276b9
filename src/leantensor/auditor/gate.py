"""What a release asks of an audit, beyond its verdict."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real

from leantensor.auditor.findings import Compared
from leantensor.auditor.numerics.deviation import furthest, is_float, roundoff, tensor_pairs
from leantensor.auditor.report.data import OutputResult, ReportData
from leantensor.auditor.report.phrases import REFERENCE, distances, number
from leantensor.program.values import Values

# Without `max_error`, how far an output may be from a saved one: in float32, or else in roundings.
_USUAL_ERROR, _USUAL_ROUNDINGS = 1e-4, 20


@dataclass(frozen=True)
class Gate:
    max_error: float | None = None
    strict: bool = False
    time_limit: float | None = None
    start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, allowed in (("max_error", "0 or more"), ("time_limit", "seconds above 0")):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} is {value!r}; it must be a number")
            if not 0 <= float(value) < math.inf or (name == "time_limit" and not value):
                raise ValueError(f"{name} is {value}; it must be finite, and {allowed}")
            object.__setattr__(self, name, float(value))

    def failures(self, report: ReportData, compared: Sequence[Compared]) -> Iterator[str]:
        """What was not measured does not pass."""
        for output in report.outputs if self.max_error is not None else ():
            yield from self._too_far(report, output, any(x.name == output.name for x in compared))
        for x in compared:
            if math.isnan(x.error):
                yield f"output {x.name!r} could not be compared with the expected one"
            elif x.mismatch:
                yield f"output {x.name!r} does not fit the expected one: it {x.mismatch}"
            elif self.max_error is None and x.error > x.usual_limit:
                yield (
                    f"output {x.name!r} has an error of {number(x.error)} against the expected "
                    f"outputs, and its type allows {number(x.usual_limit)}; --max-error sets "
                    "another limit" + " (the inputs were generated)" * report.generated_inputs
                )
        if report.partial and len(report.input_sets) > 1 and self.max_error is not None:
            yield "the audit stopped before it had finished every set of inputs"
        if self.strict and report.verdict == "incomplete":
            yield "the audit is incomplete, which --strict does not allow"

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


def compare_saved(got: Values, saved: Values) -> Iterator[Compared]:
    for name in (x for x in saved if x in got):
        sides = [x for pair in tensor_pairs(got[name], saved[name]) for x in pair if is_float(x)]
        limits = (max(_USUAL_ERROR, _USUAL_ROUNDINGS * roundoff(x.dtype)) for x in sides)
        deviation = furthest(got[name], saved[name])
        yield Compared(name, deviation.error, max(limits, default=0.0), deviation.mismatch)
