"""The geometry of a sliding window, shared by convolution and pooling."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TypeAlias

from leantensor.graph.operators.attributes import choose

Region: TypeAlias = tuple[EllipsisType | slice, ...]


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """Along one axis, window `i` reads the input at `i * stride + tap * dilation - before`."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    def overlap(self, tap: int) -> tuple[slice, slice] | None:
        """The windows in which this tap falls inside the input, and where it falls."""
        offset = tap * self.dilation - self.before
        first = max(-(offset // self.stride), 0)
        last = min((self.length - 1 - offset) // self.stride, self.count - 1)
        if first > last:
            return None
        inputs = slice(first * self.stride + offset, last * self.stride + offset + 1, self.stride)
        return slice(first, last + 1), inputs

    def part(self, start: int, count: int) -> "WindowAxis":
        """Only `count` windows, from window `start` on."""
        return dataclasses.replace(self, before=self.before - start * self.stride, count=count)


def taps(axes: Sequence[WindowAxis]) -> Iterator[tuple[int, Region, Region]]:
    """For each kernel position: its flat index, the windows it counts in, and what it reads.

    Padding is left out of both regions, so no padded copy of the input is needed.
    """
    overlaps = [[axis.overlap(tap) for tap in range(axis.kernel)] for axis in axes]
    for index, combination in enumerate(itertools.product(*overlaps)):
        inside = [overlap for overlap in combination if overlap]
        if len(inside) == len(axes):
            windows, inputs = zip(*inside, strict=True)
            yield index, (..., *windows), (..., *inputs)


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> Sequence[int]:
    if not values:
        return (default,) * count
    if len(values) != count:
        raise ValueError(f"{name} is {list(values)}, but must have {count} values")
    return values


def padding_before(total: int, auto_pad: str) -> int:
    """SAME_UPPER puts the odd element of padding at the end; all else at the beginning."""
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def pads_automatically(auto_pad: str) -> bool:
    return choose("auto_pad", auto_pad, NOTSET=False, VALID=False, SAME_UPPER=True, SAME_LOWER=True)


def window_axes(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    rank = len(lengths)
    kernel_shape = per_axis("the kernel's shape", kernel_shape, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    strides = per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    axes = []
    for length, kernel, stride, dilation, before, after in zip(
        lengths, kernel_shape, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (kernel - 1) * dilation + 1
        slack = length + before + after - span
        if pads_automatically(auto_pad):
            count = -(-length // stride)
            total = max((count - 1) * stride + span - length, 0)
            before = padding_before(total, auto_pad)
            after = total - before
        elif ceil_mode and auto_pad != "VALID":
            count = -(-slack // stride) + 1
            if (count - 1) * stride >= length + before:  # It would start in the padding.
                count -= 1
        else:
            count = slack // stride + 1
        if count < 0:
            raise ValueError(f"a window spanning {span} does not fit a padded {slack + span}")
        axes.append(WindowAxis(length, kernel, stride, dilation, before, after, count))
    return axes
