"""Compute a half-precision model as if its types had no end."""

from collections.abc import Container

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, DType, float_info
from leantensor.auditor.numerics.deviation import are_alike, cast_like, is_float, is_half
from leantensor.auditor.numerics.noise import rerun
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Arithmetic
from leantensor.program.values import Value


class Headroom:
    """A rule that keeps a tensor in float32 where its own type would overflow.

    It does so for all half-precision tensors if `always`, as CPUs do, and never for the results
    of the nodes named in `strict`. `lift` is added to the wide results that have the rounding of 1.
    """

    def __init__(
        self,
        subject: Subject,
        *,
        always: bool = False,
        strict: Container[str] = (),
        lift: float = 0.0,
    ) -> None:
        self._subject, self._always, self._strict = subject, always, strict
        self._lift = lift
        self.held: dict[str, DType] = {}  # the declared type of each that is kept in float32

    def __call__(self, step: Step) -> None:
        if step.has_bodies:
            return self._subject.compute(step, inside=self)
        true = step.operands
        step.operands = [self.declared(*x) for x in zip(step.node.operands, true, strict=True)]
        self._subject.compute(step)
        halves = [x for x in step.outputs if is_half(x)]
        is_strained = not self.held.keys().isdisjoint(step.node.reads) or any(
            self._always or not np.isfinite(x).all() for x in halves
        )
        wide = self._compute_wide(step, true) if is_strained and not step.doubt else None
        for at, (name, value) in enumerate(zip(step.node.outputs, wide or (), strict=False)):
            if are_alike(value, step.outputs[at]):
                is_kept = step.node.name not in self._strict
                rounded = step.outputs[at]
                step.outputs[at] = (
                    self.store(name, value, rounded) if is_kept else cast_like(value, rounded)
                )
        step.operands = true
        return None

    def declared(self, name: str, value: Value) -> Value:
        """`value` in the type that the model gives it."""
        with np.errstate(all="ignore"):
            return value.astype(self.held[name]) if name in self.held else value

    def store(self, name: str, value: Value, like: Value) -> Value:
        """`value` in the type of `like`, unless it does not fit."""
        rounded = cast_like(value, like)
        self.held.pop(name, None)
        if is_half(like) and (self._always or (np.isinf(rounded) & np.isfinite(value)).any()):
            self.held[name] = like.dtype
            with np.errstate(all="ignore"):
                return value.astype(FLOAT32)
        return rounded

    def _compute_wide(self, step: Step, true: list[Value]) -> Results | None:
        if self._always:  # An infinite constant is one that did not fit.
            names = step.node.operands
            true = [
                _finite(x) if n in step.constants else x for n, x in zip(names, true, strict=True)
            ]
        is_cast = step.model.converts and step.model.arithmetic is Arithmetic.DISCRETE
        if is_cast and is_float(true[0]) and is_half(step.outputs[0]):
            return true[:1]
        wide = rerun(step, [widen(x, FLOAT32) for x in true])
        if wide and self._lift and step.model.near_one:
            return [np.asarray(x + self._lift) if is_float(x) else x for x in wide]
        return wide


def _finite(value: Value) -> Value | Array:
    if not is_half(value):
        return value
    largest = float_info(value.dtype).max
    return np.asarray(np.clip(value, -largest, largest), value.dtype)
