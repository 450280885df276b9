"""The comparison of two plain arrays of one shape in one place, declared for each route."""

import importlib
import sys
from functools import partial
from typing import Any

from leantensor.arrays.dtypes import named_dtype
from leantensor.arrays.tensors import internals, is_tensor, readable
from leantensor.arrays.views import as_numpy, dtype_name
from leantensor.comparison.dense import MOST_UNCOMPILED, summarise_dense, summarise_with
from leantensor.comparison.summary import Summary
from leantensor.dispatch.declaration import Routine
from leantensor.kernels.summary import Rule


def _on_cpu(actual: Any, expected: Any, rule: Rule, mismatches_only: bool) -> Summary:
    if mismatches_only and "ml_dtypes" not in sys.modules:
        actual, expected = _without_bfloat16(actual), _without_bfloat16(expected)
    a, b = as_numpy(actual, "actual"), as_numpy(expected, "expected")
    return summarise_dense(a, b, rule, mismatches_only=mismatches_only)


def _without_bfloat16(array: Any) -> Any:
    """A small tensor as float32, which is exact: NumPy's bfloat16 takes a second to import."""
    if is_tensor(array) and dtype_name(array) == "bfloat16" and array.numel() <= MOST_UNCOMPILED:
        with internals().outside_transforms():
            return readable(array, "a tensor").detach().float()
    return array


def _on_device(kernels: str, a: Any, b: Any, rule: Rule, mismatches_only: bool) -> Summary:
    if not a.numel():
        return Summary()
    a, b = readable(a, "actual"), readable(b, "expected")
    dtypes = (named_dtype(dtype_name(a)), named_dtype(dtype_name(b)))
    # Inside torch.func.grad, even a new tensor would be a wrapper without memory.
    with internals().outside_transforms():
        run = partial(importlib.import_module(kernels).summarise, a.detach(), b.detach(), rule)
        return summarise_with(run, tuple(a.shape), dtypes, mismatches_only, False)


SUMMARISE = Routine[Summary](
    cpu=_on_cpu,
    gpu=partial(_on_device, "leantensor.kernels.gpu.compare"),
    portable=partial(_on_device, "leantensor.kernels.portable.compare"),
)
