"""Tell a wrong weight from wrong code: with the original's weights, is the region right?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.align.cursor import Cursor
from leantensor.auditor.align.original import is_telling
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.findings import Diagnosis
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.deviation import (
    Allowance,
    cast_like,
    is_float,
    measure,
    roundoff,
    underflow,
)
from leantensor.auditor.numerics.envelope import QUICK
from leantensor.auditor.report.data import Cause
from leantensor.auditor.subject import Subject
from leantensor.auditor.walk import outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node

Weights = Mapping[str, Array]

_ROUNDINGS = 8
_MOST_TRIALS, _MOST_PARTS, _MOST_NAMED = 48, 8, 3
_ENOUGH_ELEMENTS = 8  # fewer may be alike, or unlike, by chance


def blame_weights(cursor: Cursor, pair: Pair) -> Diagnosis | None:
    """For a break. The diagnosis names the node that uses the first wrong weight."""
    original, region = cursor.original, pair.region
    ours = _weights_of(cursor.subject, region.nodes)
    theirs = _weights_of(original.subject, pair.skipped)

    def mends(weights: Weights) -> bool:
        piece = cursor.piece(region, pair.name, weights)
        got = outputs_of(piece).get(pair.name)
        trial = replace(pair, got=got, expected=original.value(pair.theirs))
        is_nearer = trial.deviation.error < min(pair.deviation.error, 1) / 2
        return is_nearer and trial.fits(lambda: piece, original, QUICK)

    if not (ours and theirs):
        return None
    trials = islice(filter(None, _replacements(ours, theirs)), _MOST_TRIALS)
    right = next(filter(mends, trials), {})
    wrong = minimise(list(right), lambda some: mends({x: right[x] for x in some}))
    found = {x: _explain(ours[x], right[x], theirs, original.subject) for x in wrong}
    for name, weight in ours.items() if not right else ():  # as where a scale is folded into it
        alike = [x for x in theirs.values() if x.shape == weight.shape and x.ndim > 1]
        if alike and not any(_is_same(weight, _scaled_like(x, weight)) for x in alike):
            cause, text = _explain(weight, _scaled_like(alike[0], weight), theirs, original.subject)
            is_used = cause == "weight_initial" and any(_is_related(weight, x) for x in alike)
            found |= {} if is_used or cause == "weight" else {name: (cause, text)}
    if not found:
        return None
    texts = [f"its weight {name!r} is not the original's{x[1]}" for name, x in found.items()]
    more = [f"and {len(texts) - _MOST_NAMED} more"] * (len(texts) > _MOST_NAMED)
    first = next(iter(found))
    text = "; ".join(texts[:_MOST_NAMED] + more)
    return Diagnosis(found[first][0], text, _user_of(first, cursor, region.nodes))


def changed_unseen(cursor: Cursor, pair: Pair) -> Diagnosis | None:
    """A weight that these inputs do not reach: an embedding's row, or a dead channel's."""
    twin, original = pair.twin, cursor.original
    if twin is None:
        return None
    (node,) = pair.region.nodes
    is_table = cursor.subject.model_of(node).arithmetic is Arithmetic.MOVES
    is_namesake = original.subject.has_names and node.inputs == twin.inputs
    for a, b in zip(node.inputs, twin.inputs, strict=False) if is_table or is_namesake else ():
        if a in cursor.subject.constants and b in original.subject.constants:
            ours, theirs = cursor.subject.given[a], original.subject.given[b]
            if is_float(ours) and ours is not theirs and (is_namesake or len(node.reads) > 1):
                deviation = measure(ours, theirs, _allowance(ours))
                if deviation.score > 1 and not deviation.mismatch:
                    text = f"its weight {a!r} {deviation.describe()}, unseen on these inputs"
                    return Diagnosis("weight", text, node)
    return None


def _weights_of(subject: Subject, nodes: Sequence[Node]) -> dict[str, Array]:
    """In the order of their use. A single number is a setting."""
    read = ((x, subject.given[x]) for node in nodes for x in node.reads if x in subject.constants)
    return {name: x for name, x in read if is_float(x) and x.size > 1}


def _user_of(name: str, cursor: Cursor, nodes: Sequence[Node]) -> Node | None:
    reached = {name}
    for node in (x for x in nodes if not reached.isdisjoint(x.reads)):
        if cursor.constants.isdisjoint(node.writes):
            return node
        reached.update(node.writes)
    return None


def _replacements(ours: Weights, theirs: Weights) -> Iterator[dict[str, Array]]:
    """Ways to give the copy the original's weights: all in their order, and then one by one."""

    def changed(found: Weights) -> dict[str, Array]:
        cast = {name: cast_like(x, ours[name]) for name, x in found.items()}
        return {name: x for name, x in cast.items() if not _is_same(ours[name], x)}

    for is_turned in (False, True):
        left = [x.T if is_turned and x.ndim == 2 else x for x in theirs.values()]
        yield changed({name: x for name in ours for x in _take(left, ours[name].shape)})
        parts = [x.T if is_turned and x.ndim == 2 else x for x in theirs.values()]
        for is_last in (False, True):  # the first few or the last few of those that it has fused
            yield changed({n: x for n in ours for x in _with_run(parts, ours[n], is_last)})
        for at in range(_MOST_PARTS):  # one layer of several that a copy has fused, or has split
            left = list(parts)
            yield changed({n: x for n in ours for x in _with_part(left, ours[n], at)})
    for name, weight in ours.items():
        for other in (x for y in theirs.values() for x in ([y, y.T] if y.ndim == 2 else [y])):
            for at in range(_MOST_PARTS):
                yield from (changed({name: x}) for x in _with_part([other], weight, at))


def _axis(a: tuple[int, ...], b: tuple[int, ...]) -> int | None:
    """The one axis along which one shape is a few times the other."""
    axes = [at for at, (m, n) in enumerate(zip(a, b, strict=False)) if m != n]
    return axes[0] if len(a) == len(b) and len(axes) == 1 else None


def _take(left: list[Array], shape: tuple[int, ...]) -> Iterator[Array]:
    """Use up the first of `left` that has this shape, or the first few that make it together."""
    for at, first in enumerate(left):
        if first.shape == shape:
            yield left.pop(at)
            return
        if (axis := _axis(first.shape, shape)) is not None:
            places = [n for n, x in enumerate(left) if _axis(x.shape, shape) == axis and n >= at]
            for count in range(2, len(places) + 1):
                if sum(left[n].shape[axis] for n in places[:count]) == shape[axis]:
                    yield np.concatenate([left.pop(n) for n in places[:count][::-1]][::-1], axis)
                    return


def _with_run(parts: list[Array], weight: Array, is_last: bool) -> Iterator[Array]:
    for axis in range(min(weight.ndim, 2)):
        run = [x.swapaxes(0, axis) for x in parts if _axis(x.shape, weight.shape) == axis]
        if len(run) > 1 and (count := sum(map(len, run))) < weight.shape[axis]:
            whole = weight.astype(run[0].dtype)
            place = slice(-count, None) if is_last else slice(count)
            whole.swapaxes(0, axis)[place] = np.concatenate(run)
            yield whole


def _with_part(left: list[Array], weight: Array, at: int) -> Iterator[Array]:
    """Use up the first of `left` that is a part of the weight, or has it as one, here."""
    for n, other in enumerate(left):
        if other.shape == weight.shape and not at:
            yield left.pop(n)
            return
        if (axis := _axis(other.shape, weight.shape)) is None:
            continue
        small, large = sorted((other.shape[axis], weight.shape[axis]))
        if at < large // small <= _MOST_PARTS:
            # Counted from the end, since the first part may be of another size, as queries are.
            place = (slice(None),) * axis + (slice(large - (at + 1) * small, large - at * small),)
            whole = weight.astype(left.pop(n).dtype)
            if other.size < weight.size:
                whole[place] = other
            yield whole if other.size < weight.size else other[place]
            return


def _explain(ours: Array, right: Array, theirs: Weights, original: Subject) -> tuple[Cause, str]:
    """Of a fused weight, only the part that differs counts."""
    differs = ours != cast_like(right, ours)
    rows = (
        np.flatnonzero(np.moveaxis(differs, n, 0).reshape(size, -1).any(1))
        for n, size in enumerate(ours.shape)
    )
    part = tuple(slice(x[0], x[-1] + 1) if x.size else slice(None) for x in rows)
    is_layer = any(x.ndim == ours.ndim and x.size <= ours[part].size for x in theirs.values())
    if is_layer and ours[part].size >= _ENOUGH_ELEMENTS and differs[part].mean() > 0.5:
        ours, right = ours[part], right[part]
    axes = [(0, 1), (-1, -2)] * (ours.ndim > 1)
    turned = [right.swapaxes(*x).reshape(ours.shape) for x in axes]
    if any(_is_same(ours, x) for x in turned):
        return "weight_transposed", ": it is transposed, or is used so"
    if _is_same(np.sort(ours, axis=None), np.sort(right, axis=None)):
        return "weight_permuted", ": it has the same values, permuted"
    for name in sorted(original.constants) if is_telling(ours) else ():
        other = original.given[name]
        if is_float(other) and any(_is_same(ours, x) for x in (other, other.T)):
            return "weight_misplaced", f": it is another layer's, {name!r}"
    if ours.size >= _ENOUGH_ELEMENTS and not any(_is_related(ours, x) for x in (right, *turned)):
        return "weight_initial", ": it is unrelated to it, as if left at its initial value"
    return "weight", ""


def _scaled_like(theirs: Array, ours: Array) -> Array:
    """With the same peak in each row, which reordering a row's values would not change."""
    rows = (x.astype(FLOAT64).reshape(len(x), -1) for x in (ours, theirs))
    a, b = (np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) for x in rows)
    return np.asarray(theirs * (a / np.where(b, b, 1)).reshape(-1, *[1] * (ours.ndim - 1)))


def _allowance(weight: Array) -> Allowance:
    roundings = _ROUNDINGS if weight.itemsize >= 4 else 2
    return Allowance(roundings * roundoff(weight.dtype), underflow(weight.dtype))


def _is_same(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or not np.allclose(
        ours.flat[:8].astype(FLOAT64), theirs.flat[:8].astype(FLOAT64), 0.1, 1e-4
    ):
        return False
    return measure(ours, cast_like(theirs, ours), _allowance(ours)).score <= 1


def _is_related(ours: Array, theirs: Array) -> bool:
    """Whether they are more alike than chance makes them."""
    a, b = (x.astype(FLOAT64).ravel() - x.astype(FLOAT64).mean() for x in (ours, theirs))
    if not b.any():
        return bool(a.any()) or bool(ours.flat[0] not in (0, 1))
    least = min(max(4 / np.sqrt(a.size), 0.1), 0.9)
    return bool(abs(a @ b) > least * np.linalg.norm(a) * np.linalg.norm(b))
