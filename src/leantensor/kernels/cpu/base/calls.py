"""Calls out of a kernel: to a C function, or to another kernel."""

from __future__ import annotations

from llvmlite import ir

from leantensor.arrays.dtypes import INT64
from leantensor.kernels.cpu.base import jobs
from leantensor.kernels.cpu.base.memory import BYTE_POINTER, Pointer
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import SCALAR, Operand, Scalar, Vector, emit, spread

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_MOST_ARGUMENTS = 32


def _on_stack(words: int) -> ir.Value:
    builder = emit()
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.block)  # or each turn of a loop would take more
        return builder.alloca(_WORD, words)


def _as_word(word: Operand | Pointer) -> ir.Value:
    if isinstance(word, Pointer):
        return emit().ptrtoint(word.value, _WORD)
    return spread(word, INT64, SCALAR).value


@primitive
def address_in(pointer: Pointer) -> Scalar:
    return Vector(_as_word(pointer), INT64, SCALAR)


@primitive
def ask(function: Scalar, handle: Scalar) -> Scalar:
    """What `int32 function(void *handle, int64 *answer)` answers, or -1 for an error code."""
    builder, answer = emit(), _on_stack(1)
    kind = ir.FunctionType(_INT, [BYTE_POINTER, answer.type]).as_pointer()
    arguments = [builder.inttoptr(handle.value, BYTE_POINTER), answer]
    code = builder.call(builder.inttoptr(function.value, kind), arguments)
    is_right = builder.icmp_signed("==", code, code.type(0))
    return Vector(builder.select(is_right, builder.load(answer), _WORD(-1)), INT64, SCALAR)


def _job(tasks: Operand, words: tuple[Operand | Pointer, ...]) -> ir.Value:
    builder, job = emit(), _on_stack(jobs.ARGUMENTS + _MOST_ARGUMENTS)
    header = [tasks if slot == jobs.TASKS else 0 for slot in range(jobs.ARGUMENTS)]
    for slot, word in enumerate([*header, *words]):
        builder.store(_as_word(word), builder.gep(job, [_WORD(slot)]))
    return job


def _call(function: Scalar, *arguments: ir.Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [x.type for x in arguments]).as_pointer()
    emit().call(emit().inttoptr(function.value, kind), arguments)


@primitive
def run_alone(work: Scalar, words: tuple[Operand | Pointer, ...]) -> None:
    """Run the `Variant` with this `address` as one task. Its constants may be left out."""
    _call(work, _job(1, words))


@primitive
def run_on_team(
    parallel: Scalar, threads: Scalar, work: Scalar, tasks: Scalar,
    words: tuple[Operand | Pointer, ...],
) -> None:  # fmt: skip
    """As `run_alone`, for many tasks. `parallel` and `threads` are from `threads.borrow_team`."""
    _call(parallel, work.value, _job(tasks, words), emit().trunc(threads.value, _INT), _INT(0))
