"""Segment operations on JAX arrays. Importing this imports JAX.

Compiled code cannot raise. So a bad index is replaced by a harmless one, what it belongs to becomes
NaN, and `checkify` is told. A call on concrete arrays raises, as it does for NumPy.
"""

import copy
import functools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from leantensor.dispatch.declaration import Declaration, Pullback
from leantensor.dispatch.jax_checks import reported
from leantensor.dispatch.jax_front_end import compiled, has_tracer, on_host, portable_form
from leantensor.dispatch.jax_kernels import is_at_least, kernel_form
from leantensor.dispatch.jax_sparsity import SHOWS_LOOKUPS, marked
from leantensor.dispatch.jax_standard import STANDARD
from leantensor.dispatch.standard import trailing
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.portable import list_entries
from leantensor.segment.request import (
    CLOSED_OFFSETS,
    IDS,
    ROWS,
    SegmentCall,
    check_offsets,
    check_rows,
    check_segment_ids,
)

# From so many gathered elements on, a kernel repays the call.
_LEAST_ELEMENTS = 2**17


class _Guarded(NamedTuple):
    request: SegmentCall  # in which every index is valid
    bad_rows: Any  # for each index, or None
    bad_bounds: Any  # a scalar, or None


def reduce(operation: Declaration, data: Any, sparse: bool, *fields: Any) -> Any:
    request = _checked(SegmentCall(*fields), data, data.shape[0])
    if sparse and request.indices is not None:
        data = marked(data)
        if SHOWS_LOOKUPS.value:
            return compiled(_reduce_gathered, operation, (data, False, *request))
    return compiled(_reduce, operation, (data, False, *request))


def softmax(operation: Declaration, data: Any, ids: Any, segments: int | None) -> Any:
    request = _checked(SegmentCall(None, ids, None, segments, IDS, "sum"), data, data.shape[0])
    return compiled(_softmax, operation, (data, ids, request.segments))


def table_gradient(operation: Declaration, grad: Any, data: Any, rows: int, *fields: Any) -> Any:
    request = _checked(SegmentCall(*fields)._replace(segments=grad.shape[0]), (grad, data), rows)
    return compiled(_gradient, operation, (grad, data, rows, *request))


def weights_gradient(operation: Declaration, grad: Any, data: Any, *fields: Any) -> Any:
    request = SegmentCall(*fields)._replace(segments=grad.shape[0])
    return compiled(_gradient, operation, (grad, data, *_checked(request, (grad, data), len(data))))


def _checked(request: SegmentCall, data: Any, rows: int) -> SegmentCall:
    """With its number of segments. If nothing is traced, bad values raise."""
    is_eager = request.check_indices and not has_tracer(jax.tree.leaves((data, request[:3])))
    if request.grouping == IDS and request.segments is None:
        if has_tracer([request.bounds]):
            raise ValueError(
                "num_segments is None, but segment_ids is traced, so the largest is not known; "
                "pass num_segments"
            )
        request = request._replace(segments=check_segment_ids(on_host(request.bounds), None))
    elif is_eager and request.grouping == IDS:
        check_segment_ids(on_host(request.bounds), request.segments)
    if is_eager and request.indices is not None:
        indices, bounds = on_host(request.indices), on_host(request.bounds)
        if request.grouping != IDS and bounds is not None:
            check_offsets(bounds, indices.size)
            indices = indices[: bounds[-1]] if request.grouping == CLOSED_OFFSETS else indices
        check_rows(indices, rows, request.grouping)
    return request


def _as_ids(ids: Any) -> Any:
    """Signed, and wide enough for any size. An unsigned id that is too large turns negative."""
    return ids.astype(ids.dtype if ids.dtype == jnp.int32 else int)


def _report(bad: Any, values: Any, name: str, allowed: str) -> Any:
    return reported(bad, values, f"{name} holds {{}}; it must be {allowed}")


def _guard(request: SegmentCall, rows: int) -> _Guarded:
    indices, bounds, bad_rows, bad_bounds = request.indices, request.bounds, None, None
    if bounds is not None:
        bounds = _as_ids(bounds)
        if request.grouping == IDS:
            bad = (bounds < 0) | (bounds >= request.segments)
            bad_bounds = _report(bad, bounds, "segment_ids", f"in [0, {request.segments})").any()
            bounds = jnp.where(bad, 0, bounds)
        else:
            first = jnp.arange(bounds.shape[0]) == 0
            bad = jnp.where(first, bounds != 0, bounds < jnp.roll(bounds, 1))
            allowed = f"0 at first, never decreasing, and at most {indices.size}"
            bad_bounds = _report(bad | (bounds > indices.size), bounds, "offsets", allowed).any()
            bounds = jnp.where(bad_bounds, 0, bounds)
    if indices is not None:
        indices = _as_ids(indices)
        bad_rows = outside = (indices < 0) | (indices >= rows)
        if request.grouping == CLOSED_OFFSETS:
            bad_rows &= jnp.arange(indices.size) < bounds[-1]
        name = "indices" if request.grouping == IDS else "input"
        bad_rows = _report(bad_rows, indices, name, f"in [0, {rows}), the rows of the table")
        indices = jnp.where(outside, 0, indices)
    return _Guarded(request._replace(indices=indices, bounds=bounds), bad_rows, bad_bounds)


def _mark(dtype: Any) -> float:
    """NaN. Integers have none, and take the value that `jnp.take` fills in."""
    if jnp.issubdtype(dtype, jnp.floating):
        return math.nan
    return int(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max)


def _spoiled(result: Any, bad: Any) -> Any:
    mark = jnp.full((), _mark(result.dtype), result.dtype)
    return jnp.where(trailing(bad, result.ndim), mark, result)


def _reduce_unguarded(operation: Declaration, data: Any, request: SegmentCall) -> Any:
    """On ndarrays. The kernel notices bad values itself, so only then do they cost a pass."""
    with suppress(IndexError, ValueError):
        return operation.cpu(data, False, *request)
    if request.indices is not None:
        outside = (request.indices < 0) | (request.indices >= len(data))
        with suppress(ValueError):  # for bad bounds
            flags = request._replace(
                indices=outside.astype(np.int32), weights=None, mode="sum", padding=NO_PADDING
            )
            is_bad = operation.cpu(np.arange(2), False, *flags) > 0
            guarded = request._replace(indices=np.where(outside, 0, request.indices))
            result = operation.cpu(data, False, *guarded)
            result[is_bad] = _mark(data.dtype)
            return result
    shape = operation.shapes(data, False, *request).shape  # type: ignore[union-attr]
    return np.full(shape, _mark(data.dtype), data.dtype)


@functools.cache
def _spoiling(operation: Any) -> Declaration:
    """With three more arguments: what to spoil, and the indices and bounds before their guard."""

    def cpu(data: Any, sparse: bool, *rest: Any) -> Any:
        request = SegmentCall(*rest[:-3])._replace(indices=rest[-2], bounds=rest[-1])
        return _reduce_unguarded(operation, data, request)

    def gradient(wanted: set[str], result: Any, *given: Any) -> Pullback:
        pull, arrays, settings = operation.gradient(wanted, result, *given[:-3])

        def pull_unspoiled(grad: Any, bad: Any, *rest: Any) -> Any:
            if bad.any():
                grad = grad.copy()
                grad[bad] = 0
            return pull(grad, *rest)

        return Pullback(pull_unspoiled, [given[-3], *arrays], settings)

    spoiling: Declaration = copy.copy(operation)
    spoiling.argument_names = [*operation.argument_names, "bad", "given_indices", "given_bounds"]
    spoiling.cpu, spoiling.gradient = cpu, gradient
    spoiling.portable = lambda *given: _spoiled(operation.portable(*given[:-3]), given[-3])
    return spoiling


def _bad_segments(guarded: _Guarded, count: int) -> Any:
    request, bad_rows, bad_bounds = guarded
    if request.grouping == ROWS:
        return bad_rows.any(1)
    if bad_rows is None:
        return bad_bounds

    def locate() -> Any:
        plain = request._replace(weights=None, padding=-1)
        segments = list_entries(STANDARD, plain, count).segments
        return jnp.zeros(count + 1, bool).at[segments].max(bad_rows)[:-1] | bad_bounds

    return jax.lax.cond(bad_rows.any() | bad_bounds, locate, lambda: jnp.zeros(count, bool))


def _suited(request: SegmentCall) -> SegmentCall:
    """On a CPU, XLA scatters rows a third faster than it sums along the middle of three axes."""
    if request.grouping != ROWS or jax.default_backend() != "cpu":
        return request
    bags, length = request.indices.shape
    if not (is_at_least(bags, 1) and is_at_least(length, 2)):
        return request
    ids, weights = (
        None if x is None else x.reshape(-1) for x in (request.indices, request.weights)
    )
    return SegmentCall(ids, jnp.arange(bags * length) // length, weights, bags, IDS, *request[5:])


def _reduce(operation: Declaration, data: Any, sparse: bool, *fields: Any) -> Any:
    guarded = _guard(SegmentCall(*fields), data.shape[0])
    request = guarded.request
    shape = operation.shapes(data, sparse, *request).shape  # type: ignore[union-attr]
    entries = data.shape[0] if request.indices is None else request.indices.size
    bad = _bad_segments(guarded, shape[0])
    if 0 in (*shape, data.shape[0], entries):
        return _spoiled(jnp.zeros(shape, data.dtype), bad)
    if not is_at_least(entries * math.prod(shape[1:]), _LEAST_ELEMENTS):
        return _spoiled(portable_form(operation, data, sparse, *_suited(request)), bad)
    spoiling = _spoiling(operation)
    unread = [spoiling.argument_names.index(name) for name in ("indices", "bounds", "bad")]
    return kernel_form(spoiling, data, sparse, *request, bad, *fields[:2], unread=unread)


def _reduce_gathered(operation: Declaration, data: Any, sparse: bool, *fields: Any) -> Any:
    """`_reduce`, whose derivative reaches the table only by a gather of the rows that count.

    Unless the derivative needs their values, nothing reads them, and XLA drops the gather.
    """
    guarded, rows = _guard(SegmentCall(*fields), data.shape[0]), data.shape[0]
    request = guarded.request
    if 0 in (data.size, request.indices.size):
        return _reduce(operation, data, sparse, *fields)
    entries = list_entries(STANDARD, request, request.segments)
    counts = ~guarded.bad_rows.reshape(-1) & (entries.segments < entries.count)
    places = data.at[jnp.where(counts, entries.rows, rows)]
    gathered = places.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    bad = _bad_segments(guarded, entries.count)

    def from_rows(gathered: Any, weights: Any, segments: Any, bad: Any) -> Any:
        flat = SegmentCall(None, segments, weights, entries.count + 1, IDS, request.mode)
        return _spoiled(portable_form(operation, gathered, sparse, *flat)[:-1], bad)

    @jax.custom_jvp
    def reduced(moving: Any, fixed: Any, table: Any, arrays: Any) -> Any:
        return _reduce(operation, table, sparse, *arrays, *fields[3:])

    def differentiate(given: Any, tangents: Any) -> Any:
        moved = tuple(
            ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in tangents[0]
        )
        slope = jax.jvp(lambda *moving: from_rows(*moving, *given[1]), given[0], moved)[1]
        return reduced(*given), slope

    reduced.defjvp(differentiate, symbolic_zeros=True)  # or JAX would make a table of zeros
    constants = jax.lax.stop_gradient((data, fields[:3]))
    return reduced((gathered, entries.weights), (entries.segments, bad), *constants)


def _softmax(operation: Declaration, data: Any, ids: Any, segments: int) -> Any:
    request, _, bad = _guard(SegmentCall(None, ids, None, segments, IDS, "sum"), data.shape[0])
    if 0 in (data.size, segments):
        return _spoiled(data, bad)
    form = kernel_form if is_at_least(data.size, _LEAST_ELEMENTS) else portable_form
    return _spoiled(form(operation, data, request.bounds, segments), bad)


def _gradient(operation: Declaration, grad: Any, data: Any, *rest: Any) -> Any:
    fields = len(SegmentCall._fields)
    request, bad_rows, bad = _guard(SegmentCall(*rest[-fields:]), data.shape[0])
    result = portable_form(operation, grad, data, *rest[:-fields], *request)
    return _spoiled(result, bad if bad_rows is None else bad | bad_rows.any())
