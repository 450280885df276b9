"""Round float weights to levels."""

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, DType

_TINY = np.finfo(np.float32).tiny
_SHRINKS = (1.03, 0.98, 0.93)
_MORE_SHRINKS = (1.09, 1.06, 1.03, 1.0, 0.97, 0.94, 0.9)  # so that one fits an important element


def by_channel(weight: Array, axis: int, dtype: DType, span: int) -> tuple[Array, Array, int]:
    """Levels up to `span` either side of a zero point, a scale for each channel, and that point."""
    others = tuple(x for x in range(weight.ndim) if x != axis % weight.ndim)
    peaks = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))
    # A channel of zeros takes an ordinary scale, or its bias would not fit in int32.
    scales = np.where(peaks > 0, np.maximum(peaks, peaks.max() * 2**-16), peaks.max() or 1)
    scales = np.maximum(scales.astype(FLOAT32) / span, _TINY)
    zero = span + 1 if dtype == np.uint8 else 0
    return (np.rint(weight / scales) + zero).astype(dtype), scales.reshape(-1), zero


def by_block(
    weight: Array, bits: int, block: int, importance: Array | None = None
) -> tuple[Array, Array, Array]:
    """MatMulNBits' packed levels, scales and packed zero points, for a weight of [K, N].

    `importance` is what a squared error costs in each of the K rows.
    """
    depth, width = weight.shape
    costs = np.ones(depth) if importance is None else importance
    costs = np.pad(costs.astype(FLOAT32), (0, -depth % block)).reshape(-1, block)
    blocks = np.pad(weight.T.astype(FLOAT32), ((0, 0), (0, -depth % block))).reshape(
        width, -1, block
    )
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    top, least = 2**bits - 1, np.full(low.shape, np.inf, FLOAT32)
    zeros = np.rint(-low / np.maximum((high - low) / top, _TINY)).clip(0, top)
    best = scales = np.maximum((high - low) / top, _TINY)

    def steps(sizes: Array) -> Array:
        rounded = np.rint(blocks / sizes[..., None])
        return np.asarray(rounded.clip(-zeros[..., None], top - zeros[..., None], out=rounded))

    # With few levels, a finer scale that clips a block's ends is often nearer to it.
    shrinks = () if bits == 8 else _SHRINKS if importance is None else _MORE_SHRINKS
    for tried in (scales * np.float32(x) for x in shrinks):
        levels = steps(tried)
        weighted = levels * costs
        along, squares = (np.einsum("ijk,ijk->ij", weighted, x) for x in (blocks, levels))
        fitted = np.maximum(along / np.maximum(squares, _TINY), _TINY)
        is_better = (error := -along * fitted) < least
        least, best = np.minimum(error, least), np.where(is_better, fitted, best)
    return _packed(steps(best) + zeros[..., None], bits), best, _packed(zeros, bits)


def _packed(levels: Array, bits: int) -> Array:
    """Along the last axis, lowest bits first."""
    each = 8 // bits
    padding = [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % each)]
    padded = np.pad(levels.astype(np.uint8), padding)
    packed = padded[..., ::each].copy()
    for at in range(1, each):
        packed |= padded[..., at::each] << (at * bits)
    return packed


def covering(low: float, high: float, dtype: DType) -> tuple[float, int]:
    """The scale and the zero point with which a type spans this range, and zero."""
    limits = np.iinfo(dtype)
    low, high = min(low, 0), max(high, 0)
    scale = max((high - low) / (limits.max - limits.min), float(_TINY))
    return scale, limits.min + round(-low / scale)
