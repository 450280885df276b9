"""Know arrays again that are like ones that have been checked, in as few calls as can be."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from leantensor.arrays.tensors import internals, is_tensor, owns_its_elements, plain_address

Guard: TypeAlias = Callable[..., bool]


def tensor_guard(tensors: Sequence[Any], sizes: list[list[Any]], strides: list[list[Any]]) -> Guard:
    """`torch.compile`'s test of types, dtypes, devices, flags, and sizes and strides but for None.

    It also fails if a tensor is given twice, or if a trace, a transform or autocast has begun or
    ended since. It does not see every dispatch mode.
    """
    with suppress(TypeError):  # it is gone, or takes other arguments
        guards = internals().TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        return guards.check  # type: ignore[no-any-return]
    return _guard_in_python(tensors, [[*x, *y] for x, y in zip(sizes, strides, strict=True)])


def _guard_in_python(tensors: Sequence[Any], layouts: list[list[Any]]) -> Guard:
    from leantensor.dispatch.torch_modes import torch_is_watching

    def kind(x: Any) -> object:
        flags = (x.requires_grad, x.is_nested, x.is_neg(), x.is_conj(), x.is_inference())
        return type(x), x.dtype, x.device, x.layout, x.ndim, flags

    def is_alike(x: Any, known: object, layout: list[Any]) -> bool:
        if not (is_tensor(x) and kind(x) == known and owns_its_elements(x)):
            return False
        return all(a in (None, b) for a, b in zip(layout, (*x.shape, *x.stride()), strict=True))

    kinds = list(map(kind, tensors))
    return lambda *others: (
        len(others) == len(set(map(id, others))) == len(kinds)
        and not torch_is_watching()
        and all(map(is_alike, others, kinds, layouts))
    )


def table_guard(table: Any, *lists: Any) -> Guard | None:
    """For contiguous CPU arrays of these types and ranks, and a table with this row.

    None if the arrays are not such themselves.
    """
    arrays = (table, *lists)
    guard = _for_ndarrays(arrays) if type(table) is np.ndarray else _for_tensors(arrays)
    return guard if guard and guard(*arrays) else None


def _for_ndarrays(arrays: Sequence[Any]) -> Guard | None:
    def kinds(arrays: Sequence[Any]) -> list[object]:
        found: list[object] = [
            type(x) is np.ndarray and x.flags.c_contiguous and (x.dtype, x.ndim) for x in arrays
        ]
        return [*found, found[0] and arrays[0].shape[1:]]

    known = kinds(arrays)
    is_plain = all(known[:-1]) and all(x.dtype.isnative for x in arrays)
    return (lambda *others: kinds(others) == known) if is_plain else None


def _for_tensors(tensors: Sequence[Any]) -> Guard | None:
    if not all(plain_address(x) and x.ndim for x in tensors):
        return None
    table, *lists = tensors
    row, is_contiguous = list(table.shape[1:]), sys.modules["torch"].Tensor.is_contiguous
    check = tensor_guard(
        tensors,
        [[None, *row], *([None] * x.ndim for x in lists)],
        [[*row, 1], *([None] * (x.ndim - 1) + [1] for x in lists)],
    )
    if all(x.ndim == 1 for x in lists):
        return check
    return lambda *others: check(*others) and all(map(is_contiguous, others))
