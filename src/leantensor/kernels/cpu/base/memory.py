"""Loads, stores and prefetches. Nothing here checks bounds or assumes alignment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from leantensor.arrays.dtypes import INT64, DType
from leantensor.kernels.cpu.base.formats import bits_dtype, decode, encode, register_dtype
from leantensor.kernels.cpu.base.registry import inline, primitive
from leantensor.kernels.cpu.base.vectors import (
    SCALAR,
    Operand,
    Scalar,
    Vector,
    call_intrinsic,
    convert,
    emit,
    first_lanes,
    lane,
    llvm_type,
    spread,
)

CACHE_LINE = 64
BYTE_POINTER = ir.IntType(8).as_pointer()


@dataclass(frozen=True)
class Pointer:
    """How a kernel sees an array: where its first element lies, and its dtype."""

    value: Any
    dtype: DType

    def __add__(self, elements: Operand) -> Pointer:
        return advance(self, spread(elements, INT64, SCALAR) * self.dtype.itemsize)

    def __getitem__(self, position: Operand) -> Scalar:
        number = load(self + position, SCALAR)
        # Numba's arithmetic on narrow or mixed-sign integers holds surprises.
        return number if number.dtype.kind == "f" else convert(number, INT64)

    def __setitem__(self, position: Operand, number: Operand) -> None:
        store(self + position, spread(number, register_dtype(self.dtype), SCALAR))

    def bits_address(self, lanes: int) -> Any:
        return emit().bitcast(self.value, llvm_type(bits_dtype(self.dtype), lanes).as_pointer())


@primitive
def advance(pointer: Pointer, byte_count: Operand) -> Pointer:
    offset = spread(byte_count, INT64, SCALAR)
    return Pointer(emit().gep(pointer.value, [offset.value]), pointer.dtype)


@primitive
def itemsize(pointer: Pointer) -> int:
    return pointer.dtype.itemsize


@primitive
def load(pointer: Pointer, lanes: int) -> Vector:
    """`lanes` adjacent elements."""
    bits = emit().load(pointer.bits_address(lanes), align=1)
    return decode(Vector(bits, bits_dtype(pointer.dtype), lanes), pointer.dtype)


@primitive
def store(pointer: Pointer, vector: Vector) -> None:
    emit().store(encode(vector, pointer.dtype).value, pointer.bits_address(vector.lanes), align=1)


def _element_bits(pointer: Pointer, byte_offset: Operand) -> Any:
    return emit().load(advance(pointer, byte_offset).bits_address(SCALAR), align=1)


def _assemble(pointer: Pointer, byte_offsets: list[Operand]) -> Vector:
    raw, lanes = bits_dtype(pointer.dtype), len(byte_offsets)
    bits = ir.Constant(llvm_type(raw, lanes), ir.Undefined)
    for position, offset in enumerate(byte_offsets):
        bits = emit().insert_element(bits, _element_bits(pointer, offset), ir.IntType(32)(position))
    return decode(Vector(bits, raw, lanes), pointer.dtype)


@primitive
def gather(pointer: Pointer, byte_step: Operand, lanes: int) -> Vector:
    """`lanes` elements, `byte_step` apart."""
    return _assemble(pointer, [byte_step * position for position in range(lanes)])


@primitive
def take(pointer: Pointer, positions: Vector) -> Vector:
    """The elements at these int64 positions."""
    step = pointer.dtype.itemsize
    return _assemble(pointer, [lane(positions, at) * step for at in range(positions.lanes)])


def _gather_some(pointer: Pointer, byte_step: Operand, count: Vector, lanes: int) -> Vector:
    """A loop, because LLVM would hoist the clamps of an unrolled one into the common path."""
    builder, raw = emit(), bits_dtype(pointer.dtype)
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    position = Vector(builder.phi(count.value.type), INT64, SCALAR)
    so_far = builder.phi(llvm_type(raw, lanes))
    element = _element_bits(pointer, position * byte_step)
    bits, following = builder.insert_element(so_far, element, position.value), position + 1
    for phi, first, later in ((position.value, 0, following.value), (so_far, None, bits)):
        phi.add_incoming(ir.Constant(phi.type, first), before)
        phi.add_incoming(later, loop)
    builder.cbranch((following < count).value, loop, after)
    builder.position_at_end(after)
    return decode(Vector(bits, raw, lanes), pointer.dtype)


def _branch(likely: Vector, then: Callable[[], Vector], otherwise: Callable[[], Vector]) -> Vector:
    builder, outcomes = emit(), []
    with builder.if_else(likely.value, likely=True) as arms:
        for arm, compute in zip(arms, (then, otherwise), strict=True):
            with arm:
                outcomes.append((compute(), builder.block))
    either = builder.phi(outcomes[0][0].value.type)
    for vector, block in outcomes:
        either.add_incoming(vector.value, block)
    return outcomes[0][0].holding(either)


@primitive
def read(pointer: Pointer, byte_step: Operand, count: Operand, lanes: int) -> Vector:
    """Up to `lanes` of `count` elements (at least one), `byte_step` apart; then zero bits."""
    available = spread(count, INT64, SCALAR)
    return _branch(
        available >= lanes,
        lambda: _branch(
            spread(byte_step, INT64, SCALAR) == pointer.dtype.itemsize,
            lambda: load(pointer, lanes),
            lambda: gather(pointer, byte_step, lanes),
        ),
        lambda: _gather_some(pointer, byte_step, available, lanes),
    )


@primitive
def _store_lane(pointer: Pointer, vector: Vector, position: Operand) -> None:
    store(pointer, lane(vector, position))


@inline
def write(pointer: Pointer, byte_step: int, count: int, vector: Vector, lanes: int) -> None:
    """Store the first `count` lanes, `byte_step` apart."""
    if byte_step == itemsize(pointer) and count >= lanes:
        store(pointer, vector)
    else:
        for position in range(min(count, lanes)):
            _store_lane(advance(pointer, position * byte_step), vector, position)


@primitive
def prefetch(pointer: Pointer) -> None:
    """Ask for a cache line. Any address is safe: a prefetch neither faults nor reads."""
    _prefetch(pointer, 3)


@primitive
def prefetch_far(pointer: Pointer) -> None:
    """Ask for a line that is needed later, and leave the first-level cache out."""
    _prefetch(pointer, 2)


def _prefetch(pointer: Pointer, locality: int) -> None:
    int32 = ir.IntType(32)
    for_reading, data = int32(0), int32(1)
    call_intrinsic(
        "llvm.prefetch.p0", ir.VoidType(), pointer.value, for_reading, int32(locality), data
    )


@primitive
def load_first(pointer: Pointer, count: Operand, lanes: int) -> Vector:
    """The first `count` of `lanes` adjacent elements, then zero bits. The others are not read."""
    raw = bits_dtype(pointer.dtype)
    blank, mask = spread(0, raw, lanes), first_lanes(count, lanes)
    bits = call_intrinsic(
        f"llvm.masked.load.{blank.suffix}.p0", blank.value.type,
        pointer.bits_address(lanes), ir.IntType(32)(1), mask.value, blank.value,
    )  # fmt: skip
    return decode(blank.holding(bits), pointer.dtype)
