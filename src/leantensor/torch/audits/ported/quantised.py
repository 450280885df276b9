"""Quantised layers as plain operations, and how far rounding to their levels moves a value."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.arrays.torch_internals import outside_modes
from leantensor.program import error_models, manner
from leantensor.program.error_models import Call, ErrorModel

Blur = Callable[[Call], Array | float]
Quantise = Callable[[Tensor, "Levels"], Tensor]

_OF_A_STEP = 12**-0.5  # the standard deviation of a rounding
_FEWEST_LEVELS, _MOST_STEPS = 7, 255
_ENOUGH_VALUES = 2
_BLOCK, _ROWS = 32, 4  # how much of a weight is looked at


class Levels(NamedTuple):
    """Without a scale, one is chosen to cover each tensor."""

    scale: float | None
    zero_point: int
    lowest: int
    highest: int

    @property
    def error_model(self) -> ErrorModel:
        def blur(call: Call) -> float:
            return _OF_A_STEP * self._covering(call.inputs[0])[0]

        return error_models.QUANTIZES.but(converts=True, blur=blur)

    def rounded(self, tensors: list[Tensor], _: object) -> list[Tensor]:
        x, (scale, zero_point), how = tensors[0], self._covering(tensors[0]), manner.current()
        steps = (x / scale).round() + zero_point
        if how.clipped is not None:  # A range that starts at zero does the work of a ReLU.
            below = (steps < self.lowest - 1) & (zero_point > self.lowest)
            how.clipped.append(float((below | (steps > self.highest + 1)).float().mean()))
        return [
            x if how.unrounded else (steps.clamp(self.lowest, self.highest) - zero_point) * scale
        ]

    def _covering(self, x: Any) -> tuple[float, int]:
        if self.scale is not None:
            return self.scale, self.zero_point
        low, high = min(float(x.min()), 0.0), max(float(x.max()), 0.0)
        scale = (high - low) / self.highest or 1.0
        return scale, round(-low / scale) if np.isfinite(scale) else 0


def emulation_of(func: Any) -> Callable[..., Any] | None:
    """Quantised tensors become floats that lie on their levels. Raises if there is no way."""
    space, name = getattr(func, "namespace", ""), func.__name__.partition(".")[0]
    if space == "aten" and name.startswith("quantized_"):
        raise NotImplementedError(f"{func} cannot be followed")
    if space == "aten":
        return _ATEN.get(name)
    if space != "quantized" or "unpack" in name:
        return None
    base = name.replace("_relu", "")
    if base not in _QUANTIZED:
        raise NotImplementedError(f"{func} cannot be followed")
    return partial(_QUANTIZED[base], F.relu if base != name else lambda x: x)


def _to_levels(
    quantise: Quantise, x: Tensor, scale: Any, zero_point: Any, dtype: Any = torch.quint8
) -> Tensor:
    limits = torch.iinfo(dtype)
    return quantise(x, Levels(float(scale), int(zero_point), limits.min, limits.max))


def _fake(quantise: Quantise, x: Tensor, scale: Any, zero_point: Any, *limits: int) -> Tensor:
    return quantise(x, Levels(float(scale), int(zero_point), *limits))


def _unpacked(packed: Any, unpack: Any = None) -> tuple[Any, ...]:
    with outside_modes():
        found = unpack(packed) if unpack else packed.unpack()
        return tuple(x.dequantize() if x is not None else x for x in found)


def _linear(after: Any, quantise: Quantise, x: Tensor, packed: Any, *levels: Any) -> Tensor:
    weights = _unpacked(packed, torch.ops.quantized.linear_unpack)
    return _to_levels(quantise, after(F.linear(x, *weights)), *levels)


def _dynamic(
    after: Any, quantise: Quantise, x: Tensor, packed: Any, reduce_range: bool = False
) -> Any:
    x = quantise(x, Levels(None, 0, 0, 127 if reduce_range else 255))
    return after(F.linear(x, *_unpacked(packed, torch.ops.quantized.linear_unpack)))


def _half(after: Any, _: Quantise, x: Tensor, packed: Any) -> Any:
    return after(F.linear(x, *_unpacked(packed, torch.ops.quantized.linear_unpack_fp16)))


def _convolution(after: Any, quantise: Quantise, x: Tensor, packed: Any, *levels: Any) -> Tensor:
    settings = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    convolve: Any = F.conv2d if x.ndim == 4 else F.conv3d
    return _to_levels(quantise, after(convolve(x, *_unpacked(packed), *settings)), *levels)


def _plain(function: Any, count: int) -> Callable[..., Tensor]:
    """Of an operator that takes `count` arguments before its result's scale and zero point."""
    return lambda after, quantise, *xs: _to_levels(
        quantise, after(function(*xs[:count])), *xs[count:]
    )


_ATEN: dict[str, Callable[..., Any]] = {
    "quantize_per_tensor": _to_levels,
    "fake_quantize_per_tensor_affine": _fake,
}
_QUANTIZED: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "linear_dynamic": _dynamic,
    "linear_dynamic_fp16": _half,
    "conv2d": _convolution,
    "conv3d": _convolution,
    "add": _plain(torch.add, 2),
    "mul": _plain(torch.mul, 2),
    "cat": _plain(torch.cat, 2),
    "hardswish": _plain(F.hardswish, 1),
    "layer_norm": _plain(F.layer_norm, 5),
}


def blur_of_round(call: Call) -> float:
    return _OF_A_STEP * bool(np.ptp(call.results[0]) >= _FEWEST_LEVELS - 1)


def blurs_of(weight: Tensor) -> Iterator[tuple[str, Blur]]:
    """Each way in which a weight looks coarser than its type."""
    rows = weight.flatten(1) if weight.ndim > 1 else weight[None]
    sample = rows[:: max(len(rows) // _ROWS, 1), :_BLOCK][:_ROWS].cpu().double().numpy()
    columns = rows[:_BLOCK, :: max(rows.shape[1] // _ROWS, 1)][:, :_ROWS].T.cpu().double().numpy()
    for axis, blocks in ((1, sample), (0, columns)):
        if steps := _steps_of(blocks):
            yield "grid", partial(_blur_of_grid, steps, axis)
            break
    # Ones, halves and the like are exact in any type, and show nothing.
    is_telling = np.count_nonzero(np.frexp(np.unique(sample))[0] * 32 % 1) >= _ENOUGH_VALUES
    for dtype in (torch.bfloat16, torch.float16) if weight.itemsize > 2 and is_telling else ():
        if np.array_equal(torch.as_tensor(sample).to(dtype).double().numpy(), sample):
            share = torch.finfo(dtype).eps * _OF_A_STEP
            yield str(dtype), lambda call, share=share: share * np.abs(call.results[0])  # type: ignore[misc]


def _steps_of(blocks: Array) -> list[tuple[float, float]]:
    """For each block, the step of the even grid that it lies on, and its largest size."""
    found = []
    for values in (x for x in map(np.unique, blocks) if len(x) >= 5 and np.isfinite(x).all()):
        gaps = np.diff(values)
        if gaps.min() * (_MOST_STEPS + 1) < values[-1] - values[0]:
            return []
        steps = gaps.min() / np.arange(1, 17)
        counts = gaps / steps[:, None]
        fits = (np.abs(counts - counts.round()).max(1) < 0.01) & (counts.sum(1) < _MOST_STEPS + 1)
        if not fits.any():
            return []
        found.append((float(steps[fits][0]), float(np.abs(values).max())))
    return found if len(found) > 1 else []


def _blur_of_grid(steps: list[tuple[float, float]], axis: int, call: Call) -> Array:
    """A step is taken to grow with its row's largest value, as a scale for each channel does."""
    weight = call.results[0]
    peaks = np.abs(weight.astype(FLOAT32)).max(
        tuple(range(1, weight.ndim)) if axis else 0, keepdims=True
    )
    share, least = min(step / peak for step, peak in steps), min(step for step, _ in steps)
    return np.asarray(_OF_A_STEP * np.maximum(share * peaks, least))
