"""Keep a wrong kernel from taking the caller's process with it."""

import faulthandler
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from leantensor.arrays.torch_internals import inductor_allocating_with

_MARGIN_BYTES, _MARK = 2**14, 0xA5
_MOST_IDLE_SECONDS = 2  # a child may inherit a lock that nobody will release


class KernelCrashError(Exception):
    """A compiled kernel crashed, or wrote where it must not."""


@contextmanager
def guarding_memory() -> Iterator[None]:
    """Inductor's buffers get a margin. A kernel that runs over one harms nothing, and is seen."""
    margins: list[torch.Tensor] = []

    def allocate(size: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
        last = sum((n - 1) * step for n, step in zip(size, strides, strict=True))
        count = (last + 1) * dtype.itemsize if all(size) else 0
        memory = torch.empty(count + _MARGIN_BYTES, dtype=torch.uint8, device="cpu")
        margins.append(memory[count:].fill_(_MARK))
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(memory.untyped_storage(), 0, size, strides)

    with inductor_allocating_with(allocate):
        yield
    for margin in (x for x in margins if (x != _MARK).any()):
        count = int((margin != _MARK).nonzero().max()) + 1
        raise KernelCrashError(f"a kernel writes {count} bytes past the end of its buffer")


def try_in_a_child(work: Callable[[], object]) -> None:
    """Raises KernelCrashError if it kills a copy of this process. Only Linux forks safely."""
    if sys.platform != "linux":
        return
    with warnings.catch_warnings(action="ignore"):  # of other threads, which the child does without
        child = os.fork()
    if not child:
        try:
            _work_in_silence(work)
        finally:
            os._exit(0)
    ended, status, ticks, busy_at = 0, 0, "", time.monotonic()
    try:
        while not ended and time.monotonic() < busy_at + _MOST_IDLE_SECONDS:
            time.sleep(0.005)
            if (now := _ticks_of(child)) != ticks:
                ticks, busy_at = now, time.monotonic()
            ended, status = os.waitpid(child, os.WNOHANG)
    finally:
        if not ended:
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    # SIGKILL is how Linux reclaims memory.
    if os.WIFSIGNALED(status) and os.WTERMSIG(status) not in (signal.SIGKILL, signal.SIGINT):
        raise KernelCrashError(f"a kernel crashes with {signal.Signals(os.WTERMSIG(status)).name}")


def _ticks_of(process: int) -> str:
    """The processor time that it has used."""
    with suppress(OSError):
        return " ".join(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13])
    return ""


def _work_in_silence(work: Callable[[], object]) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # OpenMP would wait for this thread's team, which a fork leaves behind. A new one gets its own.
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
