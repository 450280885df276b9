"""Compare two arrays: their attributes, how they are stored if sparse, and their values."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.views import is_tensor
from leantensor.comparison.assertions.attributes import check_attributes, device_of, layout_of
from leantensor.comparison.assertions.messages import array_failure, attribute_failure
from leantensor.comparison.assertions.options import Failure, IncomparableError, Options
from leantensor.comparison.assertions.scalars import describe_numbers
from leantensor.comparison.chunked import is_dask
from leantensor.comparison.entries import is_sparse
from leantensor.comparison.operands import as_operand, summarise, value_name
from leantensor.comparison.summary import Summary, merge
from leantensor.comparison.tolerances import make_rule
from leantensor.kernels.summary import Rule
from leantensor.sparse.base import SparseArray

# The index arrays of each sparse layout, by torch's names.
_INDEX_ARRAYS = {
    "coo": ("indices",),
    "csr": ("crow_indices", "col_indices"),
    "bsr": ("crow_indices", "col_indices"),
    "csc": ("ccol_indices", "row_indices"),
    "bsc": ("ccol_indices", "row_indices"),
}


def check_arrays(actual: Any, expected: Any, options: Options) -> Failure | None:
    if "torch.distributed.tensor" in sys.modules and (shards := _shards(actual, expected)):
        for name in ("placements", "device_mesh"):
            if getattr(actual, name) != getattr(expected, name):
                return attribute_failure(name, getattr(actual, name), getattr(expected, name))
        actual, expected = shards
    if isinstance(actual, SparseArray) or isinstance(expected, SparseArray):
        options = options._replace(sparse_by_value=True, check_stride=False)
    if is_dask(actual) or is_dask(expected):
        options = options._replace(check_stride=False)
    layouts = layout_of(actual), layout_of(expected)
    devices = device_of(actual), device_of(expected)
    try:
        a, b = as_operand(actual, "actual"), as_operand(expected, "expected")
    except (TypeError, ValueError) as error:
        raise IncomparableError(TypeError, str(error)) from None
    if failure := check_attributes(a, b, layouts, devices, options):
        return failure
    if "meta" in devices:
        return None
    if layouts[0] == layouts[1] and layouts[0] in _INDEX_ARRAYS and not options.sparse_by_value:
        return _check_storage(a, b, layouts[0], options)
    return _check_values(a, b, None, options)


def _shards(actual: Any, expected: Any) -> tuple[Any, Any] | None:
    sharded = sys.modules["torch.distributed.tensor"].DTensor
    if isinstance(actual, sharded) != isinstance(expected, sharded):
        text = "Only one side is a DTensor; pass its .full_tensor() or its .to_local()."
        raise IncomparableError(TypeError, text)
    return (actual.to_local(), expected.to_local()) if isinstance(actual, sharded) else None


def _check_values(a: Any, b: Any, subject: str | None, options: Options) -> Failure | None:
    dtypes = value_name(a), value_name(b)
    rule = make_rule(options.rtol, options.atol, options.equal_nan, options.symmetric, *dtypes)
    if getattr(a, "is_nested", False):
        summary = _summarise_nested(a.unbind(), b.unbind(), rule)
        if isinstance(summary, Failure):
            return summary
    else:
        summary = summarise(a, b, rule, mismatches_only=True)
    if options.tolerates(summary):
        return None

    tolerances = (rule.rtol, rule.atol) if options.rtol is None else (options.rtol, options.atol)
    plain = "Scalars" if a.ndim == 0 else "Tensor-likes"
    subject = subject or (
        f"Quantized {plain.lower()}" if getattr(a, "is_quantized", False) else plain
    )
    if a.ndim == 0:
        x, y = (_only_element(z) for z in (a, b))
        return describe_numbers(subject, x, y, tolerances, options.symmetric)
    is_float8 = dtypes[0].startswith(("float8", "float6", "float4"))
    return array_failure(subject, summary, tolerances, options, name_first=is_float8)


def _only_element(array: Any) -> Any:
    if is_dask(array):
        return array.compute().item()
    return (array.to_dense() if is_sparse(array) else array).item()


def _summarise_nested(ours: Any, theirs: Any, rule: Rule) -> Summary | Failure:
    if len(ours) != len(theirs):
        return attribute_failure("size(0)", len(ours), len(theirs))
    pieces = []
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a.shape != b.shape:
            return attribute_failure(f"[{position}].shape", a.shape, b.shape)
        piece = summarise(a, b, rule, mismatches_only=True)
        pieces.append(piece.reindexed((position,).__add__))
    return merge(pieces)


def _check_storage(a: Any, b: Any, layout: str, options: Options) -> Failure | None:
    name = layout.upper()
    (*a_indices, a_values), (*b_indices, b_values) = _stored(a, layout), _stored(b, layout)
    counts = [("specified values", *(x.shape[-1] for x in (a_indices[-1], b_indices[-1])))]
    if layout == "coo":
        counts.insert(0, ("sparse dimensions", len(a_indices[0]), len(b_indices[0])))
    for counted, ours, theirs in counts:
        if ours != theirs:
            subject = f"The number of {counted} in sparse {name} tensors"
            return Failure(f"{subject} does not match: {ours} != {theirs}")
    if a_values.shape != b_values.shape:  # blocks of another size
        return attribute_failure("values().shape", a_values.shape, b_values.shape)
    exact = options._replace(rtol=0, atol=0, max_mismatched=None, max_mismatched_fraction=None)
    for label, x, y in zip(_INDEX_ARRAYS[layout], a_indices, b_indices, strict=True):
        if failure := _check_values(x, y, f"Sparse {name} {label}", exact):
            return Failure(failure.text)
    return _check_values(a_values, b_values, f"Sparse {name} values", options)


def _stored(array: Any, layout: str) -> list[Any]:
    """The index arrays, then the values."""
    if not is_tensor(array):
        indices = [np.stack(array.coords)] if layout == "coo" else [array.indptr, array.indices]
        return [*indices, array.data]
    if layout == "coo":
        return [array._indices(), array._values()]
    return [*(getattr(array, name)() for name in _INDEX_ARRAYS[layout]), array.values()]
