"""Operators that rearrange a tensor. Where NumPy can, the result is a view."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.axes import Ints, along, ints, positive_axes
from leantensor.graph.operators.registry import operator
from leantensor.program.dtypes import round_to, zero
from leantensor.program.error_models import DISCRETE, MOVES


@operator("Identity", MOVES.but(converts=True))
def identity(value: Any) -> Any:
    return value


@operator("Shape", DISCRETE.but(reads_shape=True))
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", DISCRETE.but(reads_shape=True))
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape", MOVES)
def reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    lengths = ints(shape)
    if min(lengths, default=0) < -1:
        raise ValueError(f"cannot reshape to {list(lengths)}")
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(lengths)])


@operator("Flatten", MOVES)
def flatten(x: Array, *, axis: int) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis is {axis}, but must be between {-x.ndim} and {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", MOVES)
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(None if axes is None else ints(axes))


@operator("Unsqueeze", MOVES)
def unsqueeze(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, ints(axes))


@operator("Transpose", MOVES)
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm or None)


@operator("Expand", MOVES.but(sizes=(1,)))
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))


@operator("Tile", MOVES.but(sizes=(1,)), since=6)
def tile(x: Array, repeats: Array) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"repeats is {repeats.tolist()}, but must have {x.ndim} values")
    return np.tile(x, ints(repeats))


@operator("Concat", MOVES, since=4)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@operator("Split", MOVES, since=2)
def split_tensor(
    x: Array,
    split: Ints | None = None,
    *,
    axis: int,
    output_count: int,
    num_outputs: int | None = None,
) -> tuple[Array, ...]:
    if split is not None and ints(split):
        return tuple(split_by_sizes(x, ints(split), axis))
    count = num_outputs or output_count
    size = -(-x.shape[axis] // count)
    return tuple(x[along(axis, x.ndim, slice(i * size, (i + 1) * size))] for i in range(count))


def split_by_sizes(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"cannot split a length of {x.shape[axis]} into {list(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[along(axis, x.ndim, slice(start, end))] for start, end in edges]


@operator("Slice", MOVES)
def slice_tensor(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Any:
    count = len(ints(starts))
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        range(count) if axes is None else positive_axes(axes, x.ndim),
        ints(starts),
        ints(ends),
        (1,) * count if steps is None else ints(steps),
        strict=True,
    ):
        # Going backwards from before the first element, ONNX takes that element; Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@operator("Pad", MOVES.but(sizes=(1,)), since=2)
def pad(
    x: Array,
    pads: Ints,
    value: Array | float | None = None,
    axes: Array | None = None,
    *,
    mode: str,
) -> Array:
    padded_axes, amounts = positive_axes(axes, x.ndim), ints(pads)
    count = len(padded_axes)
    if len(amounts) != 2 * count:
        raise ValueError(f"pads is {list(amounts)}, but must have {2 * count} values")
    shape, widths = list(x.shape), [(0, 0)] * x.ndim
    for axis, before, after in zip(padded_axes, amounts[:count], amounts[count:], strict=True):
        shape[axis] += before + after
        widths[axis] = max(before, 0), max(after, 0)
        # A negative amount crops, and it does so first.
        kept = slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        x = x[along(axis, x.ndim, kept)]
    if not any(before or after for before, after in widths):
        return x
    if mode != "constant":
        numpy_mode: Any = choose("mode", mode, reflect="reflect", edge="edge", wrap="wrap")
        return np.asarray(np.pad(x, widths, numpy_mode))
    given = np.asarray(() if value is None else value)
    fill = round_to(given, x.dtype).reshape(()) if given.size else zero(x.dtype)
    result = np.full(shape, fill, x.dtype)
    inside = (slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True))
    result[tuple(inside)] = x
    return result


@operator("DepthToSpace", MOVES)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    samples, depth, height, width = x.shape
    channels = depth // blocksize**2
    if choose("mode", mode, DCR=True, CRD=False):
        blocks = x.reshape(samples, blocksize, blocksize, channels, height, width)
        blocks = blocks.transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(samples, channels, blocksize, blocksize, height, width)
        blocks = blocks.transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(samples, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth", MOVES)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    samples, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(samples, channels, height, blocksize, width, blocksize)
    order = choose("mode", mode, DCR=(0, 3, 5, 1, 2, 4), CRD=(0, 1, 3, 5, 2, 4))
    return blocks.transpose(order).reshape(samples, channels * blocksize**2, height, width)


@operator("Trilu", MOVES)
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(k.item(), -rows), columns)
    if upper:
        return np.where(np.tri(rows, columns, diagonal - 1, dtype=bool), zero(x.dtype), x)
    return np.where(np.tri(rows, columns, diagonal, dtype=bool), x, zero(x.dtype))
