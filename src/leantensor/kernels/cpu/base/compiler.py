"""Turns a kernel and the types of its arguments into an object file."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.registry import CPUDispatcher

from leantensor.kernels.cpu.base.host import target_machine
from leantensor.kernels.cpu.base.memory import BYTE_POINTER
from leantensor.kernels.cpu.base.numba_bridge import JIT_OPTIONS, PointerType, teach_numba

_WORD = ir.IntType(64)


def compile_kernel(function: Callable[..., None], signature: Sequence[Any], entry: str) -> bytes:
    """Machine code for `void entry(int64 *job)`, which runs tasks until none is left.

    A job is the next task's number, the number of tasks, then one word for each argument.
    """
    teach_numba()
    kinds = [_numba_type(item) for item in signature]
    # Not numba.njit, which NUMBA_DISABLE_JIT turns off: kernels cannot run as Python.
    dispatcher = CPUDispatcher(function, targetoptions={"nopython": True, **JIT_OPTIONS})
    arguments = (numba.int64, *kinds)
    dispatcher.compile(arguments)
    compiled = dispatcher.overloads[arguments]
    module = binding.parse_assembly(compiled.library.get_llvm_str())
    worker = binding.parse_assembly(str(_worker(compiled, kinds, entry)))
    worker.triple, worker.data_layout = module.triple, module.data_layout
    module.link_in(worker)
    code: bytes = target_machine().emit_object(module)
    return code


def _numba_type(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return PointerType(item)
    if item is None:
        return types.none
    if item is int or item is float:
        return types.int64 if item is int else types.float64
    return types.literal(item)


def _worker(compiled: Any, kinds: Sequence[Any], entry: str) -> Any:
    context, description = compiled.target_context, compiled.fndesc
    module = ir.Module()
    body_type = context.call_conv.get_function_type(description.restype, description.argtypes)
    body = ir.Function(module, body_type, description.mangled_name)
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()]), entry)
    (job,) = worker.args
    start, claim, run, done = (worker.append_basic_block() for _ in range(4))

    builder = ir.IRBuilder(start)
    task_count, *words = (
        builder.load(builder.gep(job, [_WORD(slot)])) for slot in range(1, len(kinds) + 2)
    )
    arguments = [_unpack(context, builder, *pair) for pair in zip(kinds, words, strict=True)]
    builder.branch(claim)

    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", job, _WORD(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, task_count), run, done)

    builder.position_at_end(run)
    context.call_conv.call_function(
        builder, body, description.restype, description.argtypes, [task, *arguments]
    )
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret_void()
    return module


def _unpack(context: Any, builder: Any, kind: Any, word: Any) -> Any:
    if isinstance(kind, PointerType):
        return builder.inttoptr(word, BYTE_POINTER)
    if kind is types.none:
        return context.get_dummy_value()
    return builder.bitcast(word, ir.DoubleType()) if kind is types.float64 else word
