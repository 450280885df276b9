"""See arrays of any rank as the 2-D tables that the kernels take, without copying."""

from collections.abc import Iterator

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
    try:
        tables = tuple(array.reshape(len(array), width, copy=False) for array in arrays)
    except ValueError:
        for position in range(arrays[0].shape[1]):
            yield from as_tables(*(array[:, position] for array in arrays))
    else:
        yield tables
