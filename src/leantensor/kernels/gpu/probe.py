"""The least kernel that needs all of Triton: its compiler, a C compiler and the driver."""

import torch
import triton
import triton.language as tl

from leantensor.kernels.gpu.launch import launch

_OLDEST_NVIDIA = (8, 0)  # the oldest that Triton supports; before it, only some kernels compile


def try_triton(device: torch.device) -> None:
    """Raise if our kernels cannot run there."""
    if device.type == "cuda" and not torch.version.hip:
        capability = torch.cuda.get_device_capability(device)
        if capability < _OLDEST_NVIDIA:
            raise RuntimeError(f"its compute capability is {capability}, below {_OLDEST_NVIDIA}")
    launch(_probe, 1, device, torch.empty(1, dtype=torch.int32, device=device))


@triton.jit
def _probe(out_ptr: tl.tensor) -> None:
    tl.store(out_ptr, 1)
