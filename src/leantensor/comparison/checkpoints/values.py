"""Summarise the differences of two stored tensors of one shape, block by block."""

import math
import operator
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from leantensor.arrays.blocks import Block
from leantensor.arrays.dtypes import Array, DType, float_info, kind_of, native
from leantensor.comparison.dense import summarise_dense
from leantensor.comparison.summary import Index, Summary, merge, unravel
from leantensor.comparison.tolerances import default_tolerances
from leantensor.files.blocks import BlockPlan, BlockReader
from leantensor.files.entries import ArrayEntry
from leantensor.files.trouble import naming
from leantensor.kernels.summary import Rule


def family_of(dtype: DType) -> str:
    """Values can be compared within a family."""
    if kind_of(dtype) != "other":
        return "number"
    return "string" if dtype.kind in "OSU" else dtype.type.__name__


def default_rule(a: DType, b: DType, scale: float) -> Rule:
    """The looser dtype's defaults, with `atol` times the tensor's scale."""
    rtol, atol = default_tolerances(a.name, b.name)
    atol *= scale
    if a != b and kind_of(a) == kind_of(b) == "float":
        # No cast can be closer than this. Float8 and narrower have no defaults, so get one step.
        atol = max(atol, *(float(float_info(x).smallest_subnormal) for x in (a, b)))
        rtol = max([rtol, *(float(float_info(x).eps) for x in (a, b) if x.itemsize == 1)])
    return Rule(rtol, atol, equal_nan=True)


class Blocks:
    """One of the two checkpoints as a source of blocks. Trouble in reading names its file."""

    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, BlockReader()

    def read(self, entry: ArrayEntry, plan: BlockPlan) -> Generator[Array, None, None]:
        with naming(self._path):
            for block in self._reader.read(entry, plan):
                yield block.astype(native(block.dtype), copy=False)


def summarise_by_default(
    sides: tuple[Blocks, Blocks],
    a: ArrayEntry,
    b: ArrayEntry,
    advance: Callable[[int], None],
) -> tuple[Summary, Rule]:
    """B's scale is known only after a pass, so the first allows the least that any scale would."""
    strictest = default_rule(a.dtype, b.dtype, 0.0)
    summary = summarise_stored(sides, a, b, strictest, advance)
    rule = default_rule(a.dtype, b.dtype, _scale_of(summary))
    if summary.finite_mismatched and rule != strictest:
        summary = summarise_stored(sides, a, b, rule, lambda _: None)
    return summary, rule


def _scale_of(summary: Summary) -> float:
    """The root mean square of B's finite values, or of A's if those are all zero.

    It stops at 1, or a single mask value of -1e9 would excuse all the rest.
    """
    count = summary.size - summary.expected_nan - summary.expected_inf
    squares = summary.expected_squares or summary.actual_squares
    return math.sqrt(squares / count) if squares < count else 1.0


def summarise_stored(
    sides: tuple[Blocks, Blocks],
    a: ArrayEntry,
    b: ArrayEntry,
    rule: Rule | None,
    advance: Callable[[int], None],
) -> Summary:
    """With no rule, values are compared by equality. `advance` is told each block's size."""
    plan, total = BlockPlan(a, b), Summary()
    with closing(sides[0].read(a, plan)) as of_a, closing(sides[1].read(b, plan)) as of_b:
        for block, x, y in zip(plan, of_a, of_b, strict=True):
            piece = summarise_dense(x, y, rule) if rule else _summarise_equality(x, y)
            piece = piece.reindexed(partial(_place_in_whole, block))
            total = merge([total, piece]) if total.size else piece
            advance(piece.size)
    return total


def _place_in_whole(block: Block, index: Index) -> Index:
    return tuple(map(operator.add, index, (axis.start for axis in block)))


def _summarise_equality(a: Array, b: Array) -> Summary:
    if family_of(a.dtype) != "string":
        unequal = (a != b) & ~(np.isnat(a) & np.isnat(b))
    elif a.dtype.kind == b.dtype.kind:
        unequal = a != b
    else:
        unequal = _as_bytes(a) != _as_bytes(b)
    count = int(np.count_nonzero(unequal))
    first = unravel(int(np.argmax(unequal)), a.shape) if count else None
    return Summary(size=a.size, finite_mismatched=count, first_mismatch=first)


def _as_bytes(strings: Array) -> Array:
    """ONNX's strings are bytes, in UTF-8 if they are text."""
    if strings.dtype.kind == "U":
        strings = np.char.encode(strings, "utf-8", "surrogatepass")
    return np.asarray(strings, object)
