"""One quick walk of the reference, which shows whether a set is fit to try, and what it reaches."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, kind_of
from leantensor.auditor.checks.nodes import is_empty
from leantensor.auditor.explore.space import RefusedError
from leantensor.auditor.numerics.deviation import is_float, is_half
from leantensor.auditor.numerics.noise import rerun
from leantensor.auditor.subject import Step, Subject, explaining_failure
from leantensor.auditor.walk import Walk
from leantensor.program.dtypes import value_range
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import LimitError
from leantensor.program.hard_cases import HardCase
from leantensor.program.values import Value, count_bytes

_USUAL_EXTENT, _MOST_GROWTH = 2**22, 64
_SMALL = 16  # elements, of an input that may be a shape
_LARGEST_HALF = 2**10  # Inputs up to this, such as pixels, ought not to overflow a narrow model.


@dataclass
class Sight:
    cases: dict[tuple[str, HardCase], bool] = field(default_factory=dict)  # by operator
    troubles: set[str] = field(default_factory=set)
    extents: dict[str, float] = field(default_factory=dict)  # that each node is asked to make
    settings: set[str] = field(default_factory=set)  # the inputs that are sizes or scales
    result_bytes: int = 0  # with the inputs
    output_size: float = 0.0
    does_run: bool = True

    @property
    def reached(self) -> set[tuple[str, HardCase]]:
        return {key for key, is_reached in self.cases.items() if is_reached}


def look(subjects: Sequence[Subject], usual: Sight | None, *, is_resized: bool = True) -> Sight:
    """Raises RefusedError for trouble in the first subject that the `usual` inputs did not have."""
    sight = Sight()
    try:
        for at, subject in enumerate(subjects):
            _Looker(subject, sight, usual, not at, is_resized).walk()
    except (MemoryError, LimitError):
        raise RefusedError("it needs too much memory or time") from None
    return sight


@dataclass
class _Looker:
    subject: Subject
    sight: Sight
    usual: Sight | None
    is_judge: bool
    is_resized: bool  # Then a declaration that turns out false is the model's fault.

    def walk(self) -> None:
        subject, sight, has_overflowed = self.subject, self.sight, False
        data, walk = set(subject.given.keys() - subject.constants), Walk(subject, self._compute)
        self._origins = {
            x: {x} for x in data if getattr(subject.given[x], "size", math.inf) <= _SMALL
        }
        sight.result_bytes += count_bytes([subject.given[x] for x in data])
        for step in walk:
            sight.result_bytes += count_bytes(step.outputs)
            if step.results is None and step.operands:
                sight.does_run &= not self.is_judge or step.operator is None
                self._trouble(f"{step.node.name!r} cannot run")
            for name in () if self.is_resized else subject.contradictions(step, {}):
                self._trouble(f"{name!r} gets another shape than is declared")
            if step.model.reads_shape or data.isdisjoint(step.node.reads):
                continue
            data.update(step.node.writes)
            has_overflowed |= any(is_half(x) and np.isinf(x).any() for x in step.outputs)
            if step.undefined is not None:
                sight.does_run &= not all(map(_is_integer, step.operands))  # as for a zero divisor
                self._trouble(f"{step.node.name!r} has results that are not defined")
            if any(map(is_empty, step.outputs)) and self.is_resized:
                self._trouble(f"{step.node.name!r} is left with nothing")
            self._note_settings(step)
            if _wraps_around(step):
                self._trouble(f"{step.node.name!r} overflows its integers")
            operands = [
                x for n, x in step.values.items() if n in data and isinstance(x, np.ndarray)
            ]
            for case in step.model.hard:
                key = step.node.op_type, case
                if not sight.cases.get(key) and (is_reached := case.test(operands)) is not None:
                    sight.cases[key] = is_reached
        fed = (x for n, x in subject.given.items() if n not in subject.constants and is_float(x))
        if (
            has_overflowed
            and self.usual
            and any(np.abs(x).max(initial=0) > _LARGEST_HALF for x in fed)
        ):
            raise RefusedError("its values are too large for 16 bits")
        # What overflows only because its type is narrow is a fault, and for the audit to name.
        for name, x in walk.known(subject.outputs).items() if not has_overflowed else ():
            if is_float(x) and not np.isfinite(x).all():
                self._trouble(f"output {name!r} is not finite")
            sight.output_size += float(np.abs(x).sum(dtype=FLOAT64)) if is_float(x) else 0

    def _compute(self, step: Step) -> None:
        if step.model.sizes:
            asked = [x for at, x in enumerate(step.operands) if at in step.model.sizes]
            self.sight.extents[step.node.name] = extent = math.prod(map(_extent, asked))
            usual = self.usual.extents.get(step.node.name, 0) if self.usual else math.inf
            if not extent <= max(_USUAL_EXTENT, _MOST_GROWTH * usual):
                raise RefusedError(f"{step.node.name!r} would make a huge tensor")
        if not (self.subject.is_exact and step.operator) or step.has_bodies:
            return self.subject.compute(step)
        with explaining_failure(step):
            step.settle(step.operator.run(step.operands))
        return None

    def _note_settings(self, step: Step) -> None:
        model, names = step.model, step.node.inputs
        for at, origins in ((at, self._origins.get(x, ())) for at, x in enumerate(names)):
            self.sight.settings.update(origins if at in model.sizes else ())
            if origins and (model.converts or model.arithmetic is Arithmetic.MOVES):
                self._origins.update(
                    (x, {*origins, *self._origins.get(x, ())}) for x in step.node.writes
                )

    def _trouble(self, text: str) -> None:
        if self.is_judge and self.usual and text not in self.usual.troubles:
            raise RefusedError(text)
        self.sight.troubles.add(text)


def _extent(x: Value) -> float:
    return float(np.abs(x.astype(FLOAT64)).clip(min=1).prod()) if isinstance(x, np.ndarray) else 1


def _wraps_around(step: Step) -> bool:
    """No format defines that."""
    results = [x for x in step.outputs if _is_integer(x)]
    if not results or step.model.arithmetic is not Arithmetic.ROUNDS or step.has_bodies:
        return False
    wide = [x.astype(FLOAT64) if _is_integer(x) and x.ndim != 1 else x for x in step.operands]
    wide[0] = step.operands[0].astype(FLOAT64)
    low, high = value_range(results[0].dtype)
    for x in (rerun(Step(step.node, step.operator, wide, step.constants)) or ())[:1]:
        with suppress(TypeError, ValueError):
            return bool(((x < low) | (x > high)).any())
    return False


def _is_integer(x: Value) -> bool:
    return isinstance(x, np.ndarray) and kind_of(x.dtype) == "integer"
