"""What passes between an audit and its workers. A model that both have goes by reference."""

import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from leantensor.graph.structure import Graph


class Shelf:
    """The graphs that both sides know, by number."""

    def __init__(self) -> None:
        self.graphs: dict[int, Graph] = {}
        self._references: dict[Hashable, tuple[Any, ...]] = {}

    def add(self, number: int, graph: Graph) -> None:
        self.graphs[number] = graph
        self._references |= weight_references(number, graph)
        self._references |= {id(x): (number, "nodes", at) for at, x in enumerate(graph.nodes)}
        self._references[id(graph)] = (number,)

    def pack(self, value: object) -> bytes:
        return pack(value, self._references)

    def unpack(self, parcel: bytes) -> Any:
        return unpack(parcel, self.graphs.__getitem__)


def weight_references(number: int, graph: Graph) -> dict[Hashable, tuple[Any, ...]]:
    return {_identity(x): (number, "weights", name) for name, x in graph.weights.items() if x.size}


def pack(value: object, references: Mapping[Hashable, tuple[Any, ...]]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            return references.get(_identity(obj))

        def reducer_override(self, obj: object) -> Any:
            return (dict, (dict(obj),)) if isinstance(obj, MappingProxyType) else NotImplemented

    Packer(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def unpack(parcel: bytes, graph_of: Callable[[int], Graph]) -> Any:
    """Only what the other side has packed, which Dask trusts as it does every task."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: tuple[Any, ...]) -> object:
            number, *path = pid
            return getattr(graph_of(number), path[0])[path[1]] if path else graph_of(number)

    return Unpacker(io.BytesIO(parcel)).load()


def _identity(value: object) -> Hashable:
    """A piece holds its own view of a weight."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.shape, value.strides, value.dtype
    return id(value)
