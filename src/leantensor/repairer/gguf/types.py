"""Store each tensor in the type that buys most KL for its bytes, as llama.cpp quantises it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.formats.gguf.costs import Sensitivities
from leantensor.formats.gguf.file import GgmlType, GgufTensor
from leantensor.formats.gguf.partners import as_rows
from leantensor.formats.gguf.session import LlamaModel
from leantensor.formats.gguf.weights import Weights

# In rising size. The first need rows that are a multiple of 256 long.
_TYPES = (
    ("Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"),
    ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0", "F16"),
)
_SAMPLED_ROWS = 48
_CHUNK = 2**22  # elements


class Upgrade(NamedTuple):
    name: str
    storage: GgmlType
    gain: float  # in KL
    worth: float  # for each byte


class Quantiser:
    """It keeps what it has made in a folder, since a search asks for the same again."""

    def __init__(
        self, weights: Weights, model: LlamaModel, folder: Path, known: Sensitivities | None
    ) -> None:
        self._weights, self._model, self._folder, self._known = weights, model, folder, known
        self._made: dict[tuple[str, GgmlType], Path] = {}

    def raw(self, tensor: GgufTensor) -> Array:
        """From the original's weight."""
        if (key := (tensor.name, tensor.storage)) not in self._made:
            rows = self._weights.right(tensor.name).reshape(-1, tensor.shape[-1])
            self._made[key] = self._folder / f"tensor-{len(self._made)}"
            self._stored(tensor.name, rows, tensor.storage).tofile(self._made[key])
        return np.fromfile(self._made[key], np.uint8)

    def plan(self) -> tuple[dict[str, GgmlType], float, list[Upgrade]]:
        """The smallest types, the KL that they are expected to cost, and the best steps up."""
        start, total, upgrades = {}, 0.0, list[Upgrade]()
        for name, tensor in self._weights.tensors.items():
            if self._known and name in self._known and _may_be_quantised(tensor):
                costs = dict(self._costs(tensor, self._known))
                start[name] = first = next(iter(costs))
                total += costs[first]
                upgrades += _upgrades(tensor, costs)
        return start, total, sorted(upgrades, key=lambda x: -x.worth)

    def _costs(self, tensor: GgufTensor, known: Sensitivities) -> Iterator[tuple[GgmlType, float]]:
        """A sample of its rows shows what share of a row each type loses, and in which columns."""
        rows = as_rows(self._weights.right(tensor.name))
        sample = rows[np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).astype(int)]
        sizes, own = (np.einsum("ij,ij->i", x, x) for x in (rows, sample))
        for storage in map(GgmlType.of, _TYPES[tensor.shape[-1] % 256 > 0]):
            raw = self._stored(tensor.name, sample, storage).ravel()
            squares = np.square(storage.values(raw, sample.shape) - sample)
            by_row = sizes * (squares.sum() / (own.sum() or 1))
            columns = squares.sum(0) * (by_row.sum() / (squares.sum() or 1))
            yield storage, known.kl(tensor.name, by_row, columns)

    def _stored(self, name: str, rows: Array, storage: GgmlType) -> Array:
        importance = self._known.of_columns(name) if self._known and name in self._known else None
        if importance is None and storage.name[:3] in ("IQ1", "IQ2"):  # They cannot do without.
            importance = np.ones(rows.shape[1], np.float32)
        step = max(_CHUNK // rows.shape[1], 1)
        options = {"code": storage.code, "importance": importance}
        parts = (rows[at : at + step] for at in range(0, len(rows), step))
        return np.concatenate([self._model.ask("quantise", rows=x, **options) for x in parts])


def _may_be_quantised(tensor: GgufTensor) -> bool:
    """A converter leaves the small and the sensitive ones in float32, as llama.cpp does."""
    is_kept = any(x in tensor.name for x in ("gate_inp", "position_embd", "token_types", "conv"))
    return len(tensor.shape) > 1 and tensor.shape[-1] % 32 == 0 and not is_kept


def _upgrades(tensor: GgufTensor, costs: Mapping[GgmlType, float]) -> Iterator[Upgrade]:
    """Each is worth less than the last, so that they can be taken in the order of their worth."""
    now, *rest = costs

    def step(to: GgmlType) -> Upgrade:
        gain, more = costs[now] - costs[to], to.bytes_of(tensor.shape) - now.bytes_of(tensor.shape)
        return Upgrade(tensor.name, to, gain, gain / more)

    while rest and (best := max(map(step, rest), key=lambda x: x.worth)).gain > 0:
        yield best
        now, rest = best.storage, rest[rest.index(best.storage) + 1 :]
