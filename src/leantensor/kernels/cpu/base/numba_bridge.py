"""Teaches Numba our vectors, pointers and primitives."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from leantensor.arrays.dtypes import BOOL, DType
from leantensor.kernels.cpu.base import registry
from leantensor.kernels.cpu.base.memory import BYTE_POINTER, Pointer
from leantensor.kernels.cpu.base.pipeline import compile_helper
from leantensor.kernels.cpu.base.vectors import SCALAR, Vector, builders, llvm_type

_ANY_ARGUMENTS = [(types.VarArg(types.Any),)]


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"leantensor.Vector[{lanes} x {element}]")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType) -> None:
        self.element = element
        super().__init__(f"leantensor.Pointer[{element.name} {element.str}]")


class _RegisterModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, ours: Any) -> None:
        super().__init__(manager, ours, _llvm_type(ours))


def _llvm_type(numba_type: Any) -> Any:
    if isinstance(numba_type, PointerType):
        return BYTE_POINTER
    if isinstance(numba_type, VectorType):
        return llvm_type(numba_type.element, numba_type.lanes)
    return llvm_type(_scalar_dtype(numba_type), SCALAR)


def _scalar_dtype(numba_type: Any) -> DType:
    if isinstance(numba_type, types.Boolean):
        return BOOL
    if not isinstance(numba_type, types.Integer | types.Float):
        raise TypingError(f"a primitive cannot take {numba_type}")
    return np.dtype(str(numba_type.name))


def _to_python(numba_type: Any, value: Any) -> Any:
    """What a primitive receives. `value` is None when only the result's type is wanted."""
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, types.BaseTuple):
        return tuple(
            _to_python(item, None if value is None else builders[-1].extract_value(value, position))
            for position, item in enumerate(numba_type)
        )
    if value is None:
        value = ir.Constant(_llvm_type(numba_type), ir.Undefined)
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.element)
    if isinstance(numba_type, VectorType):
        return Vector(value, numba_type.element, numba_type.lanes)
    return Vector(value, _scalar_dtype(numba_type), SCALAR)


def _numba_type(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, tuple):
        return types.Tuple([_numba_type(item) for item in result])
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    if isinstance(result, Vector):
        return VectorType(result.dtype, result.lanes) if result.lanes else from_dtype(result.dtype)
    return types.float64 if isinstance(result, float) else types.literal(result)


def _to_llvm(context: Any, builder: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple):
        items = [_to_llvm(context, builder, item) for item in result]
        return context.make_tuple(builder, _numba_type(result), items)
    if isinstance(result, Pointer | Vector):
        return result.value
    return context.get_constant(types.unliteral(_numba_type(result)), result)


def _trace(
    function: Callable[..., Any], builder: Any, kinds: Sequence[Any], values: Sequence[Any]
) -> Any:
    builders.append(builder)
    try:
        return function(*map(_to_python, kinds, values))
    finally:
        builders.pop()


def _teach(function: Callable[..., Any], patterns: list[tuple[Any, ...]], shared: bool) -> None:
    """Type a call by tracing it into a throwaway function, and lower it by tracing it again.

    A `shared` function is one of Python's operators: calls without our types are left to Numba.
    """

    def generic(_: Any, kinds: Sequence[Any], keywords: dict[str, Any]) -> Any:
        ours = any(isinstance(kind, VectorType | PointerType) for kind in kinds)
        if keywords or (shared and not ours):
            return None
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        builder = ir.IRBuilder(scratch.append_basic_block())
        return _numba_type(_trace(function, builder, kinds, [None] * len(kinds)))(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return _to_llvm(context, builder, _trace(function, builder, signature.args, values))

    _register(function, generic, lower, patterns)


def _register(function: Any, generic: Any, lower: Any, patterns: list[tuple[Any, ...]]) -> None:
    members = {"generic": generic, "prefer_literal": True}
    infer_global(function)(type(function.__name__, (AbstractTemplate,), members))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


@cache
def _teach_types() -> None:
    register_model(VectorType)(_RegisterModel)
    register_model(PointerType)(_RegisterModel)
    binary = "add sub mul truediv and_ or_ xor lshift rshift lt le gt ge eq ne"
    in_place = "iadd isub imul itruediv iand ior"
    pairs = [(VectorType, types.Any), (types.Any, VectorType), (VectorType, VectorType)]
    for name in f"{binary} {in_place}".split():
        moves_pointer = [(PointerType, types.Any)] if name in ("add", "iadd") else []
        _teach(getattr(operator, name), [*pairs, *moves_pointer], shared=True)
    unary: Callable[..., Any]
    for unary in (operator.neg, operator.invert, abs):
        _teach(unary, [(VectorType,)], shared=True)
    _teach(operator.getitem, [(PointerType, types.Any)], shared=True)
    _teach(operator.setitem, [(PointerType, types.Any, types.Any)], shared=True)


def teach_numba() -> None:
    """Register whatever has been declared since the last compilation."""
    _teach_types()
    while registry.pending_primitives:
        _teach(registry.pending_primitives.pop(), _ANY_ARGUMENTS, shared=False)
    while registry.pending_helpers:
        _teach_helper(registry.pending_helpers.pop())


def _teach_helper(helper: Callable[..., Any]) -> None:
    def generic(_: Any, kinds: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return None if keywords else compile_helper(helper, tuple(kinds)).signature

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        compiled = compile_helper(helper, signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    _register(helper, generic, lower, _ANY_ARGUMENTS)
