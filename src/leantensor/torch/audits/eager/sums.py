"""What PyTorch's operators would give if they added their terms one after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantensor.arrays.torch_internals import TorchDispatchMode, decompositions, schema_of
from leantensor.program import manner
from leantensor.torch.audits.values import to_array, to_tensor

aten, prims = torch.ops.aten, torch.ops.prims


def summed_plainly(run: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Only the drift is taken from the decompositions, which may be what a compiler gets wrong."""
    with _Decomposing():
        plain = run()
    with _Decomposing(), manner.computing(manner.Manner()):
        usual = run()
    results = zip(run(), plain, usual, strict=True)
    return [x + (a - b).nan_to_num(0, 0, 0) if x.is_floating_point() else x for x, a, b in results]


def _sum(x: Tensor, dims: Sequence[int], **_: Any) -> Tensor:
    return to_tensor(manner.total(to_array(x), dims), x.device).squeeze(tuple(dims))


def _variance(x: Tensor, dims: Sequence[int], correction: float = 1, **_: Any) -> Tensor:
    count = math.prod(x.shape[dim] for dim in dims)
    mean = to_tensor(manner.total(to_array(x), dims), x.device) / count
    return _sum((x - mean).square(), dims) / max(count - correction, 0)


def _running_sum(x: Tensor, dim: int, **_: Any) -> Tensor:
    terms = manner.as_terms(to_array(x))
    return to_tensor(np.add.accumulate(terms, dim, terms.dtype), x.device).to(x.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return to_tensor(manner.product(to_array(a), to_array(b)), a.device)


_SUMS: dict[Any, Callable[..., Tensor]] = {
    prims.sum.default: _sum,
    prims.var.default: _variance,
    aten.cumsum.default: _running_sum,
    aten.mm.default: _product,
    aten.bmm.default: _product,
}


class _Decomposing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SUMS and args[0].is_floating_point() and args[0].ndim:
            return _SUMS[func](*args, **kwargs)
        is_simple = func.is_view or torch.Tag.pointwise in func.tags or schema_of(func).is_mutable
        if is_simple or func not in decompositions:
            return func(*args, **kwargs)
        with self:
            result = decompositions[func](*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result
