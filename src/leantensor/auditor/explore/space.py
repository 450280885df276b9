"""The inputs that a model may be given, as an audit describes them to the search."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array, kind_of
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.findings import Finding, Progress
from leantensor.auditor.report.evidence import FoundInputs
from leantensor.auditor.subject import Subject
from leantensor.program.errors import one_line
from leantensor.program.values import TensorSpec, Value, Values, format_shape

# "ids" must stay among their own values, "order" keeps rising, and a "setting" never changes.
Use = Literal["floats", "integers", "ids", "mask", "lengths", "order", "setting"]
Axes: TypeAlias = dict[Hashable, list[tuple[str, int]]]  # each free size, by input and axis
Sizes: TypeAlias = Mapping[Hashable, int]

_FEW_VALUES = 3  # then it is a mask or a flag, which other values would make meaningless
_LENGTH_NAME = re.compile(r"(^|[^a-z])(seq)?lens?([^a-z]|$)|length")
_MOST_NAMED = 3


class RefusedError(Exception):
    """The model itself cannot take these inputs."""


@contextmanager
def refusing() -> Iterator[None]:
    """Around the user's own code, which need not accept what was made up for it."""
    try:
        yield
    except ChildProcessError:
        raise
    except Exception as error:
        raise RefusedError(one_line(error)) from error


@dataclass
class Space:
    """All that is tried is made from `example`. If that `is_generated`, values may go far from it.

    Attributes:
        check: The audit on one set. It remembers no more of earlier sets than its checks do.
        subjects: For the reference to walk: first the original if there is one, then the model.
        uses: Of the inputs whose values and names do not tell.
        longest: The most that any free size may be.
        check_all: As `check`, for an audit that can work on several sets at once.
    """

    example: dict[str, Value]
    axes: Axes
    check: Callable[[Checks, Values, Progress], Iterable[Finding]]
    subjects: Callable[[Values], Sequence[Subject]] = lambda _: ()
    is_generated: bool = False
    uses: dict[str, Use] = field(default_factory=dict)
    longest: int | None = None
    kept: Callable[[Values], FoundInputs] = FoundInputs
    check_all: (
        Callable[[Callable[[], Checks], Iterable[Values]], Iterator[Iterable[Finding]]] | None
    ) = None

    def __post_init__(self) -> None:
        self.uses = {name: _use_of(name, x) for name, x in self.example.items()} | self.uses
        sizes = self.sizes_of(self.example)
        found = ((x, _terms(x, sizes)) for x in sizes)
        self._sums = {dim: terms for dim, terms in found if terms}
        self.free = {dim: x for dim, x in sizes.items() if x and dim not in self._sums}

    def sizes_of(self, feeds: Values) -> dict[Hashable, int]:
        return {dim: feeds[x[0][0]].shape[x[0][1]] for dim, x in self.axes.items()}

    def resized(self, feeds: Values, sizes: Sizes) -> dict[str, Value]:
        """Each input is cut short, or repeats its own values, so that ids stay valid."""
        old, made = self.sizes_of(feeds), dict(feeds)
        new = old | dict(sizes)
        for dim, terms in self._sums.items():
            new[dim] += sum(new[x] - old[x] for x in terms)
        for dim in (x for x in new if new[x] != old[x]):
            for name, axis in self.axes[dim]:
                made[name] = _resized(made[name], axis, new[dim], self.uses[name])
        for name in (x for x, use in self.uses.items() if use == "lengths"):
            if (dim := self._measured_by(name)) is not None and new[dim] != old[dim]:
                scaled = np.clip(np.ceil(made[name] * (new[dim] / old[dim])), 1, new[dim])
                made[name] = np.asarray(scaled, made[name].dtype)
        return made

    def label_of(self, feeds: Values, how: str = "") -> str:
        """`how` says what has been done to the values that are not the example's."""
        plain = self.resized(self.example, self.sizes_of(feeds))
        arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
        shapes = [
            f"{name} as {format_shape(x.shape)}"
            for name, x in arrays.items()
            if x.shape != self.example[name].shape
        ]
        changed = [name for name, x in arrays.items() if x.tobytes() != plain[name].tobytes()]
        return ", ".join(
            [*_some(shapes), *([f"{' and '.join(_some(changed))} {how}"] * bool(changed))]
        )

    def _measured_by(self, name: str) -> Hashable | None:
        """The shortest other free axis that the example's lengths fit."""
        longest = self.example[name].max(initial=0)
        others = (x for x in self.free if all(owner != name for owner, _ in self.axes[x]))
        return min(
            (x for x in others if self.free[x] >= longest), key=self.free.__getitem__, default=None
        )


def declared_axes(specs: Iterable[TensorSpec], example: Values) -> Axes:
    """Those that the model leaves open. Unnamed ones of one size are taken to belong together."""
    axes: Axes = {}
    for spec in (x for x in specs if isinstance(example.get(x.name), np.ndarray)):
        shape = example[spec.name].shape
        for axis, dim in enumerate((None,) * len(shape) if spec.shape is None else spec.shape):
            if not isinstance(dim, int):
                axes.setdefault(dim or shape[axis], []).append((spec.name, axis))
    return axes


def _some(texts: list[str]) -> list[str]:
    rest = len(texts) - _MOST_NAMED
    return texts if rest < 2 else [*texts[:_MOST_NAMED], f"{rest} more"]


def _terms(dim: Hashable, sizes: Sizes) -> list[Hashable]:
    """The sizes that one like "past_length + 1" or "total_length" follows."""
    if isinstance(dim, str) and "+" in dim:
        return [x for x in map(str.strip, dim.split("+")) if x in sizes]
    if not (isinstance(dim, str) and "total" in dim):
        return []
    return [
        x
        for x in (dim.replace("total", "past"), dim.replace("total_", ""))
        if x in sizes and x != dim
    ]


def _use_of(name: str, x: Value) -> Use:
    if not isinstance(x, np.ndarray) or not x.size:
        return "setting"
    kind, hint = kind_of(x.dtype), name.lower()
    if kind not in ("float", "integer", "bool"):
        return "setting"
    values = np.unique(x if kind != "float" else x.astype(np.float64))
    if kind == "bool" or "mask" in hint:
        return "mask" if x.ndim in (1, 2) and set(values.tolist()) <= {0, 1} else "setting"
    if kind == "integer" and x.ndim < 2 and _LENGTH_NAME.search(hint):
        return "lengths"
    if kind == "integer" and x.ndim and re.search("position|offset", hint):
        return "order"
    is_data = len(values) >= _FEW_VALUES or (
        len(values) == x.size and (x.size > 1 or kind == "float")
    )
    return "setting" if not is_data else "floats" if kind == "float" else "ids"


def _resized(x: Array, axis: int, size: int, use: Use) -> Array:
    if use == "mask" and axis == x.ndim - 1:
        return _resized_mask(x, size)
    laps, places = np.divmod(np.arange(size), x.shape[axis])
    made = np.moveaxis(x.take(places, axis), axis, -1)
    if use == "floats":  # or a mean over the axis would not change
        made = made * 0.75 ** (laps % 8)
    elif use == "order" and axis == x.ndim - 1:
        made = made + laps * x.shape[axis] if (np.diff(x) == 1).all() else np.sort(made)
    return np.ascontiguousarray(np.moveaxis(made, -1, axis), x.dtype)


def _resized_mask(x: Array, size: int) -> Array:
    """Its padding stays on one side, and no row is left with nothing else."""
    if size >= x.shape[-1]:
        return np.asarray(x.take(np.arange(size) * x.shape[-1] // size, -1))
    start = x[..., :size]
    return np.where(start.any(-1, keepdims=True), start, x[..., -size:])
