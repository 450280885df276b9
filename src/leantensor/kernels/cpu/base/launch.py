"""The `@kernel` decorator: specialise on the arguments, load or compile, run the tasks."""

import ctypes
import gc
import os
import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base import cache, jobs, threads
from leantensor.kernels.cpu.base.host import target_machine
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.interrupts import uninterrupted

_WORKER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_LONE_WORKER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# Less than this is done before a second thread has woken up.
BYTES_PER_TASK = 256 * 1024
_MOST_TASKS = 256

# (kernel name, "compiled" | "loaded" | "serial" | "pool" | "openmp"), so tests see what ran.
events: Counter[tuple[str, str]] = Counter()

_compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork in mid-compilation would leave the child with Numba's and LLVM's locks held.
    os.register_at_fork(
        before=_compile_lock.acquire,
        after_in_parent=_compile_lock.release,
        after_in_child=lambda: _compile_lock._at_fork_reinit(),  # type: ignore[attr-defined]
    )


@inline
def count_tasks(bytes_touched: int, at_most: int = _MOST_TASKS) -> int:
    """Into how many tasks to cut some work: never by thread count, so results never follow it."""
    return max(1, min(bytes_touched // BYTES_PER_TASK, at_most, _MOST_TASKS))


class Variant:
    """A kernel compiled for one signature."""

    def __init__(self, name: str, code: bytes, signature: tuple[Any, ...]) -> None:
        self._name = name
        # use_lmm keeps code and constants together, as the small code model assumes.
        self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), target_machine(), use_lmm=True
        )
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        addresses = map(self._engine.get_function_address, jobs.ENTRY_POINTS)
        self._entries = jobs.EntryPoints(*map(_WORKER_TYPE, addresses))
        for entry in self._entries:  # a late helper may hold an entry after we are gone
            entry.engine = self._engine  # type: ignore[attr-defined]
        self.address = self._engine.get_function_address(jobs.ENTRY_POINTS[0])  # for `run_alone`
        self.serial_event, self.team_event = (name, "serial"), (name, "openmp")
        self._work_alone = _LONE_WORKER_TYPE(self.address)
        words = "".join("d" if item is float else "q" for item in signature)
        self._layout = struct.Struct("q" * jobs.ARGUMENTS + words)
        self._job_type = ctypes.c_int64 * (jobs.ARGUMENTS + len(signature))

    def launch(self, tasks: int, *words: float) -> None:
        """Run with one number for each argument: an array's address, and 0 for None."""
        if tasks == 1:  # no other thread will see this job
            self._work_alone(self._layout.pack(0, 0, 0, 1, 0, *words))
            events[self.serial_event] += 1
            return
        job = self._job_type()
        self._layout.pack_into(job, 0, 0, 0, 0, tasks, jobs.YIELD_ADDRESS, *words)
        events[self._name, threads.run(self._entries, job, tasks)] += 1

    def bare(self) -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
        """`work(pack(*words))` is `launch(1, *words)`, without a Python call between."""
        return self._work_alone, partial(self._layout.pack, 0, 0, 0, 1, 0)


class Prepared(NamedTuple):
    """A variant, and a function of bare addresses and sizes that shares its work among threads."""

    variant: Variant
    launch: Callable[..., Any]


class Kernel:
    """Call as `kernel(tasks, *arguments)`; the function then runs as `function(task, *arguments)`.

    Arrays arrive as `Pointer`s to their first element, integers as int64 and floats as float64.
    It is compiled for each combination of dtypes, `None`s, and values of its UPPER_CASE
    parameters, which are integer constants. It cannot allocate or raise.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._name = function.__name__
        code = function.__code__
        self._is_constant = [name.isupper() for name in code.co_varnames[1 : code.co_argcount]]
        self._variants: dict[tuple[Any, ...], Variant] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        signature: list[Any] = []
        words: list[float] = []
        for argument, is_constant in zip(arguments, self._is_constant, strict=True):
            if isinstance(argument, np.ndarray):
                signature.append(argument.dtype)
                words.append(address_of(argument))
            elif argument is None:
                signature.append(None)
                words.append(0)
            else:
                kind = float if isinstance(argument, float) else int
                signature.append(int(argument) if is_constant else kind)
                words.append(argument)
        self.variant(tuple(signature)).launch(tasks, *words)

    def variant(self, signature: tuple[Any, ...]) -> Variant:
        """For each argument, `signature` has a dtype, None, `int`, `float`, or a constant."""
        if variant := self._variants.get(signature):
            return variant
        # Stopped halfway, Numba's import and its registries would stay broken.
        uninterrupted(lambda: self._load(signature))
        return self._variants[signature]

    def _load(self, signature: tuple[Any, ...]) -> None:
        with _compile_lock:
            if signature not in self._variants:
                self._variants[signature] = Variant(self._name, self._code(signature), signature)

    def _code(self, signature: tuple[Any, ...]) -> bytes:
        described = repr([(item, getattr(item, "str", None)) for item in signature])
        path = cache.path_for(self._function.__code__.co_filename, self._name, described)
        if path and (code := cache.read(path)):
            events[self._name, "loaded"] += 1
            return code
        with _without_collections():
            from leantensor.kernels.cpu.base.compiler import compile_kernel  # Numba imports slowly

            code = compile_kernel(self._function, signature)
        events[self._name, "compiled"] += 1
        if path:
            cache.write(path, code, self._function.__code__.co_filename, described)
        return code


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes enough objects to start full collections, which walk all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


kernel = Kernel
