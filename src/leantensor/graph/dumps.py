"""Keep the tensors of runs in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from leantensor.arrays.dtypes import Array
from leantensor.files.dump_format import Kind, unused_name
from leantensor.graph.recorder import matches
from leantensor.program.values import Value, read_only


class TensorDump(Mapping[str, Array]):
    """The tensors of one run by name, read-only: inputs, weights, then the rest as computed.

    A sequence is a list of arrays, and an empty optional is None. `keep_tensors` makes these.
    """

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Kind, Value]] = {}

    def kind(self, name: str) -> Literal["input", "weight", "intermediate", "output"]:
        """The tensor's part in this run: what was fed is an input, what was asked for an output."""
        return self._entries[name][0]

    def dispose(self) -> None:
        """Let go of every tensor, which leaves the dump empty. Arrays taken from it stay valid."""
        self._entries = {}

    def __getitem__(self, name: str) -> Array:
        # A view of its own, so that not even setting its shape can change the dump.
        view: Array = read_only(self._entries[name][1])
        return view

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        # A Mapping's comparison of values raises for arrays, and would break `dumps.remove`.
        return self is other

    def __repr__(self) -> str:
        return f"<TensorDump of {len(self)} tensors>"


@dataclass
class _Block:
    pattern: str
    dumps: list[TensorDump] | None  # None once the block has ended


_BLOCKS: ContextVar[tuple[_Block, ...]] = ContextVar("keep_tensors", default=())


@contextmanager
def keep_tensors(pattern: str = "*") -> Iterator[list[TensorDump]]:
    """Inside the block, each run of any `GraphModel` that succeeds appends one dump to a list.

    The block covers this thread or asyncio task, and tasks started inside it, until it ends.
    Dumping switches fusions off, which can change results on "onnxruntime" and "openvino".

    Parameters
    ----------
    pattern
        A glob, or one exact name. `*` also matches `/` and dots. The tensor `t` in iteration 3
        of the Loop whose first output is `y` is named `y/body/3/t`.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string such as '*/attention/*', not {pattern!r}")
    dumps: list[TensorDump] = []
    block = _Block(pattern, dumps)
    _BLOCKS.set((*_BLOCKS.get(), block))
    try:
        yield dumps
    finally:
        # A task that outlives the block still sees it, and must not fill it for ever.
        block.dumps = None
        # Not `reset`: a generator or a fixture may end the block out of order, or in another task.
        _BLOCKS.set(tuple(other for other in _BLOCKS.get() if other.dumps is not None))


class PendingDumps:
    """The dumps of a run in progress, one for each block around it."""

    holds_arrays = True

    def __init__(self, blocks: Sequence[tuple[str, list[TensorDump]]]) -> None:
        self.patterns = tuple(pattern for pattern, _ in blocks)
        self._targets = [((pattern,), TensorDump(), dumps) for pattern, dumps in blocks]

    def add(self, name: str, kind: Kind, value: Value) -> None:
        for patterns, dump, _ in self._targets:
            if matches(name, patterns):
                dump._entries[unused_name(name, dump)] = kind, value

    def deliver(self) -> None:
        for _, dump, dumps in self._targets:
            dumps.append(dump)

    def discard(self) -> None:
        self._targets = []


def start_dumps() -> PendingDumps | None:
    """None outside `keep_tensors`."""
    blocks = [(each.pattern, each.dumps) for each in _BLOCKS.get() if each.dumps is not None]
    return PendingDumps(blocks) if blocks else None
