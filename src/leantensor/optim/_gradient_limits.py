"""Clip NumPy gradients. `IndexedSlices` cannot be changed, so the results are new."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import FLOAT64, Array, accumulator_of
from leantensor.arrays.views import kept
from leantensor.optim._base import Gradients, listed
from leantensor.optim._methods import checked_number
from leantensor.optim._norms import checked_order, clip_factor, norm_is_zero
from leantensor.optim._operands import NUMPY, Gradient
from leantensor.sparse.slices import IndexedSlices

_BLOCK_ELEMENTS = 2**16


def clip_grad_norm(
    grads: Gradients, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> tuple[Any, float]:
    """Gradients scaled so that their joint norm is at most `max_norm`, and the norm before.

    `grads` is a list or dict of arrays, `IndexedSlices` and None, and the result is of that kind.
    Duplicate rows are summed first. Arrays that need no scaling are not copied.
    """
    limit, order = checked_number("max_norm", max_norm, below=None), checked_order(norm_type)
    gradients = _summed(grads)
    with np.errstate(all="ignore"):
        norms = [0.0 if norm_is_zero(x, order) else _norm(x.values, order) for x in gradients if x]
        total = np.linalg.norm(norms or [0.0], order)
        factor = float(clip_factor(total, limit, order, error_if_nonfinite))

        def scale(values: Array) -> Any:
            if factor == 1:
                return values
            dtype = accumulator_of(values.dtype)
            return np.multiply(values, factor, out=np.empty_like(values), dtype=dtype)

        return _rebuilt(grads, gradients, scale), float(total)


def clip_grad_value(grads: Gradients, clip_value: float) -> Any:
    """New gradients with every entry in [-clip_value, clip_value].

    `grads` is a list or dict of arrays, `IndexedSlices` and None, and the result is of that kind.
    Duplicate rows are summed first.
    """
    limit = checked_number("clip_value", clip_value, below=None)

    def clip(values: Array) -> Any:
        with np.errstate(over="ignore"):
            bound = values.dtype.type(limit)
        return np.clip(values, -bound, bound, out=np.empty_like(values))

    return _rebuilt(grads, _summed(grads), clip)


def _summed(grads: Gradients) -> list[Gradient | None]:
    items = listed(grads, "grads")
    keys = grads if isinstance(grads, Mapping) else range(len(items))
    return [
        None if item is None else NUMPY.gradient(item, f"grads[{key!r}]")
        for key, item in zip(keys, items, strict=True)
    ]


def _norm(values: Array, order: float) -> float:
    parts = [
        np.linalg.norm(values[block].astype(FLOAT64).ravel(), order)
        for block in blocks(values.shape, _BLOCK_ELEMENTS)
    ]
    return math.fsum(parts) if order == 0 else float(np.linalg.norm(parts, order))


def _rebuilt(
    grads: Gradients, gradients: list[Gradient | None], change: Callable[[Array], Any]
) -> Any:
    def rebuild(values: Array, rows: Array | None, shape: tuple[int, ...]) -> Any:
        values = kept(change(values))
        return values if rows is None else IndexedSlices(values, rows, shape, copy=False)

    results = [gradient and rebuild(*gradient) for gradient in gradients]
    return dict(zip(grads, results, strict=True)) if isinstance(grads, Mapping) else results
