"""With a CUDA device these tests run on it. Without one, CPU tensors take the device's path,
through Triton's interpreter."""

from contextlib import contextmanager

import pytest
import torch

from leantensor.dispatch import devices
from leantensor.kernels.cpu.base.launch import events

HAS_CUDA = torch.cuda.is_available()


class Device:
    def __init__(self, route):
        self.route, self.name = route, "cuda" if HAS_CUDA else "cpu"

    def put(self, value):
        """A copy with the same strides, if it is a tensor."""
        if not torch.is_tensor(value):
            return value
        storage = value.detach().as_strided(
            (value.untyped_storage().nbytes() // value.itemsize,), (1,), 0
        )
        moved = storage.to(self.name, copy=True).as_strided(
            value.shape, value.stride(), value.storage_offset()
        )
        return moved.requires_grad_(value.requires_grad)

    @contextmanager
    def running(self, *kernels):
        """Take the device's path, and then check that just these Triton kernels ran."""
        events.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "_cpu_route", "cpu" if HAS_CUDA else self.route)
            patch.setattr(devices, "_has_triton", lambda: self.route == "gpu")
            yield
        assert set(events) == {(name, "triton") for name in kernels if self.route == "gpu"}


@pytest.fixture(params=["gpu", "portable"])
def device(request):
    if request.param == "gpu":
        pytest.importorskip("triton")
    return Device(request.param)
