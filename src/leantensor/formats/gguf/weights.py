"""Hold each tensor of a file to the original's weight, block by block."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.auditor.findings import Progress
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.formats.gguf.file import GgmlType, GgufFile, GgufTensor
from leantensor.formats.gguf.flaws import Flaw
from leantensor.formats.gguf.partners import Matcher, Partner, as_rows
from leantensor.program.dtypes import widen

_ROUNDINGS = {"F32": 2.0**-22, "F16": 2.0**-10, "BF16": 2.0**-7}
IMPORTANCE = "quantize.imatrix."  # the start of the keys that llama-quantize then writes
_LEAST_GROUP = 16
_GROUP = 32  # No type has a scale for more elements, apart from a second one.
_STEPS = 0.75  # Rounding is off by 0.29 of a step on average, and a search for scales clips a few.
_TYPICAL_STEPS, _TILT = 0.42, 0.015
_FINER = 0.85  # A second scale makes the steps smaller by at least about this.
_SMALLEST_SCALE = 2.0**-24  # in float16
_CHUNK = 2**20


class Weights:
    """`partners` says where each tensor ought to come from, so it has the flaws put right."""

    def __init__(
        self, file: GgufFile, weights: Mapping[str, Array], head: int, progress: Progress
    ) -> None:
        self.file, self.original, self.head = file, weights, head
        self._matcher = Matcher(file, weights, head)
        self._is_weighted = any(key.startswith(IMPORTANCE) for key in file.metadata)
        self.tensors = dict(file.tensors)  # with those that are missing
        self.partners: dict[str, Partner] = {}
        self.errors: dict[str, float] = {}
        self.squares: dict[str, tuple[Array, Array]] = {}  # of each error, summed by row and column
        self.flaws: list[Flaw] = []
        self._misplaced: dict[str, Partner] = {}  # what each really holds
        ordered = sorted(file.tensors.values(), key=lambda x: x.name.endswith(".bias"))
        for done, tensor in enumerate(ordered):
            end_if_abandoned()
            progress("comparing the weights", done, len(ordered))
            self._check(tensor)
        self.flaws += [*self._swaps(), *self._missing()]

    @property
    def unpaired(self) -> list[GgufTensor]:
        return [x for name, x in self.tensors.items() if name not in self.partners]

    def right(self, name: str, partner: Partner | None = None) -> Array:
        """What a tensor ought to hold. The file's own, if the original has nothing for it."""
        return np.asarray(widen(self.as_stored(name, partner), FLOAT32))

    def as_stored(self, name: str, partner: Partner | None = None) -> Array:
        """The same in the original's own type, which mostly needs no copy."""
        tensor, partner = self.tensors[name], partner or self.partners.get(name)
        if partner is None:
            return tensor.values()
        rows = partner.values(self.original)
        spare = math.prod(tensor.shape) // rows.shape[1] - len(rows)
        return (np.pad(rows, ((0, spare), (0, 0))) if spare else rows).reshape(tensor.shape)

    def _check(self, tensor: GgufTensor) -> None:
        name, matcher, rows = tensor.name, self._matcher, as_rows(tensor.values())
        own = self.partners.get(re.sub(r"bias$", "weight", name))
        named = [
            *filter(None, [own and matcher.like_its_weight(own)]),
            *matcher.named(name, tensor.shape),
        ]
        partner = matcher.nearest(rows, iter(named))
        if partner is None and (found := matcher.by_value(rows)):
            is_same = any(set(x.weights) >= set(found.weights) for x in named)
            if is_same or (not named and matcher.is_at_home(name, found)):
                partner = found
            else:
                self._misplaced[name] = found
        if partner is None and not named:
            return
        self.partners[name] = partner or named[0]
        if name not in self._misplaced:
            self._compare(tensor, rows, is_alike=partner is not None)

    def _compare(self, tensor: GgufTensor, rows: Array, *, is_alike: bool) -> None:
        partner = self.partners[tensor.name]
        right = widen(partner.values(self.original), FLOAT32)
        ours, right = (x[: len(right)].reshape(-1, tensor.shape[-1]) for x in (rows, right))
        step = max(_CHUNK // ours.shape[1], 1)
        parts = [(ours[at : at + step], right[at : at + step]) for at in range(0, len(ours), step)]
        blocks, steps = zip(
            *(_wrong_blocks(*x, tensor.storage, self._is_weighted) for x in parts), strict=True
        )
        is_wrong = np.concatenate(blocks)
        by_row, by_column = np.zeros(0, FLOAT32), np.zeros(ours.shape[1], FLOAT32)
        with np.errstate(all="ignore"):
            for squares in (np.square(a - b) for a, b in parts):
                by_row, by_column = np.append(by_row, squares.sum(1)), by_column + squares.sum(0)
            error = math.sqrt(by_row.sum(dtype=float)) / (float(np.linalg.norm(right)) or 1)
        self.errors[tensor.name] = error = math.inf if math.isnan(error) else error
        if not is_wrong.any():
            if text := tensor.storage.block > 1 and _as_a_whole(
                parts, error, float(np.mean(steps))
            ):
                self.flaws.append(
                    Flaw(
                        [tensor.name],
                        "weight",
                        text,
                        error,
                        _shapes(tensor),
                        originals=partner.weights,
                    )
                )
            else:
                self.squares[tensor.name] = by_row, by_column
            return
        size, (row, block) = ours.shape[1] // is_wrong.shape[1], np.argwhere(is_wrong)[0]
        first = ours[row, block * size : (block + 1) * size]
        state = (
            "is zero"
            if not first.any()
            else "is not finite"
            if not np.isfinite(first).all()
            else "is wrong"
        )
        text = (
            f"it is damaged in {is_wrong.sum():,} of its {is_wrong.size:,} blocks of {size}, "
            f"beyond what {tensor.storage.name} explains; the first, at row {row} and column "
            f"{block * size}, {state}"
        )
        text = (
            text
            if is_alike
            else f"it is not the original's {partner.weights[0]}, nor any other of its weights"
        )
        self.flaws.append(
            Flaw([tensor.name], "weight", text, error, _shapes(tensor), originals=partner.weights)
        )

    def _swaps(self) -> Iterator[Flaw]:
        """One flaw for each set of tensors that have changed places."""
        for name, found in self._misplaced.items():
            if name not in self.partners and (right := self._matcher.in_layer_of(name, found)):
                self.partners[name] = right
        owners = {x.source: name for name, x in self.partners.items()}
        homes = {name: owners.get(x.source) for name, x in self._misplaced.items()}
        # Each ought to be stored as its like are.
        for name in (x for x in self._misplaced if x in self.partners):
            alike = (
                x
                for other, x in self.partners.items()
                if _kind(other) == _kind(name) and other not in homes
            )
            own = [x for other, x in self._misplaced.items() if homes[other] == name]
            ways = Counter((x.head, x.offset, x.runs[0].is_transposed) for x in (*own, *alike))
            for (head, offset, flag), _ in ways.most_common(1):
                named = self._matcher.named(name, self.tensors[name].shape)
                fitting = (
                    x
                    for x in named
                    if (x.head, x.offset, x.runs[0].is_transposed) == (head, offset, flag)
                )
                self.partners[name] = next(fitting, self.partners[name])
        while homes:
            names = [next(iter(homes))]
            while (home := homes.pop(names[-1])) in homes:
                names.append(str(home))
            held = ", ".join(self._misplaced[names[0]].weights)
            is_swap = len(names) > 1 and home == names[0]
            text = (
                f"it is swapped with {', '.join(names[1:])}: " * is_swap
                + f"it holds the original's {held}"
            )
            originals = self.partners[names[0]].weights if names[0] in self.partners else []
            yield Flaw(
                names,
                "weight_misplaced",
                text,
                math.sqrt(2),
                _shapes(self.tensors[names[0]]),
                originals=originals,
            )

    def _missing(self) -> Iterator[Flaw]:
        used = {
            x for each in (*self.partners.values(), *self._misplaced.values()) for x in each.weights
        }
        for weight, name in self._matcher.names.items():
            if (
                weight in used
                or name in self.tensors
                or "cls" in name
                or not self.original[weight].any()
            ):
                continue
            alike = [x for other, x in self.file.tensors.items() if _kind(other) == _kind(name)]
            shape = alike[0].shape if alike else self.original[weight].shape
            self.tensors[name] = GgufTensor(
                name, shape, alike[0].storage if alike else GgmlType.of("F32")
            )
            if partner := next(self._matcher.named(name, shape), None):
                like = self.partners.get(alike[0].name) if alike else None
                like = like or self.partners.get(re.sub(r"bias$", "weight", name))
                self.partners[name] = (
                    replace(partner, head=like.head, offset=like.offset) if like else partner
                )
                text = f"it is missing, and the original has {weight}"
                yield Flaw([name], "weight_missing", text, originals=[weight])
            else:
                del self.tensors[name]


def _wrong_blocks(
    ours: Array, right: Array, storage: GgmlType, is_weighted: bool
) -> tuple[Array, float]:
    """A block's error may be a share of one step, which its largest element sets.

    It also gives the typical error, in such steps.
    """
    with np.errstate(all="ignore"):
        if storage.block == 1:
            allowed = np.abs(right) * _ROUNDINGS.get(storage.name, 0) + _SMALLEST_SCALE
            is_wrong = ~(np.abs(ours - right) <= allowed)
            size = _GROUP if ours.shape[1] % _GROUP == 0 else ours.shape[1]
            return np.asarray(is_wrong.reshape(len(ours), -1, size).any(-1)), 0.0
        shape = len(ours), -1, max(storage.block // _GROUP, 1), min(storage.block, _GROUP)
        gaps, sizes = (
            np.sqrt(np.einsum("...i,...i", x, x) / shape[-1])
            for x in ((ours - right).reshape(shape), right.reshape(shape))
        )
        bits = int(re.findall(r"\d", storage.name)[0]) - ("FP4" in storage.name)
        peaks = np.abs(right).reshape(len(ours), -1, storage.block).max(-1, keepdims=True)
        # A second scale of 6 bits may round a small block's own scale to nothing.
        floor = _SMALLEST_SCALE * 2**bits * (64 if storage.block > _GROUP else 1)
        allowed = np.broadcast_to(_STEPS * peaks * 2.0 ** (1 - bits) + floor, gaps.shape)
        is_far = ~(gaps <= allowed)
        if is_weighted and is_far.any():
            left = _after_refitting(ours.reshape(shape)[is_far], right.reshape(shape)[is_far])
            is_far[is_far] = ~(left <= allowed[is_far])
        is_lost = ~ours.reshape(len(ours), -1, storage.block).any(-1) & (sizes.max(-1) > floor)
    step = peaks * 2.0 ** (1 - bits) * (_FINER if storage.block > _GROUP else 1)
    typical = float(np.mean(gaps / (step + floor)))
    return np.asarray(is_far.any(-1) | is_lost), typical


def _after_refitting(ours: Array, right: Array) -> Array:
    """The error of each group's levels alone. A fit to important columns may bend its scale."""
    a, b = (x.reshape(len(x), -1, _LEAST_GROUP).astype(float) for x in (ours, right))
    a, b = a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True)
    factor = (a * b).sum(-1, keepdims=True) / ((a * a).sum(-1, keepdims=True) + _SMALLEST_SCALE**2)
    return np.asarray(np.sqrt(np.square(a * factor.clip(1 / 2, 2) - b).mean((1, 2))))


def _as_a_whole(parts: Sequence[tuple[Array, Array]], error: float, steps: float) -> str:
    """What is wrong with a tensor of which each block might pass."""
    size = sum(float(np.vdot(right, right)) for _, right in parts)
    slope = sum(float(np.vdot(*x)) for x in parts) / size if size else 1.0
    # Fitting scales shrinks a tensor by up to the square of its error.
    if abs(slope - 1) > _TILT + 2 * error**2 + 4 * error / math.sqrt(sum(x.size for x, _ in parts)):
        return f"it is {slope:.3g} times the original's"
    return f"it is off by {steps:.2g} of a step throughout, and rounding gives 0.29" * (
        steps > _TYPICAL_STEPS
    )


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _shapes(tensor: GgufTensor) -> str:
    return f"{tensor.storage.name} {list(tensor.shape)}"
