"""The ways of changing a set of inputs, each with the hard cases that it aims at."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.explore.space import Sizes, Use
from leantensor.program import hard_cases as cases
from leantensor.program.dtypes import value_range
from leantensor.program.hard_cases import HardCase

_WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512)  # of vectors and blocks
_LONG = 2049


class OtherValues(NamedTuple):
    """One that is not `is_near` leaves the range of the example, so that must be generated."""

    label: str
    uses: tuple[Use, ...]
    make: Callable[[Array, Generator], Any]  # Floats come in float64.
    aims: tuple[HardCase, ...] = ()
    is_near: bool = False
    seeks_calm: bool = False  # Of many drafts, the one that leaves the outputs smallest is taken.

    def of(self, x: Array, use: Use, rng: Generator) -> Array:
        made = np.asarray(self.make(x.astype(FLOAT64) if use == "floats" else x, rng))
        if use == "integers":
            low, high = value_range(x.dtype)
            made = made.astype(np.int64).clip(int(low), min(int(high), 2**62))
        with np.errstate(all="ignore"):
            return np.broadcast_to(made, x.shape).astype(x.dtype)


class OtherSizes(NamedTuple):
    label: str
    size: Callable[[int, Generator], int]
    aims: tuple[HardCase, ...] = ()
    is_shared: bool = False  # whether one draw serves every axis
    is_for_one: bool = False  # or else for all axes at once

    def drafts(self, free: Sizes, rng: Generator) -> Iterator[dict[Hashable, int]]:
        """The best first. A model may insist on a multiple, or on the size of one axis."""
        dims = [list(free)[at] for at in rng.permutation(len(free))]
        wanted = {x: int(self.size(free[x], rng)) for x in dims}
        wanted = dict.fromkeys(dims, wanted[dims[0]]) if self.is_shared else wanted
        alone = [{x: wanted[x]} for x in dims]
        yield from [wanted] * (not self.is_for_one)
        for sizes in alone[:1] if self.is_for_one else ():
            yield sizes
            yield {x: size + -size % 32 for x, size in sizes.items()}
        yield from alone


def _some_of(x: Array, rng: Generator, count: int) -> Array:
    """Only this many of its own values."""
    return np.asarray(rng.choice(rng.choice(x.ravel(), count), x.shape))


def _half(x: Any, rng: Generator, other: Any) -> Array:
    return np.asarray(np.where(rng.random(x.shape) < 0.5, other, x))


def _zero_in(x: Array) -> Any:
    return np.clip(0, x.min(), x.max())


def _is_inside(shape: tuple[int, ...], rng: Generator) -> Array:
    """Each row has a length of its own, and the first is full."""
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True) if shape else np.ones(1)
    lengths.flat[: lengths.size > 1] = shape[-1:]
    return np.asarray(np.arange(shape[-1]) < lengths) if shape else np.array(True)


def _one_channel(x: Array, rng: Generator, times: float) -> Array:
    axis = 1 if x.ndim == 4 else -1
    factors = np.ones(x.shape)
    if x.ndim:
        np.moveaxis(factors, axis, 0)[rng.integers(x.shape[axis])] = times
    return np.asarray(x * factors)


def _lengths(x: Array, rng: Generator) -> Array:
    made = np.asarray(rng.integers(1, max(x.max(), 1), x.shape, endpoint=True))
    made.flat[: x.size > 1] = x.max()
    return made


def _around(power: int) -> Callable[[Array, Generator], Array]:
    """Odd, so that float32 cannot hold them. Some stay small, as a divisor or an index must."""
    return lambda x, rng: _half(
        rng.integers(1, 9, x.shape), rng, rng.integers(2**power, 2 ** (power + 1), x.shape) | 1
    )


def _by(*factors: float) -> Callable[[Array, Generator], Array]:
    return lambda x, rng: x * rng.choice(factors)


_F: tuple[Use, ...] = ("floats",)
_I: tuple[Use, ...] = ("integers",)
_IDS: tuple[Use, ...] = ("ids",)
_DATA: tuple[Use, ...] = ("floats", "ids")
VALUES = (
    OtherValues("with ties", _DATA, lambda x, rng: _some_of(x, rng, 3), (cases.TIES,), True),
    OtherValues("of unequal lengths", ("lengths",), _lengths, (cases.UNEQUAL_LENGTHS,), True),
    OtherValues("padded", ("mask",), lambda x, rng: _is_inside(x.shape, rng), (), True),
    OtherValues(
        "padded on the left",
        ("mask",),
        lambda x, rng: _is_inside(x.shape, rng)[..., ::-1],
        (),
        True,
    ),
    OtherValues("without padding", ("mask",), lambda *_: 1, (), True),
    OtherValues("with zeros", _F, lambda x, rng: _half(x, rng, _zero_in(x)), (cases.ZEROS,), True),
    OtherValues(
        "ending in zeros",
        _F,
        lambda x, rng: np.where(_is_inside(x.shape, rng), x, _zero_in(x)),
        (cases.ZEROS,),
        True,
    ),
    OtherValues(
        "all alike",
        _DATA,
        lambda x, rng: _some_of(x, rng, 1),
        (cases.REPEATS, cases.TIES, cases.OFFSET),
        True,
    ),
    OtherValues("shuffled", _DATA, lambda x, rng: rng.choice(x.ravel(), x.shape), (), True),
    OtherValues(
        "at its extremes", _DATA, lambda x, rng: rng.choice([x.min(), x.max()], x.shape), (), True
    ),
    OtherValues("rescaled a little", _F, _by(0.25, 0.5, 2), (), True),
    # Elsewhere, its own share of the results would hide what it does to its neighbours.
    OtherValues(
        "with an outlier where it counts least",
        _F,
        lambda x, rng: _one_channel(x, rng, 2**12),
        (cases.OUTLIER,),
        seeks_calm=True,
    ),
    OtherValues(
        "with an outlier", _F, lambda x, rng: _one_channel(x, rng, 2**12), (cases.OUTLIER,)
    ),
    OtherValues("scaled by 16", _F, _by(16), (cases.FAR_BELOW,)),
    OtherValues("scaled by 1/16", _F, _by(1 / 16)),
    OtherValues(
        "spread over ±100",
        _F,
        lambda x, rng: rng.uniform(-100, 100, x.shape),
        (cases.FAR_BELOW, cases.FAR_ABOVE),
    ),
    OtherValues("scaled by 256", _F, _by(256), (cases.LARGE, cases.FAR_ABOVE)),
    OtherValues("made tiny", _F, _by(2**-13, 2**-14), (cases.TINY,)),
    OtherValues("far from zero", _F, lambda x, rng: x + rng.choice([-100, 100]), (cases.OFFSET,)),
    OtherValues(
        "in halves", _F, lambda x, _: np.rint(3 * x) / 2, (cases.HALVES, cases.TIES, cases.ZEROS)
    ),
    OtherValues(
        "in zeros and ones",
        ("floats", "integers"),
        lambda x, rng: rng.random(x.shape) < 0.75,
        (cases.ZEROS,),
    ),
    OtherValues("negated", _F, _by(-1)),
    OtherValues("made positive", _F, lambda x, _: abs(x) + 1),
    OtherValues("made negative", _F, lambda x, _: -abs(x) - 1, (cases.NEGATIVE,)),
    OtherValues("of either sign", _I, lambda x, rng: rng.integers(-7, 8, x.shape), (cases.SIGNED,)),
    OtherValues("up to 100", _I, lambda x, rng: rng.integers(1, 100, x.shape)),
    OtherValues("past 2^24", _I, _around(24), (cases.PAST_FLOAT32,)),
    OtherValues("near 2^31", _I, _around(30), (cases.PAST_FLOAT32, cases.PAST_INT32)),
    OtherValues("past 2^31", _I, _around(32), (cases.PAST_INT32,)),
    OtherValues(
        "without its largest value", _IDS, lambda x, _: x.clip(max=np.unique(x)[-2:][0]), (), True
    ),
    OtherValues(
        "without its smallest value", _IDS, lambda x, _: x.clip(min=np.unique(x)[:2][-1]), (), True
    ),
)
SIZES = (
    OtherSizes("of 1", lambda *_: 1, (cases.SINGLE,)),
    OtherSizes("odd", lambda _, rng: rng.choice([3, 5, 7, 11, 13])),
    OtherSizes("equal", lambda n, rng: rng.choice([n, 3, 4, 8]), (cases.SQUARE,), is_shared=True),
    OtherSizes(
        "just past a width", lambda _, rng: rng.choice(_WIDTHS) + 1, (cases.TAIL,), False, True
    ),
    OtherSizes(
        "just short of a width", lambda _, rng: rng.choice(_WIDTHS) - 1, (cases.TAIL,), False, True
    ),
    OtherSizes("of a width", lambda _, rng: rng.choice(_WIDTHS), (cases.SQUARE,), False, True),
    OtherSizes("one axis of 1", lambda *_: 1, (cases.SINGLE,), False, True),
    OtherSizes("long", lambda n, _: max(_LONG, 2 * n + 1), (), False, True),
)
