"""Images whose channels come last, and tokens whose heads lie side by side."""

from collections.abc import Callable

import numpy as np

from leantensor.arrays.dtypes import Array


def with_channels_first(function: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    """Apply a function of (sample, channel, ...) arrays, and keep the layout of `x`."""
    if not channels_last:
        return function(x)
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1)


def split_heads(x: Array, heads: int) -> Array:
    """From (batch, token, width) to (batch, head, token, head size)."""
    batch, tokens, width = x.shape
    if heads <= 0 or width % heads:
        raise ValueError(f"a width of {width} does not divide into {heads} heads")
    return x.reshape(batch, tokens, heads, width // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)
