"""What each tensor's type costs in KL, estimated from one backward pass through the original."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.formats.gguf.original import HubOriginal
from leantensor.formats.gguf.partners import paired_rows
from leantensor.formats.gguf.weights import Weights


class Sensitivities:
    """An element's is taken to be its row's times its column's, so that little has to be kept."""

    def __init__(self, weights: Weights, original: HubOriginal, tokens: Sequence[int]) -> None:
        parts = defaultdict[str, dict[int, tuple[Array, Array]]](dict)
        users = defaultdict[str, list[tuple[str, int]]](list)
        for name, partner in weights.partners.items():
            for at, run in enumerate(partner.runs if len(weights.tensors[name].shape) > 1 else ()):
                users[run.weight].append((name, at))

        def visit(weight: str, costs: Array) -> None:
            for name, at in users[weight]:
                rows = weights.partners[name].runs[at].of(costs)
                parts[name][at] = rows.sum(1, dtype=float), rows.sum(0, dtype=float)

        original.sensitivities(tokens, visit)
        self._known: dict[str, tuple[Array, Array]] = {}
        for name, found in parts.items():
            partner = weights.partners[name]
            rows = np.concatenate([found[at][0] for at in sorted(found)])
            rows = rows[paired_rows(len(rows), partner.head)] if partner.head else rows
            if len(found) == len(partner.runs) and rows.sum() > 0:
                self._known[name] = rows, sum(x[1] for x in found.values()) / rows.sum()

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def kl(self, name: str, by_row: Array, by_column: Array) -> float:
        """Of an error with these sums of squares."""
        rows, columns = self._known[name]
        total = float(by_row.sum(dtype=float))
        return float(rows @ by_row[: len(rows)] * (columns @ by_column)) / total if total else 0.0

    def of_columns(self, name: str) -> Array:
        """For llama.cpp's quantisers. Other text uses other columns, so none counts for nothing."""
        columns = self._known[name][1]
        return np.asarray(columns / columns.mean() + 0.25, FLOAT32)
