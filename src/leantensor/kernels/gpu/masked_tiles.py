"""How a masked sweep is cut into tiles.

A tile has two sides: one counts slices, the other the elements of a slice. Each side runs through
all of its axes as one, so a short axis leaves no lanes idle. The side that holds the innermost axis
in memory leads: it lies along the tile's columns, where neighbouring threads are.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from leantensor.arrays.layout import merge_axes

Loop = tuple[int, ...]  # a size, then the steps of x, y, the mask, out, and the slice's slot
_MASK = 2
_TILE = 2048


class SweepSide(NamedTuple):
    loops: list[Loop]  # innermost first, counted in units
    lanes: int
    advance: int  # the units that a tile covers
    unit: int = 1  # the neighbours that one wide access serves

    @property
    def units(self) -> int:
        return math.prod(loop[0] for loop in self.loops)

    @property
    def tiles(self) -> int:
        return -(-self.units // self.advance)


class SweepTiling(NamedTuple):
    slices: SweepSide
    elements: SweepSide
    elements_lead: bool
    # For each array, whether a unit is consecutive in it. All its steps then count units.
    wide: tuple[bool, ...]


def plan_tiles(
    shape: Sequence[int], axes: Sequence[int], order: Sequence[int],
    strides: Sequence[Sequence[int]], widest_unit: int,
) -> SweepTiling:  # fmt: skip
    """`order` lists the axes as they lie in memory, outermost first."""
    inward = [axis for axis in reversed(order) if shape[axis] > 1]
    elements_lead = not inward or inward[0] in axes

    def leads(axis: int) -> bool:
        return (axis in axes) == elements_lead

    leading, other = (
        merge_axes(
            (shape[axis], *(each[axis] for each in strides))
            for axis in order
            if leads(axis) == is_leading
        )[::-1]
        or [(1, 0, 0, 0, 0, 0)]
        for is_leading in (True, False)
    )
    run = math.prod(shape[axis] for axis in takewhile(leads, inward))
    across, down = (math.prod(loop[0] for loop in loops) for loops in (leading, other))
    columns = _columns(run, across, down, elements_lead)
    unit = min(widest_unit, columns)
    wide = _wide_arrays(leading, other, unit)
    if any(wide):
        (size, *steps), *outer = leading
        leading = [(size // unit, *(step * unit for step in steps)), *outer]
        leading, other = ([_in_units(loop, wide, unit) for loop in x] for x in (leading, other))
    else:
        unit = 1
    # A run of three is not cut, or two programs would fetch the same memory.
    lead = SweepSide(
        leading, columns, 3 if (run, columns, unit) == (3, 4, 1) else columns // unit, unit
    )
    rows = SweepSide(other, _TILE // columns, _TILE // columns)
    return SweepTiling(*((rows, lead) if elements_lead else (lead, rows)), elements_lead, wide)


def _columns(run: int, across: int, down: int, elements_lead: bool) -> int:
    """One of few widths, since each is compiled anew. `run` lies together in memory."""
    if (down < 16 and across >= _TILE) or (elements_lead and run >= _TILE):
        return _TILE
    if run < 8 and down >= 256:
        return 4
    return 128 if run >= 128 and not elements_lead else 32


def _wide_arrays(leading: list[Loop], other: list[Loop], unit: int) -> tuple[bool, ...]:
    """Those that move along a unit, if each unit is aligned, and kept or masked as a whole."""
    (size, *steps), *outer = leading
    wide = tuple(step == 1 for step in steps)
    is_aligned = size % unit == 0 and not any(
        loop[1 + array] % unit for loop in (*outer, *other) for array in range(5) if wide[array]
    )
    return wide if is_aligned and not steps[_MASK] and max(steps) == 1 else (False,) * 5


def _in_units(loop: Loop, wide: tuple[bool, ...], unit: int) -> Loop:
    size, *steps = loop
    return size, *(step // unit if x else step for step, x in zip(steps, wide, strict=True))
