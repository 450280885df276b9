"""Record a run in a file as it goes, and measure the memory that its tensors take."""

import weakref

import numpy as np

from leantensor.files.dump_format import DumpWriter, Kind
from leantensor.graph.recorder import matches
from leantensor.program.values import Value


class FileRecorder:
    holds_arrays = False

    def __init__(self, writer: DumpWriter, pattern: str) -> None:
        self.patterns: tuple[str, ...] = (pattern,)
        self.peak_bytes = 0  # of the inputs and computed tensors that were alive at once
        self._writer = writer
        self._live_bytes = 0
        self._live_buffers: set[int] = set()

    def add(self, name: str, kind: Kind, value: Value) -> None:
        for item in value if isinstance(value, list) else [value]:
            self._measure(item, is_weight=kind == "weight")
        if matches(name, self.patterns):
            self._writer.add(name, kind, value)

    def _measure(self, array: Value, is_weight: bool) -> None:
        """A buffer counts once, however many views it has, and until it is really freed."""
        if not isinstance(array, np.ndarray):
            return
        while isinstance(array.base, np.ndarray):
            array = array.base
        if id(array) not in self._live_buffers:
            size = 0 if is_weight else array.nbytes
            self._live_buffers.add(id(array))
            self._live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
            weakref.finalize(array, self._forget, id(array), size)

    def _forget(self, buffer: int, size: int) -> None:
        self._live_buffers.remove(buffer)
        self._live_bytes -= size
