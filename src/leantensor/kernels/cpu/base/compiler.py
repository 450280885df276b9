"""Turns a kernel and the types of its arguments into an object file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from leantensor.kernels.cpu.base import jobs
from leantensor.kernels.cpu.base.host import target_machine
from leantensor.kernels.cpu.base.memory import BYTE_POINTER
from leantensor.kernels.cpu.base.numba_bridge import PointerType, teach_numba
from leantensor.kernels.cpu.base.pipeline import compile_function

_WORD = ir.IntType(64)
_MOST_LOOKS = 2000  # about a millisecond, after which a helper takes the caller to have left


def compile_kernel(function: Callable[..., None], signature: Sequence[Any]) -> bytes:
    """Machine code with the three entry points that `jobs` describes."""
    teach_numba()
    kinds = [_numba_type(item) for item in signature]
    compiled = compile_function(function, (types.int64, *kinds), is_helper=False)
    module = binding.parse_assembly(compiled.library.get_llvm_str())
    worker = binding.parse_assembly(str(_entry_points(compiled, kinds)))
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


def _entry_points(compiled: Any, kinds: Sequence[Any]) -> Any:
    module = ir.Module()
    work, lead, assist = (
        ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()]), name)
        for name in jobs.ENTRY_POINTS
    )
    _define_work(work, compiled, kinds)
    _define_lead(lead, work)
    _define_assist(assist, work)
    return module


def _slot(builder: Any, slot: int) -> Any:
    return builder.gep(builder.function.args[0], [_WORD(slot)])


def _define_work(work: Any, compiled: Any, kinds: Sequence[Any]) -> None:
    context, description = compiled.target_context, compiled.fndesc
    body_type = context.call_conv.get_function_type(description.restype, description.argtypes)
    body = ir.Function(work.module, body_type, description.mangled_name)
    start, claim, run, done = (work.append_basic_block() for _ in range(4))

    builder = ir.IRBuilder(start)
    task_count = builder.load(_slot(builder, jobs.TASKS))
    arguments = [
        _unpack(context, builder, kind, builder.load(_slot(builder, jobs.ARGUMENTS + position)))
        for position, kind in enumerate(kinds)
    ]
    builder.branch(claim)

    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", _slot(builder, jobs.NEXT), _WORD(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, task_count), run, done)

    builder.position_at_end(run)
    context.call_conv.call_function(
        builder, body, description.restype, description.argtypes, [task, *arguments]
    )
    builder.atomic_rmw("add", _slot(builder, jobs.FINISHED), _WORD(1), "release")
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret_void()


def _yield_processor(builder: Any) -> None:
    kind = ir.FunctionType(ir.IntType(32), []).as_pointer()
    builder.call(builder.inttoptr(builder.load(_slot(builder, jobs.YIELD)), kind), [])


def _define_lead(lead: Any, work: Any) -> None:
    start, look, wait, done = (lead.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)
    builder.atomic_rmw("add", _slot(builder, jobs.OPEN), _WORD(1), "release")
    builder.call(work, lead.args)
    builder.branch(look)

    builder.position_at_end(look)
    finished = builder.load_atomic(_slot(builder, jobs.FINISHED), "acquire", 8)
    task_count = builder.load(_slot(builder, jobs.TASKS))
    builder.cbranch(builder.icmp_signed("<", finished, task_count), wait, done)

    builder.position_at_end(wait)
    _yield_processor(builder)
    builder.branch(look)

    builder.position_at_end(done)
    builder.ret_void()


def _define_assist(assist: Any, work: Any) -> None:
    start, look, wait, run, done = (assist.append_basic_block() for _ in range(5))
    builder = ir.IRBuilder(start)
    builder.branch(look)

    builder.position_at_end(look)
    looks = builder.phi(_WORD)
    is_open = builder.load_atomic(_slot(builder, jobs.OPEN), "acquire", 8)
    builder.cbranch(builder.icmp_signed("!=", is_open, _WORD(0)), run, wait)

    builder.position_at_end(wait)
    _yield_processor(builder)
    following = builder.add(looks, _WORD(1))
    looks.add_incoming(_WORD(0), start)
    looks.add_incoming(following, wait)
    builder.cbranch(builder.icmp_signed("<", following, _WORD(_MOST_LOOKS)), look, done)

    builder.position_at_end(run)
    builder.call(work, assist.args)
    builder.branch(done)

    builder.position_at_end(done)
    builder.ret_void()


def _unpack(context: Any, builder: Any, kind: Any, word: Any) -> Any:
    if isinstance(kind, PointerType):
        return builder.inttoptr(word, BYTE_POINTER)
    if kind is types.none:
        return context.get_dummy_value()
    return builder.bitcast(word, ir.DoubleType()) if kind is types.float64 else word
