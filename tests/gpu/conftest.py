"""With a CUDA device these tests run on it. Without one, CPU tensors take the device's path,
through Triton's interpreter."""

from contextlib import contextmanager

import pytest
import torch

from leantensor.dispatch import devices
from leantensor.kernels.cpu.base.launch import events

HAS_CUDA = torch.cuda.is_available()

BOOKKEEPING = ("_locate", "_find_overlaps")  # these read addresses, and no element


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
        ran = {event for event in events if event[0] not in BOOKKEEPING}
        assert ran == {(name, "triton") for name in kernels if self.route == "gpu"}


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's interpreter, without two costly chores that change no result."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    # It would patch the language anew, member by member, for each call within a kernel.
    patch_language, patched = interpreter._patch_lang, set()

    def start_kernel(executor, *arguments, run=interpreter.GridExecutor.__call__, **constants):
        patched.clear()
        run(executor, *arguments, **constants)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", start_kernel)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    # It would redo each 32-bit operation in 64 bits, and then ignore the outcome.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


@pytest.fixture(params=["gpu", "portable"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("interpreter")
    return Device(request.param)
