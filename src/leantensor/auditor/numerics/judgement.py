"""Decide whether one node's results are right.

With `eps` the unit roundoff, `w` the reference, and `d` how far `w` moves when each input is off
by `eps`, an element's unit is `eps * (|w| + median |w|) + d + median d`. A result is first held to
the cheap part of that. Only a suspect gets the rest, and then the freedoms of its operator.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.auditor.numerics import noise
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    are_alike,
    distance,
    is_float,
    measure,
    tensor_pairs,
    typical_size,
    underflow,
)
from leantensor.auditor.numerics.limits import node_limits
from leantensor.auditor.numerics.noise import changed, rerun
from leantensor.auditor.subject import Results, Step
from leantensor.program.error_models import Arithmetic
from leantensor.program.manner import Manner
from leantensor.program.values import Value

# "freedom": another result than noise in the reference would give, and as right.
# "floor": small beside 1 or the smallest normal number, though not beside the result itself.
Plea = Literal["freedom", "floor"]

ONLY_THROUGH_NAN = "its inputs hold NaN, and the results differ only where that reaches"
_SMALLEST_STEP = 2.0**-40  # a float64 cannot be scaled by its own roundoff
_TIE = 8 * 256 * 2.0**-24  # a few roundings of the largest 8-bit level, in steps
_HOPELESS = 30  # times the limit; more draws do not widen an allowance that much
# Rescaling the terms keeps the equal ones equal, and changes which way they round.
_RESCALINGS = (1, 1.137, 0.731, 0.859)
_MOST_DRIFT = 2.0**-5  # past this share, only the plain sum's own result is right


@dataclass(frozen=True)
class Judgement:
    deviation: Deviation  # of the worst result
    excess: float  # its error as a share of the limit: above 1, rounding does not explain it
    plea: Plea | None = None  # what a right result needed, beyond ordinary rounding

    @property
    def is_right(self) -> bool:
        return self.excess <= 1


def judge(step: Step, got: Results, computed_in: DType | None = None) -> Judgement:
    """Hold `got` to the step's results; `computed_in` allows a narrower type's rounding."""
    trial = _Hearing(step, got, computed_in)
    judgement = trial.judge()
    if judgement.is_right:
        return replace(judgement, plea="freedom" if judgement.excess > 0.5 else None)
    for plea in trial.concessions():
        if (judgement := trial.judge()).is_right:
            return replace(judgement, plea=plea)
    return judgement


def differs_only_through_nan(step: Step, got: Results) -> bool:
    """Whether all is right that no NaN among the inputs reaches. ONNX seldom defines the rest."""
    if not any(map(noise.has_nan, step.operands)):
        return False
    probes = (noise.without_nan(step.operands, probe) for probe in noise.PROBES)
    runs = [rerun(step), *(rerun(replace(step, operands=operands)) for operands in probes)]
    base, *others = [x for x in runs if x] or [step.outputs]
    patched = list(got)
    for at, (theirs, ours) in enumerate(zip(got, step.outputs, strict=True)):
        if isinstance(ours, np.ndarray) and not all(are_alike(run[at], ours) for run in others):
            patched[at] = ours  # a NaN decides the shape
        elif are_alike(theirs, ours) and theirs.dtype == ours.dtype:
            moves = [distance(run[at], base[at]) > 0 for run in others]
            reached = np.any([*moves, ours != ours], axis=0)
            patched[at] = np.where(reached, ours, theirs)
    return judge(step, patched).is_right


class _Hearing:
    def __init__(self, step: Step, got: Results, computed_in: DType | None) -> None:
        self._step, self._got, self._computed_in = step, got, computed_in
        self._expected = list(step.outputs)
        self._moves: dict[int, Array] = {}
        self._slacks: dict[int, Array] = {}
        self._has_floor = False
        self._last = Judgement(Deviation(), 0.0)

    def judge(self) -> Judgement:
        judgements = [
            self._judge_tensor(at, *pair)
            for at, name in enumerate(self._step.node.outputs)
            if name
            for pair in tensor_pairs(self._got[at], self._expected[at])
        ]
        self._last = max(
            judgements, key=lambda x: (x.excess, x.deviation.error), default=self._last
        )
        return self._last

    def concessions(self) -> Iterator[Plea]:
        """Widen what is allowed one step at a time, cheapest first."""
        step, model = self._step, self._step.model
        self._expected = _equally_right(step, self._got)
        if any(a is not b for a, b in zip(self._expected, step.outputs, strict=True)):
            yield "freedom"
        floats = [at for at, x in enumerate(self._expected) if is_float(x) and self._rounds(x)]
        if self._last.deviation.mismatch or not floats:
            return
        if model.spread and (spread := model.spread(step.call)) is not None:
            # With the median added to each, this allows about 1.5 times the spread in all.
            room = 0.75 + 3 / np.sqrt(max(spread.size, 1))
            self._moves[0] = spread * np.float32(room / node_limits(step, spread.dtype).typical)
            yield "freedom"
        self._has_floor = True
        if model.pointwise or model.near_one:
            yield "floor"
        if not step.operator or self._last.deviation.error == np.inf == self._last.excess:
            return
        rounds_inputs = not model.correctly_rounded or self._computed_in is not None
        stages = [self._sensitivity(floats)] * rounds_inputs
        if model.quantises:
            stages.append(self._own_quantising(floats))
        if model.sums and self._computed_in is None:
            stages.append(self._plain_sums(floats))
        for stage in stages:
            for draw, _ in enumerate(stage):
                yield "freedom"
                if draw and self._last.excess > _HOPELESS and not model.pointwise:
                    break

    def _rounds(self, result: Array) -> bool:
        arithmetic = self._step.model.arithmetic
        is_scale = arithmetic is Arithmetic.QUANTIZES and result.itemsize > 1
        return arithmetic is Arithmetic.ROUNDS or is_scale or self._computed_in is not None

    def _judge_tensor(self, at: int, got: Value, expected: Value) -> Judgement:
        if not (is_float(expected) and self._rounds(expected)):
            is_wide = is_float(expected) and expected.itemsize >= 4
            deviation = measure(got, expected, Allowance(0, is_wide and underflow(expected.dtype)))
            return Judgement(deviation, deviation.score)
        model, dtype = self._step.model, self._computed_in or expected.dtype
        eps, worst, typical = node_limits(self._step, dtype)
        moves, absolute = self._moves.get(at), 0.0
        if self._has_floor:
            absolute = eps * model.near_one + underflow(dtype)
        if not model.pointwise:
            absolute += eps * typical_size(expected) + underflow(dtype)
            absolute += 0 if moves is None else typical_size(moves)
        deviation = measure(got, expected, Allowance(eps, absolute, moves, self._slacks.get(at)))
        return Judgement(deviation, max(deviation.score / worst, deviation.typical / typical))

    def _sensitivity(self, floats: list[int]) -> Iterator[None]:
        """How far a rounding of the inputs moves each element."""
        step = self._step
        eps = node_limits(step, self._computed_in or self._expected[floats[0]].dtype).eps
        size, base = max(eps, _SMALLEST_STEP), rerun(step, step.operands)
        for operands in noise.rounded_operands(step, size):
            for at, move in self._gaps(rerun(step, operands), base, floats):
                _widen(self._moves, at, move * (eps / size))
            yield

    def _own_quantising(self, floats: list[int]) -> Iterator[None]:
        """What it costs on ordinary activations when the runtime rounds them to 8 bits."""
        step, rng = self._step, np.random.default_rng(0)
        for _ in range(4):
            noisy = changed(step, lambda x: noise.as_if_quantised(x, rng), step.model.quantises)
            for at, move in self._gaps(rerun(step, noisy), step.outputs, floats):
                level = np.sqrt(np.mean(np.square(move), axis=-1, keepdims=True))
                _widen(self._slacks, at, 2 * move + noise.MARGIN * level)
            yield

    def _plain_sums(self, floats: list[int]) -> Iterator[None]:
        """How far each sum drifts when its own terms are added one after another."""
        manner = Manner(plainly_in=self._expected[floats[0]].dtype)
        stalled, rng = dict[int, Array](), np.random.default_rng(0)
        # Of equal values a norm leaves nothing, so its size is taken on others too.
        usual = rerun(self._step, changed(self._step, lambda x: noise.jitter(x, 0.5, rng)))
        for factor in _RESCALINGS:
            operands = changed(self._step, lambda x: (x * factor).astype(x.dtype))  # noqa: B023
            step = replace(self._step, operands=operands)
            plain = rerun(step, manner=manner)
            for at, drift in self._gaps(plain, rerun(step, operands), floats):
                exact = self._step.outputs[at]
                size = max(typical_size(x[at]) for x in (self._step.outputs, usual) if x)
                most = _MOST_DRIFT * (np.abs(exact.astype(FLOAT64)) + size)
                if plain and factor == 1:
                    is_nearer = distance(self._got[at], plain[at]) < distance(self._got[at], exact)
                    stalled[at] = is_nearer & (2 * drift > most)
                    self._expected[at] = np.where(stalled[at], plain[at], exact)
                _widen(self._slacks, at, np.where(stalled.get(at, 0), 0, np.fmin(2 * drift, most)))
            yield

    def _gaps(
        self, results: Results | None, base: Results | None, floats: list[int]
    ) -> Iterator[tuple[int, Array]]:
        if not (results and base):
            return
        for at in floats:
            if are_alike(results[at], base[at]) and are_alike(base[at], self._expected[at]):
                gap = distance(results[at], base[at])
                yield at, np.where(gap < np.inf, gap, 0)


def _widen(known: dict[int, Array], at: int, more: Array) -> None:
    known[at] = np.asarray(np.maximum(known[at], more) if at in known else more)


def _equally_right(step: Step, got: Results) -> Results:
    """Of the results that the operator's definition allows, those nearest to `got`."""
    results = list(step.model.closest(step.call, got) if step.model.closest else step.outputs)
    quantises = step.model.arithmetic is Arithmetic.QUANTIZES
    tipped = [rerun(step, manner=Manner(lean=x)) for x in (-_TIE, _TIE) if quantises]
    for at, (theirs, ours) in enumerate(zip(got, results, strict=True)):
        if not (are_alike(theirs, ours) and theirs.dtype == ours.dtype):
            continue
        is_free = np.zeros(ours.shape, bool)
        if at == 0 and step.undefined is not None:
            is_free |= step.undefined
        if tipped and all(tipped):
            low, high = (run[at].astype(FLOAT64) for run in tipped if run)
            is_free |= (low <= theirs.astype(FLOAT64)) & (theirs.astype(FLOAT64) <= high)
        if ours.dtype == np.int64 and step.is_constant:
            # Exporters write "to the end" as int64's limit, and int32's means the same to Slice.
            is_endless = (ours >= 2**63 - 1) | (ours <= 1 - 2**63)
            is_free |= is_endless & (theirs == np.clip(ours, -(2**31), 2**31 - 1))
        if is_free.any():
            results[at] = np.where(is_free, theirs, ours)
    return results
