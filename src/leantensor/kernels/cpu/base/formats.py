"""From the bits of an array element to a number in a register, and back.

Floats narrower than float32 are float32 in registers, bool is uint8, and the rest stay as they are.
"""

import numpy as np
from llvmlite import ir

from leantensor.arrays.dtypes import BOOL, FLOAT16, FLOAT32, DType, is_ml_dtype, native
from leantensor.kernels.cpu.base.host import host
from leantensor.kernels.cpu.base.vectors import (
    Vector,
    convert,
    emit,
    lane,
    llvm_type,
    minimum,
    reinterpret,
    where,
)

_UINT8, _UINT16, _UINT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32)


def bits_dtype(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def register_dtype(dtype: DType) -> DType:
    dtype = native(dtype)
    if dtype == BOOL:
        return _UINT8
    if dtype == FLOAT16 or is_ml_dtype(dtype):
        return FLOAT32
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise TypeError(f"kernels cannot read {dtype}")
    return dtype


def decode(bits: Vector, dtype: DType) -> Vector:
    if not dtype.isnative and dtype.itemsize > 1:
        bits = bits.apply("bswap")
    dtype = native(dtype)
    if dtype == BOOL:
        return minimum(bits, 1)
    if dtype.name == "bfloat16":
        return reinterpret(convert(bits, _UINT32) << 16, FLOAT32)
    if dtype == FLOAT16:
        return _decode_float16(bits)
    if is_ml_dtype(dtype):
        return _look_up(bits, dtype)
    return reinterpret(bits, register_dtype(dtype))


def encode(vector: Vector, dtype: DType) -> Vector:
    """Round to nearest, ties to even."""
    if not dtype.isnative:
        return encode(vector, native(dtype)).apply("bswap")
    if dtype == BOOL:
        return convert(convert(vector, BOOL), _UINT8)
    vector = convert(vector, register_dtype(dtype))
    if dtype.name == "bfloat16":
        bits = reinterpret(vector, _UINT32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return convert(where(vector == vector, rounded, 0x7FC0), _UINT16)
    if dtype == FLOAT16:
        return _encode_float16(vector)
    if vector.dtype != dtype:
        raise TypeError(f"kernels cannot write {dtype}")
    return reinterpret(vector, bits_dtype(dtype))


def _decode_float16(bits: Vector) -> Vector:
    if host().converts_float16:
        return convert(reinterpret(bits, FLOAT16), FLOAT32)
    wide = convert(bits, _UINT32)
    magnitude = (wide & 0x7FFF) << 13
    # Multiplying moves the exponent's bias, and normalises subnormals on the way.
    finite = reinterpret(reinterpret(magnitude, FLOAT32) * 2.0**112, _UINT32)
    unsigned = where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return reinterpret(unsigned | ((wide & 0x8000) << 16), FLOAT32)


def _encode_float16(vector: Vector) -> Vector:
    if host().converts_float16:
        return reinterpret(convert(vector, FLOAT16), _UINT16)
    size = abs(vector)
    bits = reinterpret(size, _UINT32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats next to 0.5 are as far apart as float16's subnormals, so the addition rounds.
    subnormal = reinterpret(size + 0.5, _UINT32) - 0x3F000000
    unsigned = where(size < 2.0**-14, subnormal, minimum(normal, 0x7C00))
    sign = (reinterpret(vector, _UINT32) >> 16) & 0x8000
    return convert(where(size == size, unsigned, 0x7E00) | sign, _UINT16)


def _look_up(bits: Vector, dtype: DType) -> Vector:
    """Read a one-byte format from a table of its 256 values."""
    if dtype.itemsize != 1:
        raise TypeError(f"kernels cannot read {dtype}")
    builder, name = emit(), f"values_of_{dtype.name}"
    table = builder.module.globals.get(name)
    if table is None:
        with np.errstate(all="ignore"):
            values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).view(np.uint32)
        table = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(32), 256), name)
        table.initializer = ir.Constant(table.value_type, values.tolist())
        table.linkage, table.global_constant = "internal", True

    def entry(code: Vector) -> object:
        return builder.load(builder.gep(table, [ir.IntType(32)(0), convert(code, _UINT32).value]))

    if not bits.lanes:
        return reinterpret(Vector(entry(bits), _UINT32, 0), FLOAT32)
    found = ir.Constant(llvm_type(_UINT32, bits.lanes), ir.Undefined)
    for position in range(bits.lanes):
        found = builder.insert_element(found, entry(lane(bits, position)), ir.IntType(32)(position))
    return reinterpret(Vector(found, _UINT32, bits.lanes), FLOAT32)
