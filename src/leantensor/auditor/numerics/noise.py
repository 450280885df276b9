"""The one engine that perturbs: what would another right implementation have given?

It knows no operator. Each step's error model says what may differ, and by how much.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType, float_info, kind_of
from leantensor.auditor.numerics.deviation import (
    furthest,
    is_float,
    roundoff,
    typical_size,
    underflow,
)
from leantensor.auditor.numerics.limits import node_limits
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.kernels.cpu.scores import NOISE_LANES, add_noise
from leantensor.program.dtypes import as_type, value_range
from leantensor.program.error_models import Arithmetic
from leantensor.program.manner import Manner, computing
from leantensor.program.operator import round_results
from leantensor.program.values import Value

MARGIN = 4.0
"""How much further than the noise a right result may lie, in the L2 norm."""
PROBES = (1, -1, np.inf, -np.inf)
"""What to try in the place of a value that could be anything."""

# What an operator may raise when an operand is not quite what the model computes.
_REFUSALS = (ValueError, IndexError, TypeError, NotImplementedError, OverflowError)
_NOISE_PERIOD = 65_521  # a prime, so that no two rows of a tensor get the same noise
_FLOOR_NOISE = 4 * 2.0**-24
_NARROW_NOISE = 1.5  # roundings; less would mostly be rounded away again
# Runtimes requantise a bias or a scale, which moves a result by up to this share of a step.
_LEAN = 0.02
# Rounding to a level is off by 0.29 steps on average, which one step in every tenth value covers.
LEVEL_RUNS = 10
"""How many noisy runs it takes for each stored level to have moved once."""
# The largest of ordinary activations, in medians. An outlier past it excuses nothing.
_ORDINARY_RANGE = 24
_MANY_TERMS = 2**13
_BLOCK, _LITTLE = 32, 0.02


@functools.cache
def _noise(dtype: DType) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, _NOISE_PERIOD + NOISE_LANES).astype(dtype)


def jitter(
    x: Array,
    size: float,
    rng: np.random.Generator,
    like: DType | None = None,
    *,
    may_overwrite: bool = False,
) -> Array:
    """Each element times 1 ± up to `size`, in float32 or float64.

    With `like`, results stay in that type's range, and a value that needs only half of its digits
    is taken to be exact: noise in `1 - mask`, times -1e38, would explain anything.
    """
    work = FLOAT64 if like is None or x.dtype == FLOAT64 else FLOAT32
    splitter, largest = 0.0, float(float_info(x.dtype if like else work).max)
    if like is not None:
        splitter = 2.0 ** (float_info(work).nmant - float_info(like).nmant // 2) + 1
    start = int(rng.integers(_NOISE_PERIOD))
    values = as_type(x, work)
    in_place = may_overwrite or values is not x
    return add_noise(values, _noise(work), start, size, splitter, largest, in_place=in_place)


def rerun(
    step: Step, operands: Sequence[Value] | None = None, manner: Manner | None = None
) -> Results | None:
    """The step in a manner, or in float64 and unrounded on other `operands`. None if it fails."""
    with suppress(*_REFUSALS), computing(manner or Manner()):
        if step.operator and operands is None:
            return step.operator.run(step.operands)
        if step.operator and operands is not None:
            return step.operator.run_wide(operands, like=step.operands)[0]
    return None


def changed(step: Step, change: Callable[[Array], Array], only: Sequence[int] = ()) -> list[Value]:
    """The operands, with the floats that are data, or `only` these, passed through `change`."""
    chosen = set(only or range(len(step.operands))).difference(step.model.settings)
    with np.errstate(all="ignore"):
        return [
            np.asarray(change(x)) if at in chosen and is_float(x) else x
            for at, x in enumerate(step.operands)
        ]


def rounded_operands(step: Step, size: float) -> Iterator[list[Value]]:
    """The operands, each off by about `size`, in as many ways as it takes to see what that does."""
    rng = np.random.default_rng(0)
    if step.model.pointwise:  # One at a time: scaling a and b alike would hide that a - b cancels.
        floats = (at for at, x in enumerate(step.operands) if is_float(x))
        return (changed(step, lambda x: x.astype(FLOAT64) * (1 + size), [at]) for at in floats)
    return (changed(step, lambda x: jitter(x, size * 3**0.5, rng)) for _ in range(6))


def as_if_quantised(x: Array, rng: np.random.Generator) -> Array:
    """Activations after a runtime has rounded each row to 8 bits, if they are ordinary."""
    peaks = np.abs(np.nan_to_num(np.atleast_1d(x).astype(FLOAT64))).max(
        -1, keepdims=True, initial=0
    )
    half_step = np.minimum(peaks, _ORDINARY_RANGE * typical_size(x)) / 254
    return np.asarray(x + (half_step * rng.uniform(-1, 1, x.shape)).reshape(x.shape), x.dtype)


def _as_if_in_blocks(step: Step, at: int, rng: np.random.Generator) -> Array | None:
    """An operand rounded to 8 bits a block at a time, outliers and all, if that costs little."""
    x = step.operands[at]
    if not x.ndim or not x.size or x.shape[-1] % _BLOCK:
        return None
    blocks = x.reshape(-1, _BLOCK).astype(FLOAT64)
    noise = np.abs(blocks).max(1, keepdims=True) / 254 * rng.uniform(-1, 1, blocks.shape)
    noisy = np.asarray((blocks + noise).reshape(x.shape), x.dtype)
    moved = rerun(replace(step, operands=changed(step, lambda _: noisy, [at])))
    exact = rerun(step)
    return noisy if moved and exact and furthest(moved[0], exact[0]).error <= _LITTLE else None


def probed(x: Array, places: Array, probe: float) -> Array:
    lowest, highest = (-1e4, 1e4) if is_float(x) else value_range(x.dtype)
    value = min(max(probe, lowest, -(2**15)), highest, 2**15)
    return np.where(places, np.asarray(value).astype(x.dtype), x)


def without_nan(values: Sequence[Value], probe: float) -> list[Value]:
    return [probed(x, np.isnan(x), probe) if has_nan(x) else x for x in values]


def has_nan(value: Value) -> bool:
    with np.errstate(all="ignore"):
        return is_float(value) and bool(value.size) and bool(np.isnan(value.min()))


class Probe:
    """A rule that puts another value wherever one is undefined, or else wherever one is NaN."""

    def __init__(self, subject: Subject, probe: float, *, of_nan: bool) -> None:
        self._subject, self._probe, self._of_nan = subject, probe, of_nan
        self.has_probed = False

    def __call__(self, step: Step) -> None:
        if self._of_nan and any(map(has_nan, step.operands)):
            step.operands, self.has_probed = without_nan(step.operands, self._probe), True
        self._subject.compute(step, inside=self)
        for at, places in () if self._of_nan else step.open_places.items():
            step.outputs[at] = probed(step.outputs[at], places, self._probe)
            self.has_probed = True


class Noise:
    """A rule that computes each node as another right kernel might.

    The first two runs are cheap, and so is a light one. Others also round the operands of sums,
    and add plainly. `computed_in` is a narrower type that the backend is known to use. With
    `stored`, all operands are rounded copies of truer values: by one step of a narrow type, or this
    many of a wide one.
    """

    def __init__(
        self,
        subject: Subject,
        run: int,
        computed_in: DType | None = None,
        stored: float = 0,
        is_light: bool = False,
    ) -> None:
        self._subject, self._run, self._narrower, self._stored = subject, run, computed_in, stored
        self._rng = np.random.default_rng(run)
        self._is_thorough = run > 1 and (bool(stored) or not is_light)
        self._dequantised: set[str] = set()
        self.takes_steps = False  # so that one step of a result is no sign of a fault
        self.steps_levels = False  # of weights
        self.has_choices = False  # so that a rare run may differ far more than the others

    def __call__(self, step: Step) -> None:
        model, operator, exact = step.model, step.operator, step.operands
        self.has_choices |= step.has_bodies or model.chooses or _chooses(step)
        self.takes_steps |= model.keeps_levels
        if step.has_bodies or step.is_random:
            return self._subject.compute(step, inside=self)
        operands = [self._operand(step, at) for at in range(len(exact))]
        is_changed = any(a is not b for a, b in zip(operands, exact, strict=True))
        if is_changed:
            step.operands = round_results(operands, [getattr(x, "dtype", None) for x in exact])
        with suppress(*_REFUSALS), computing(self._manner(step)):
            # Beside activations of 8 bits, the digits of float64 would only cost time.
            if operator and is_changed and not model.quantises:
                step.settle(round_results(*operator.run_wide(operands, like=step.operands)))
            elif operator:
                step.settle(operator.run(step.operands))
        if step.results is None:
            self._subject.compute(step)
        if model.arithmetic is Arithmetic.ROUNDS and step.results:
            step.results = [self._result(step, x) if is_float(x) else x for x in step.results]
        if model.blur and step.results:
            x = step.results[0]
            noise = model.blur(step.call) * self._rng.standard_normal(x.shape, FLOAT32)
            step.results[0], self.takes_steps = np.asarray(x + noise, x.dtype), True
        is_passed_on = model.arithmetic is Arithmetic.MOVES and self._reads_steps(step, 0)
        if (model.converts and model.levels) or is_passed_on:
            self._dequantised.update(step.node.writes)
        jumps = model.levels or (model.arithmetic is Arithmetic.DISCRETE and not model.converts)
        self.takes_steps |= model.arithmetic is Arithmetic.QUANTIZES or bool(self._stored and jumps)
        return None

    def _manner(self, step: Step) -> Manner:
        model, is_due = step.model, self._is_thorough and self._run % 2 == 0
        is_plain = is_due and model.sums and not (model.multiplies and _is_short(step))
        is_wide = all(x.itemsize == 4 for x in step.operands if is_float(x))
        lean = self._rng.uniform(-_LEAN, _LEAN)
        return Manner(plainly_in=FLOAT32 if is_plain and is_wide else None, lean=lean)

    def _reads_steps(self, step: Step, at: int) -> bool:
        return not self._dequantised.isdisjoint(step.node.operands[at : at + 1])

    def _operand(self, step: Step, at: int) -> Value:
        x, model = step.operands[at], step.model
        if self._stored and _holds_levels(step, at):
            self.steps_levels |= step.node.operands[at] in step.constants
            return _stepped(x, model.level_bits, self._run)
        if not is_float(x) or at in model.settings:
            return x
        # If one factor of a product is quantised, a runtime may quantise the other too.
        is_other = model.multiplies and at < 2 and self._reads_steps(step, 1 - at)
        if at in model.quantises or (is_other and not self._reads_steps(step, at)):
            in_blocks = _as_if_in_blocks(step, at, self._rng) if self._run % 2 else None
            return as_if_quantised(x, self._rng) if in_blocks is None else in_blocks
        rounds, dtype = model.arithmetic is Arithmetic.ROUNDS, self._type_of(x)
        size = (2 if dtype.itemsize < 4 else self._stored or 2) * roundoff(dtype)
        if (large := _large_factor(step)) is not None and at < 2:
            if at == large:
                return x
            size *= 2**0.5  # for both, since each term has one element of either
        if self._stored and (rounds or dtype.itemsize < 4):
            # What a cast reads is rounded again, so less than a subnormal step would be lost.
            tiny = underflow(dtype) * (1 if model.converts else 0.5 / MARGIN)
            return x if _is_exact(x) else _as_operand(self._restored(x, size, tiny), x, rounds)
        if dtype != x.dtype or (self._is_thorough and rounds and not model.pointwise):
            return _as_operand(jitter(x, size, self._rng, dtype), x, rounds)
        return x

    def _restored(self, x: Array, size: float, tiny: float) -> Array:
        """A value that it may be the rounded copy of."""
        if x.itemsize >= 4:
            return jitter(x, size, self._rng, x.dtype)
        signs = 2 * self._rng.integers(2, size=x.shape, dtype=np.int8) - 1
        return np.asarray(jitter(x, size, self._rng) + tiny * signs)

    def _result(self, step: Step, x: Array) -> Array:
        dtype = self._type_of(x)
        eps, _, typical = node_limits(step, dtype)
        size = eps * (typical / 2 if dtype.itemsize >= 4 else _NARROW_NOISE)
        noisy = jitter(x, size, self._rng, dtype, may_overwrite=_is_its_own(step, x))
        if step.model.near_one and self._stored and dtype.itemsize >= 4:
            noisy = noisy + eps * self._rng.uniform(-1, 1, x.shape) * (x != 0)
        elif step.model.near_one and dtype.itemsize < 4:  # It is computed in float32 at best.
            noisy = noisy + _FLOOR_NOISE * self._rng.uniform(-1, 1, x.shape) * (x != 0)
        if step.model.tabulates and self._reads_steps(step, 0):
            # A table's steps may all lean one way.
            steps = self._rng.uniform(-1, 1, x.shape) + self._rng.uniform(-0.5, 0.5)
            noisy = noisy + steps / 255 * x.max(initial=0)
        return as_type(np.asarray(noisy), x.dtype)

    def _type_of(self, x: Array) -> DType:
        narrower = self._narrower
        return narrower if narrower is not None and narrower.itemsize < x.itemsize else x.dtype


def _is_its_own(step: Step, result: Array) -> bool:
    """Whether it is large, and no other tensor would see it change."""
    if not step.operator or step.operator.keeps_results or step.source or len(step.outputs) > 1:
        return False
    are_apart = (
        x is None or (isinstance(x, np.ndarray) and not np.may_share_memory(x, result))
        for x in step.operands
    )
    return result.size > _MANY_TERMS and result.flags.writeable and all(are_apart)


def _is_short(step: Step) -> bool:
    """A plain product is slow, and over a few terms no further off than the noise."""
    return np.shape(step.operands[0])[-1:] < (_MANY_TERMS,)


def _as_operand(noisy: Array, exact: Array, may_be_wide: bool) -> Array:
    if noisy.dtype == exact.dtype:  # `jitter` has kept it in range.
        return noisy
    with np.errstate(all="ignore"):
        fits = np.isfinite(np.asarray(noisy, exact.dtype))
        return np.where(fits, noisy, exact).astype(FLOAT64 if may_be_wide else exact.dtype)


def _is_exact(x: Array) -> bool:
    """A mask or a counter, which no conversion rounds."""
    for values in (x.flat[:_BLOCK], x):
        with np.errstate(all="ignore"):
            is_small = np.abs(values) <= 256
            is_mask = (values < -256) & (values == values.min(initial=0))
            if not np.all((is_small | is_mask) & (np.floor(values) == values)):
                return False
    return bool(np.any(x))


def _large_factor(step: Step) -> int | None:
    """A product's weight, if noise in its other factor does the same for far less work."""
    factors = step.operands[:2]
    if not (step.model.multiplies and len(factors) == 2 and all(map(is_float, factors))):
        return None
    small, large = sorted(factors, key=np.size)
    if large.size < max(_MANY_TERMS, 4 * small.size) or _is_exact(small):
        return None
    is_normal = typical_size(large) * roundoff(large.dtype) > underflow(large.dtype)
    return int(large is factors[1]) if is_normal and small.any() else None


def _chooses(step: Step) -> bool:
    """Whether a small change of an operand may make a result jump."""
    floats, arithmetic = sum(map(is_float, step.operands)), step.model.arithmetic
    if arithmetic is Arithmetic.MOVES:  # such as the gradient of a Relu, or an order
        return floats > 1 or (floats > 0 and len(step.node.outputs) > 1)
    return floats > 0 and arithmetic is not Arithmetic.ROUNDS


def is_quantised(value: Value) -> bool:
    return (
        isinstance(value, np.ndarray)
        and (value.itemsize == 1 if is_float(value) else kind_of(value.dtype) == "integer")
        and value.itemsize <= 2
    )


def _holds_levels(step: Step, at: int) -> bool:
    x = step.operands[at]
    # Of an unknown operator, only zero points are as small as a vector.
    is_data = at in step.model.levels if step.operator else np.ndim(x) > 1
    return (
        is_data
        and isinstance(x, np.ndarray)
        and kind_of(x.dtype) != "bool"
        and (is_quantised(x) or bool(step.operator))
    )


def _stepped(x: Array, bits: int | None, run: int) -> Array:
    """Some of the levels, one step up or down. A byte may hold several of `bits` each.

    The runs take them in turn, since one huge activation can make a single level count.
    """
    if is_float(x):
        return _as_operand(jitter(x, 2 * roundoff(x.dtype), np.random.default_rng(run)), x, False)
    rng, period = np.random.default_rng(x.size), 2 * LEVEL_RUNS

    def moved(levels: Array, least: Any, most: Any) -> Array:
        draws = rng.integers(period, size=x.shape, dtype=np.int8) - np.int8(2 * run % period)
        steps = (draws == 0).astype(np.int8) - (draws == 1)
        wide = levels.astype(np.int32 if x.itemsize <= 2 else np.int64)
        is_inside = np.where(steps > 0, wide < most, wide > least)
        return np.asarray(wide + np.where(is_inside, steps, -steps)).astype(x.dtype)

    if bits and bits < 8 and x.dtype == np.uint8:
        fields = (
            moved((x >> at) & (2**bits - 1), 0, 2**bits - 1) << at for at in range(0, 8, bits)
        )
        return np.asarray(sum(fields), np.uint8)
    return moved(x, *value_range(x.dtype))
