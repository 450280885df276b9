"""Find where each tensor of a file comes from in the original, row by row.

Converters transpose, split, join and reorder rows, and add 1 to some norms. Values show which.
The names that the gguf package knows only say which weight a tensor ought to be.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.formats.gguf.file import GgufFile, gguf

_HEAD, _PROBES = 48, 12  # of a row, the elements that are compared; of a tensor, the rows
_NEAR = 0.75  # Unrelated rows are off by 1.4, and the coarsest types by about 0.6.
_MOST_SEARCHED = 2**32  # pairs of rows


class RowRun(NamedTuple):
    """Rows of one weight, in the order in which the file has them."""

    weight: str
    is_transposed: bool
    rows: Array

    def of(self, array: Array) -> Array:
        """Those of the weight, or of an array like it."""
        table, rows = as_rows(array, self.is_transposed), self.rows
        is_plain = (np.diff(rows) == 1).all()
        return table[rows[0] : rows[-1] + 1] if is_plain else table[rows]


@dataclass(frozen=True)
class Partner:
    runs: tuple[RowRun, ...]
    offset: float = 0.0
    head: int = 0  # If its rows are in pairs for the rotary embedding, the rows of each head.

    @property
    def weights(self) -> list[str]:
        return list(dict.fromkeys(x.weight for x in self.runs))

    @property
    def source(self) -> tuple[tuple[str, int], ...]:
        """What it is a part of, however it is laid out."""
        return tuple((x.weight, int(x.rows.min())) for x in self.runs)

    def values(self, weights: Mapping[str, Array]) -> Array:
        """As rows. A vocabulary that the converter has padded has fewer than the file."""
        parts = [x.of(weights[x.weight]) for x in self.runs]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
        whole = whole[paired_rows(len(whole), self.head)] if self.head else whole
        return whole.astype(FLOAT32) + self.offset if self.offset else whole


def as_rows(array: Array, is_transposed: bool = False) -> Array:
    if array.ndim < 2:
        return array.reshape(-1, 1)
    array = array.swapaxes(-1, -2) if is_transposed else array
    return array.reshape(-1, array.shape[-1])


def paired_rows(count: int, head: int) -> Array:
    """transformers turns a head's first half with its second, and llama.cpp may turn neighbours."""
    return np.arange(count).reshape(-1, 2, head // 2).swapaxes(1, 2).reshape(-1)


class Matcher:
    def __init__(self, file: GgufFile, weights: Mapping[str, Array], head: int) -> None:
        self._weights, self._head = weights, head
        arch = next((k for k, x in gguf.MODEL_ARCH_NAMES.items() if x == file.architecture), None)
        names = gguf.get_tensor_name_map(arch, file.setting("block_count") or 0) if arch else None
        self.names: dict[str, str] = {}  # the file's name for each weight, where one is known
        for weight in weights if names else ():
            forms = weight, weight.partition(".")[2], f"model.{weight}"
            found = (names.get_name(x, try_suffixes=(".weight", ".bias")) for x in forms)  # type: ignore[union-attr]
            if name := next(filter(None, found), None):
                self.names[weight] = (
                    name if name.endswith((".weight", ".bias")) else f"{name}.weight"
                )
        self.names |= {x: x for x in weights if x in file.tensors or x.startswith("rope_")}
        self._tables: dict[int, _RowTable] = {}

    def named(self, name: str, shape: tuple[int, ...]) -> Iterator[Partner]:
        """Each way in which the weight of that name may have become it."""
        count, width = (shape[0], 1) if len(shape) == 1 else (int(np.prod(shape[:-1])), shape[-1])
        is_tied = name == "output.weight" and name not in self.names.values()
        wanted = "token_embd.weight" if is_tied else name
        for weight in (x for x, known in self.names.items() if known == wanted):
            array = self._weights[weight]
            for is_transposed in (False, True)[: min(array.ndim, 2)]:
                table = as_rows(array, is_transposed)
                is_padded = "token_embd" in name or name == "output.weight"
                if table.shape[1] == width and (len(table) == count or is_padded):
                    plain = Partner(
                        (RowRun(weight, is_transposed, np.arange(min(count, len(table)))),)
                    )
                    yield from self._variants(plain, count, len(shape) == 1)

    def by_value(self, rows: Array) -> Partner | None:
        if rows.shape[1] == 1:
            return self._vector(rows)
        if rows.shape[1] not in self._tables:
            self._tables[rows.shape[1]] = _RowTable(self._weights, rows.shape[1])
        runs = self._tables[rows.shape[1]].runs(rows)
        if not runs:
            return None
        plain = Partner(tuple(x._replace(rows=np.sort(x.rows)) for x in runs))
        wanted = np.concatenate([x.rows for x in runs])
        for each in self._variants(plain, len(rows), False):
            order = np.concatenate([x.rows for x in each.runs])
            if np.array_equal(
                order[paired_rows(len(rows), each.head)] if each.head else order, wanted
            ):
                return each
        return Partner(tuple(runs))

    def nearest(self, rows: Array, options: Iterator[Partner]) -> Partner | None:
        """By its typical row, so that damage does not hide it. A tie goes to the first."""
        errors = [(_typical_error(rows, x.values(self._weights)), x) for x in options]
        error, best = min(errors, key=lambda x: x[0], default=(1.0, None))
        return best if error < (_NEAR if rows.shape[1] > 1 else 0.01) else None

    def like_its_weight(self, partner: Partner) -> Partner | None:
        """A bias goes wherever the rows of its weight do."""
        runs = [RowRun(re.sub(r"weight$", "bias", x.weight), False, x.rows) for x in partner.runs]
        is_whole = all(x.weight in self._weights and x.weight.endswith("bias") for x in runs)
        return replace(partner, runs=tuple(runs)) if is_whole else None

    def is_at_home(self, name: str, partner: Partner) -> bool:
        """Whether nothing says that these weights belong to another tensor."""
        layer = re.findall(r"\.(\d+)\.", name)[:1]
        others = (
            x
            for x in partner.weights
            if layer and re.findall(r"\.(\d+)\.", x)[:1] not in ([], layer)
        )
        return not any(others)

    def in_layer_of(self, name: str, partner: Partner) -> Partner | None:
        """The same rows of the same weights, in that tensor's own layer."""
        layer = "".join(re.findall(r"\.\d+\.", name)[:1])
        runs = [
            x._replace(weight=re.sub(r"\.\d+\.", layer, x.weight, count=1)) for x in partner.runs
        ]
        is_there = all(x.weight in self._weights for x in runs)
        return replace(partner, runs=tuple(runs)) if is_there else None

    def _variants(self, plain: Partner, count: int, is_vector: bool) -> Iterator[Partner]:
        yield plain
        if (
            self._head > 2
            and count % self._head == 0
            and count == sum(len(x.rows) for x in plain.runs)
        ):
            yield replace(plain, head=self._head)
        yield from [replace(plain, offset=1.0)] * is_vector

    def _vector(self, rows: Array) -> Partner | None:
        alike = (name for name, x in self._weights.items() if x.shape == (len(rows),))
        plain = (Partner((RowRun(x, False, np.arange(len(rows))),)) for x in alike)
        return self.nearest(
            rows, (x for each in plain for x in self._variants(each, len(rows), True))
        )


class _RowTable:
    """The start of every row of one width, in either direction of each weight."""

    def __init__(self, weights: Mapping[str, Array], width: int) -> None:
        ways = ((name, flag) for name, x in weights.items() if x.ndim > 1 for flag in (False, True))
        self._ways = [
            (name, flag) for name, flag in ways if weights[name].shape[-1 - flag] == width
        ]
        self._heads = [
            np.array(
                as_rows(
                    weights[name].swapaxes(-1, -2)[..., :_HEAD]
                    if flag
                    else weights[name][..., :_HEAD]
                ),
                FLOAT32,
            )
            for name, flag in self._ways
        ]

    def runs(self, rows: Array) -> list[RowRun] | None:
        heads = rows[:, :_HEAD]
        probes = heads[np.linspace(0, len(rows) - 1, _PROBES).astype(int)]
        gaps = [_nearest(probes, x)[1] for x in self._heads]
        if not gaps or np.median(np.min(gaps, 0)) > _NEAR:
            return None
        likely = [
            at for at, _ in Counter(np.argmin(gaps, 0)[np.min(gaps, 0) < _NEAR]).most_common()
        ]
        if len(rows) * sum(len(self._heads[at]) for at in likely) > _MOST_SEARCHED:
            return None
        places, errors = map(
            np.array, zip(*(_nearest(heads, self._heads[at]) for at in likely), strict=True)
        )
        way, everything = errors.argmin(0), np.arange(len(rows))
        place, is_lost = places[way, everything], errors[way, everything] > _NEAR
        # A row that is damaged, or all zeros, is taken to follow its neighbour.
        first = int(is_lost.argmin())
        for at in (*range(first + 1, len(rows)), *range(first - 1, -1, -1)):
            if is_lost[at]:
                step = 1 if at > first else -1
                way[at], place[at] = way[at - step], place[at - step] + step
        ends = np.flatnonzero(np.diff(way)) + 1
        parts = zip(np.split(way, ends), np.split(place, ends), strict=True)
        return [
            RowRun(*self._ways[at], y.clip(0, len(self._heads[at]) - 1))
            for at, y in ((int(likely[x[0]]), y) for x, y in parts)
        ]


def _nearest(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """For each of our rows, the place of the nearest and its relative error."""
    squares, step = np.einsum("ij,ij->i", theirs, theirs), max(2**22 // len(theirs), 1)
    blocks = (ours[at : at + step] for at in range(0, len(ours), step))
    places = np.concatenate([(squares - 2 * x @ theirs.T).argmin(1) for x in blocks])
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(ours - theirs[places], axis=1) / np.linalg.norm(ours, axis=1)
    return places, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def _typical_error(ours: Array, theirs: Array) -> float:
    picks = np.linspace(0, len(theirs) - 1, min(len(theirs), 257)).astype(int)
    ours, theirs = ours[picks], theirs[picks].astype(FLOAT32)
    gaps, sizes = (np.linalg.norm(x, axis=1) for x in (ours - theirs, theirs))
    with np.errstate(all="ignore"):
        return float(np.median(np.nan_to_num(np.where(gaps == 0, 0, gaps / sizes), nan=np.inf)))
