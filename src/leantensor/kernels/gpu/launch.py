"""The one place where a Triton kernel is launched."""

from contextlib import nullcontext
from typing import Any

import torch
import triton.language as tl

from leantensor.kernels.cpu.base.launch import events


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any
) -> None:
    """On the tensors' device, where Triton takes the current stream."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)
    events[kernel.fn.__name__, "triton"] += 1


def float_type(dtype: torch.dtype) -> Any:
    """The type in which floats of `dtype` are computed."""
    return tl.float64 if dtype == torch.float64 else tl.float32


def power_of_two(size: int, most: int) -> int:
    """The least power of two that covers `size`, up to `most`."""
    return min(most, 1 << max(0, size - 1).bit_length())
