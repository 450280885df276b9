"""Compare Dask arrays: each chunk is summarised where it lives, and only summaries travel."""

import itertools
import math
import sys
from functools import partial
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.arrays.views import as_numpy
from leantensor.comparison.dense import summarise_dense
from leantensor.comparison.summary import Summary, merge
from leantensor.kernels.summary import Rule


def is_dask(value: object) -> bool:
    array_type = getattr(sys.modules.get("dask.array"), "Array", None)
    return array_type is not None and isinstance(value, array_type)


def check_chunks(array: Any, name: str) -> None:
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has shape {array.shape}; call its compute_chunk_sizes() first")


def summarise_chunked(actual: Any, expected: Any, rule: Rule, mismatches_only: bool) -> Summary:
    """One side may be an array in memory."""
    if 0 in actual.shape:
        return Summary()
    da = sys.modules["dask.array"]
    chunks = _common_chunks([x.chunks for x in (actual, expected) if is_dask(x)])
    a, b = (
        x.rechunk(chunks) if is_dask(x) else da.from_array(as_numpy(x, name), chunks, name=False)
        for x, name in ((actual, "actual"), (expected, "expected"))
    )
    meta = np.empty((0,) * a.ndim, object)
    summarise = partial(_summarise_chunk, rule, mismatches_only)
    one_each = tuple((1,) * len(sizes) for sizes in chunks)
    pieces = da.map_blocks(summarise, a, b, chunks=one_each, dtype=object, meta=meta)
    whole = da.reduction(
        pieces, _merge_chunks, _merge_chunks, keepdims=True, dtype=object, meta=meta
    )
    summary: Summary = np.asarray(whole.compute()).item()
    return summary


def _common_chunks(chunkings: list[Any]) -> tuple[tuple[int, ...], ...]:
    """Cut wherever either is cut, so that chunks are only ever split and never gathered."""
    common = []
    for sides in zip(*chunkings, strict=True):
        edges = sorted({0, *(edge for sizes in sides for edge in itertools.accumulate(sizes))})
        common.append(tuple(stop - start for start, stop in itertools.pairwise(edges)))
    return tuple(common)


def _summarise_chunk(
    rule: Rule, mismatches_only: bool, a: Any, b: Any, block_info: Any = None
) -> Array:
    a, b = as_numpy(a, "actual"), as_numpy(b, "expected")
    piece = summarise_dense(a, b, rule, mismatches_only=mismatches_only)
    return _boxed(piece.shifted([start for start, _ in block_info[0]["array-location"]]), a.ndim)


def _merge_chunks(pieces: Array, **_: Any) -> Array:
    return _boxed(merge(list(np.asarray(pieces).flat)), np.ndim(pieces))


def _boxed(summary: Summary, ndim: int) -> Array:
    return np.full((1,) * ndim, summary, object)
