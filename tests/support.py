"""Helpers that tests of several packages share."""

import tracemalloc

import numpy as np

MIB = 2**20


def traced_peak(job):
    """Peak bytes that Python and NumPy allocate during a second call; the first one compiles."""
    job()
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scrambled(array, rng):
    """The same values with axes reordered, reversed and spread out in memory."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1], array.ndim)
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    room = np.zeros(shape, array.dtype)[(*(slice(None, None, step) for step in steps), ...)]
    view = room.transpose(np.argsort(order))
    view[...] = array
    return view
