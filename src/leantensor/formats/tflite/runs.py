"""Runs of the whole file: as it is shipped, and with every tensor kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from leantensor.arrays.dtypes import FLOAT32
from leantensor.auditor.checks.taps import referee
from leantensor.auditor.findings import Fault, Finding
from leantensor.auditor.numerics.deviation import are_alike
from leantensor.auditor.subject import Step, explaining_failure
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.backends.phone import Kernels, Phone
from leantensor.formats.tflite.file import TfliteFile
from leantensor.formats.tflite.reproducers import FileEvidence
from leantensor.formats.tflite.subject import LiteRtOperator, TfliteSubject, program_of
from leantensor.program.dtypes import value_range
from leantensor.program.error_models import Arithmetic, Call
from leantensor.program.values import Value, Values

_SPREAD = 0.6  # steps. Rounding is off by 0.29, and a kernel in fixed point by up to one more.


@dataclass
class TfliteRuns:
    file: TfliteFile
    phone: Phone

    def __post_init__(self) -> None:
        self.program = program_of(self.file, self.phone)

    def subject(self, feeds: Values) -> TfliteSubject:
        weights = self.program.weights
        given, whole = {**weights, **feeds}, partial(self.outputs, feeds)
        return TfliteSubject(self.program, given, frozenset(weights), untouched=whole)

    def outputs(self, feeds: Values) -> dict[str, Value]:
        results = self.phone.run(self.file.content, self._stored(feeds), self.phone.kernels)
        places = zip(self.program.output_names, self.file.outputs.values(), results, strict=True)
        return {name: self._numbers(at, x) for name, at, x in places}

    def refereed(self, feeds: Values, kernels: Kernels) -> Iterator[Finding]:
        """Each operator on the inputs that it really got, against its plain kernel in float32."""
        fed = self._stored(feeds)
        taps = self.phone.run(self.file.content, fed, kernels, taps=True)
        taps = {**self.file.constants, **taps}
        for node in (x for x in self.program.nodes if isinstance(x.payload, LiteRtOperator)):
            end_if_abandoned()
            stored = node.payload.stored
            operands = [None if at < 0 else self._numbers(at, taps.get(at)) for at in stored.inputs]
            step = Step(node, LiteRtOperator(self.file, stored, self.phone), operands, frozenset())
            with explaining_failure(step):
                self._compute(step, stored.outputs[0])
            got = [self._numbers(x, taps[x]) for x in stored.outputs]
            for x in referee(step, got, "in the file", ""):
                if isinstance(x, Fault) and (seen := x.evidence):
                    run = self.file, fed, stored.outputs, kernels == "xnnpack"
                    x = replace(x, evidence=FileEvidence(seen.expected, seen.got, *run))
                yield x

    def _compute(self, step: Step, at: int) -> None:
        assert step.operator
        first, *rest = step.operator.run(step.operands)
        if scales := self.file.scales(at):
            ends = np.array(value_range(self.file.dtype(at)), self.file.dtype(at))
            first, spread = first.clip(*self._numbers(at, ends)), _SPREAD * scales.scale
            step.operator.error_model = replace(
                step.model,
                arithmetic=Arithmetic.ROUNDS,
                spread=lambda call: np.full(call.results[0].shape, spread, FLOAT32),
            )
        elif first.dtype == FLOAT32 and not step.model.closest:
            step.operator.error_model = step.model.but(closest=_unclamped)
        step.settle([first, *rest])
        step.source = step.operator.source

    def _stored(self, feeds: Values) -> list[Value]:
        def stored(at: int, x: Value) -> Value:
            if not (scales := self.file.scales(at)):
                return x
            levels = np.rint(x / scales.scale) + scales.zero
            return levels.clip(*value_range(self.file.dtype(at))).astype(self.file.dtype(at))

        return [stored(at, feeds[name]) for name, at in self.file.inputs.items()]

    def _numbers(self, at: int, x: Value) -> Value:
        if x is None or not (scales := self.file.scales(at)):
            return x
        shape = (-1, *[1] * (x.ndim - scales.axis - 1)) if scales.scale.ndim else ()
        return np.asarray(
            (x.astype(FLOAT32) - scales.zero.reshape(shape)) * scales.scale.reshape(shape), FLOAT32
        )


def _unclamped(call: Call, got: Sequence[Value]) -> list[Value]:
    """Even with no activation, the plain kernels clamp an infinity to the largest number."""
    (ours, *rest), theirs = call.results, got[0]
    if not are_alike(theirs, ours):
        return list(call.results)
    is_clamped = np.isinf(theirs) & (ours == np.copysign(np.finfo(FLOAT32).max, theirs))
    return [np.where(is_clamped, theirs, ours), *rest]
