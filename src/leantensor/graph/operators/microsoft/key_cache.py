"""How GroupQueryAttention keeps keys and values: all or the latest, as floats or as levels."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from leantensor.arrays.dtypes import Array, DType, float_info
from leantensor.program.dtypes import widen
from leantensor.program.manner import to_steps
from leantensor.program.operator import UnsupportedOperatorError

_INT8, _INT4 = np.dtype(np.int8), np.dtype(ml_dtypes.int4)
STORED_AS: dict[int, DType] = {4: np.dtype(np.uint8), 8: _INT8}
_TIE_ROUNDINGS = 4  # of a head's largest element, which a rotation mixes with the others


class NewTokens(NamedTuple):
    """Where each sequence's new tokens start and end. Any further tokens are padding."""

    starts: Array
    ends: Array


def held(lengths: Array, capacity: int, window: int) -> Array:
    """How many of its latest tokens a window-sized cache holds. When full it drops all it can."""
    stride = capacity - window + 1
    return np.asarray(lengths + np.minimum((capacity - lengths) // stride, 0) * stride)


def appended(past: Array | None, new: Array, spans: NewTokens, least: int) -> Array:
    """A cache of at least `least` slots, with each sequence's new tokens from its start on."""
    slots, most = 0 if past is None else past.shape[2], spans.starts.max(initial=0)
    if most > slots:
        raise ValueError(f"a cache of {slots} slots cannot hold {most} earlier tokens")
    cache = np.zeros((*new.shape[:2], max(slots, least), new.shape[3]), new.dtype)
    for sample, (start, end) in enumerate(zip(*spans, strict=True)):
        if past is not None:
            cache[sample, :, :start] = past[sample, :, :start]
        cache[sample, :, start:end] = new[sample, :, : end - start]
    return cache


def moved(cache: Array, starts: Array, ends: Array, slots: int) -> Array:
    """These slots of each sequence, at the front of a cache of `slots`."""
    result = np.zeros((*cache.shape[:2], slots, cache.shape[3]), cache.dtype)
    for sample, (start, end) in enumerate(zip(starts, ends, strict=True)):
        result[sample, :, : end - start] = cache[sample, :, start:end]
    return result


class CacheFormat(NamedTuple):
    """Floats, or signed levels with a scale. Those of 4 bits are stored plus 8, two in a byte."""

    scale: Array | None
    bits: int
    declared: DType  # of the keys and values before they are stored

    def encode(self, x: Array, others: Array | None = None) -> Array:
        """Where a value is within rounding of a tie, it takes the side that it has in `others`."""
        if self.scale is None:
            return x
        steps = x / self._steps(x.shape[1], x.dtype)
        zero = np.zeros((), _INT8)
        levels = to_steps(steps.copy(), zero, _INT4 if self.bits == 4 else _INT8).astype(_INT8)
        if others is not None:
            theirs, peaks = self._levels(others), np.abs(x).max(-1, keepdims=True)
            width = _TIE_ROUNDINGS * float(float_info(self.declared).eps) * peaks
            is_tie = np.abs(theirs - steps) <= 0.5 + width / self._steps(x.shape[1], x.dtype)
            levels = np.where(is_tie, theirs, levels)
        if self.bits == 8:
            return levels
        halves = (levels + 8).astype(np.uint8)
        return np.asarray(halves[..., ::2] | halves[..., 1::2] << 4)

    def decode(self, cache: Array, work: DType) -> Array:
        if self.scale is None:
            return cache
        return np.asarray(self._levels(cache) * self._steps(cache.shape[1], work))

    def check(self, past: Array | None) -> None:
        if self.bits and past is not None and past.dtype != STORED_AS[self.bits]:
            raise UnsupportedOperatorError(
                f"a cache of {past.dtype} with {self.bits} bits is not supported"
            )

    def _levels(self, cache: Array) -> Array:
        if self.bits == 8:
            return cache
        pairs = np.stack([cache & 15, cache >> 4], -1).astype(_INT8) - 8
        return np.asarray(pairs.reshape(*cache.shape[:-1], 2 * cache.shape[-1]))

    def _steps(self, heads: int, work: DType) -> Array:
        scale: Array = widen(self.scale, work)
        return scale.reshape(heads if scale.size > 1 else 1, 1, -1)
