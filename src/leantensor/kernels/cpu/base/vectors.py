"""Portable LLVM vectors and their arithmetic.

A vector may have any number of lanes; LLVM splits it over the registers that the processor has.
Nothing here reorders or fuses floating-point operations unless asked to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from leantensor.arrays.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from leantensor.kernels.cpu.base.registry import primitive

SCALAR = 0  # the lane count of a plain number
# What a primitive returns for a plain number: a Vector while it is traced, an int or a float
# in the kernel that calls it.
Scalar: TypeAlias = Any
Operand: TypeAlias = "Vector | float"

# Numba compiles under one lock, so one stack serves all threads.
builders: list[Any] = []


def emit() -> Any:
    """The LLVM builder of the function being compiled."""
    return builders[-1]


def llvm_type(dtype: DType, lanes: int) -> Any:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def call_intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    module = emit().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


@dataclass(frozen=True, eq=False)
class Vector:
    """A value in registers. A number that meets a vector takes the vector's dtype."""

    value: Any
    dtype: DType
    lanes: int

    @property
    def suffix(self) -> str:
        """How this type is spelled in the name of an LLVM intrinsic."""
        bits = 1 if self.dtype == BOOL else 8 * self.dtype.itemsize
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{bits}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def holding(self, value: Any) -> Vector:
        return Vector(value, self.dtype, self.lanes)

    def apply(self, intrinsic: str, *others: Any) -> Vector:
        name = f"llvm.{intrinsic}.{self.suffix}"
        return self.holding(call_intrinsic(name, self.value.type, self.value, *others))

    def __add__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, "fadd", "add", "add")

    def __sub__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, "fsub", "sub", "sub")

    def __rsub__(self, other: float) -> Vector:
        return _arithmetic(other, self, "fsub", "sub", "sub")

    def __mul__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, "fmul", "mul", "mul")

    def __truediv__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, "fdiv", None, None)

    def __rtruediv__(self, other: float) -> Vector:
        return _arithmetic(other, self, "fdiv", None, None)

    def __and__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, None, "and_", "and_")

    def __or__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, None, "or_", "or_")

    def __xor__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, None, "xor", "xor")

    def __lshift__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, None, "shl", "shl")

    def __rshift__(self, other: Operand) -> Vector:
        return _arithmetic(self, other, None, "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __invert__(self) -> Vector:
        return self ^ (True if self.dtype == BOOL else -1)

    def __neg__(self) -> Vector:
        return self.holding(emit().fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Vector:
        return self.apply("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Vector:
        return _comparison(self, other, "<")

    def __le__(self, other: Operand) -> Vector:
        return _comparison(self, other, "<=")

    def __gt__(self, other: Operand) -> Vector:
        return _comparison(self, other, ">")

    def __ge__(self, other: Operand) -> Vector:
        return _comparison(self, other, ">=")

    def __eq__(self, other: Operand) -> Vector:  # type: ignore[override]
        return _comparison(self, other, "==")

    def __ne__(self, other: Operand) -> Vector:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> bool:
        raise TypeError("a primitive cannot branch on data; use where(), or an @inline helper")


def constant(number: float, dtype: DType, lanes: int = SCALAR) -> Vector:
    element = float(number) if dtype.kind == "f" else int(number)
    value = ir.Constant(llvm_type(dtype, lanes), [element] * lanes if lanes else element)
    return Vector(value, dtype, lanes)


def spread(number: Operand, dtype: DType, lanes: int) -> Vector:
    """A number in each of `lanes` lanes; a vector of that type passes through."""
    if not isinstance(number, Vector):
        return constant(number, dtype, lanes)
    if number.lanes:
        if (number.dtype, number.lanes) != (dtype, lanes):
            raise TypeError(f"{number.lanes} x {number.dtype} does not match {lanes} x {dtype}")
        return number
    number = convert(number, dtype)
    if not lanes:
        return number
    blank = ir.Constant(llvm_type(dtype, lanes), ir.Undefined)
    first = emit().insert_element(blank, number.value, ir.IntType(32)(0))
    return shuffle(Vector(first, dtype, lanes), [0] * lanes)


def shuffle(vector: Vector, order: list[int]) -> Vector:
    positions = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    shuffled = emit().shuffle_vector(vector.value, vector.value, positions)
    return Vector(shuffled, vector.dtype, len(order))


def _alike(*operands: Operand) -> list[Vector]:
    widest = max((x for x in operands if isinstance(x, Vector)), key=lambda x: x.lanes)
    return [spread(x, widest.dtype, widest.lanes) for x in operands]


def _arithmetic(
    left: Operand, right: Operand, floating: str | None, signed: str | None, unsigned: str | None
) -> Vector:
    a, b = _alike(left, right)
    instruction = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned)
    if instruction is None:
        raise TypeError(f"{floating or signed} is not defined for {a.dtype}")
    return a.holding(getattr(emit(), instruction)(a.value, b.value))


def _comparison(left: Operand, right: Operand, relation: str) -> Vector:
    a, b = _alike(left, right)
    method = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
    return Vector(getattr(emit(), method)(relation, a.value, b.value), BOOL, a.lanes)


def convert(vector: Vector, dtype: DType) -> Vector:
    """Change the dtype as C would. Floats become integers only if they fit."""
    source = vector.dtype
    if source == dtype:
        return vector
    if dtype == BOOL:
        return vector != 0
    target = llvm_type(dtype, vector.lanes)
    if target == vector.value.type:
        return Vector(vector.value, dtype, vector.lanes)
    narrows = dtype.itemsize < source.itemsize
    if source.kind == "f" and dtype.kind == "f":
        method = "fptrunc" if narrows else "fpext"
    elif source.kind == "f":
        method = "fptosi" if dtype.kind == "i" else "fptoui"
    elif dtype.kind == "f":
        method = "sitofp" if source.kind == "i" else "uitofp"
    else:
        method = "trunc" if narrows else "sext" if source.kind == "i" else "zext"
    return Vector(getattr(emit(), method)(vector.value, target), dtype, vector.lanes)


def reinterpret(vector: Vector, dtype: Any) -> Vector:
    """The same bits as another dtype of the same size."""
    dtype = np.dtype(dtype)
    return Vector(emit().bitcast(vector.value, llvm_type(dtype, vector.lanes)), dtype, vector.lanes)


@primitive
def float32s(number: Operand, lanes: int) -> Vector:
    return spread(number, FLOAT32, lanes)


@primitive
def float64s(number: Operand, lanes: int) -> Vector:
    return spread(number, FLOAT64, lanes)


@primitive
def int64s(number: Operand, lanes: int) -> Vector:
    return spread(number, INT64, lanes)


@primitive
def full_like(vector: Vector, number: Operand) -> Vector:
    return spread(number, vector.dtype, vector.lanes)


@primitive
def convert_like(vector: Vector, model: Vector) -> Vector:
    return convert(vector, model.dtype)


@primitive
def widen_integers(vector: Vector) -> Vector:
    return convert(vector, INT64)


@primitive
def lane_numbers(lanes: int) -> Vector:
    """0, 1, 2, ... as int64."""
    return Vector(ir.Constant(llvm_type(INT64, lanes), list(range(lanes))), INT64, lanes)


@primitive
def first_lanes(count: Operand, lanes: int) -> Vector:
    """The mask that keeps the first `count` lanes."""
    int32 = np.dtype(np.int32)
    limit = minimum(maximum(spread(count, INT64, SCALAR), 0), lanes)
    return convert(lane_numbers(lanes), int32) < convert(limit, int32)


@primitive
def where(mask: Vector, kept: Operand, otherwise: Operand) -> Vector:
    a, b = _alike(kept, otherwise)
    if mask.lanes and not a.lanes:
        a, b = (spread(x, x.dtype, mask.lanes) for x in (a, b))
    return a.holding(emit().select(mask.value, a.value, b.value))


@primitive
def maximum(a: Vector, b: Operand) -> Vector:
    """The larger one; `b` if either is NaN. That is one instruction on most processors."""
    return where(a > b, a, b)


@primitive
def minimum(a: Vector, b: Operand) -> Vector:
    """The smaller one; `b` if either is NaN."""
    return where(a < b, a, b)


@primitive
def multiply_add(a: Operand, b: Operand, c: Operand) -> Vector:
    """a * b + c, fused where the processor can."""
    a, b, c = _alike(a, b, c)
    return a.apply("fmuladd", b.value, c.value) if a.dtype.kind == "f" else a * b + c


@primitive
def sqrt(vector: Vector) -> Vector:
    return vector.apply("sqrt")


@primitive
def lane(vector: Vector, position: Operand) -> Scalar:
    picked = emit().extract_element(vector.value, spread(position, INT64, SCALAR).value)
    return Vector(picked, vector.dtype, SCALAR)


def fold_lanes(vector: Vector, combine: Any) -> Vector:
    """Reduce the lanes pairwise, in one fixed order."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = list(range(half)), list(range(half, 2 * half))
        vector = combine(shuffle(vector, low), shuffle(vector, high))
    folded: Vector = lane(vector, 0)
    return folded


@primitive
def lane_sum(vector: Vector) -> Scalar:
    return fold_lanes(vector, Vector.__add__)


@primitive
def lane_max(vector: Vector) -> Scalar:
    return fold_lanes(vector, maximum)


@primitive
def lane_min(vector: Vector) -> Scalar:
    return fold_lanes(vector, minimum)


@primitive
def lane_bits(mask: Vector) -> Scalar:
    """A mask of up to 32 lanes as the bits of an integer."""
    packed = emit().bitcast(mask.value, ir.IntType(mask.lanes))
    return Vector(emit().zext(packed, ir.IntType(64)), INT64, SCALAR)


@primitive
def mask_from_bits(bits: Scalar, lanes: int) -> Vector:
    packed = emit().trunc(bits.value, ir.IntType(lanes))
    return Vector(emit().bitcast(packed, llvm_type(BOOL, lanes)), BOOL, lanes)


@primitive
def count_lanes(mask: Vector) -> Scalar:
    return lane_bits(mask).apply("ctpop")


@primitive
def any_lane(mask: Vector) -> Scalar:
    return lane_bits(mask) != 0


@primitive
def lowest_bit(bits: Scalar) -> Scalar:
    """The position of the lowest bit that is set."""
    return bits.apply("cttz", ir.IntType(1)(0))


@primitive
def rarely(condition: Scalar) -> Scalar:
    """Tell LLVM to keep registers for the other branch."""
    return condition.apply("expect", ir.IntType(1)(0))
