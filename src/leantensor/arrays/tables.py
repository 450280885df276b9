"""See arrays of any rank as the 2-D tables that the kernels take, without copying."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from leantensor.arrays.dtypes import Array


def as_tables(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """2-D views of arrays that share their trailing shape. Together they cover the arrays.

    Usually there is one set of views; there are more if the trailing axes cannot be merged.
    """
    if all(array.ndim == 2 for array in arrays):
        yield arrays
        return
    width = int(np.prod(arrays[0].shape[1:]))
    if all(map(_has_even_rows, arrays)):
        yield tuple(array.reshape(len(array), width) for array in arrays)
        return
    for position in range(arrays[0].shape[1]):
        yield from as_tables(*(array[:, position] for array in arrays))


def _has_even_rows(array: Array) -> bool:
    """Whether one stride leads through all the trailing axes, so that `reshape` does not copy."""
    if array.flags.c_contiguous:
        return True
    axes = [pair for pair in zip(array.shape[1:], array.strides[1:], strict=True) if pair[0] != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
