"""Helpers that tests of several packages share."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from leantensor.arrays.dtypes import named_dtype

MIB = 2**20
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork or signals")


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


def golden_cases(name):
    """TensorFlow's and Keras's results, as pytest parameters with arrays decoded."""

    def decode(item):
        if item.keys() != {"dtype", "shape", "data"}:
            return item
        values = [float(x) if isinstance(x, str) else x for x in item["data"]]
        return np.array(values, named_dtype(item["dtype"])).reshape(item["shape"])

    text = (Path(__file__).parent / "data" / "golden" / f"{name}.json").read_text()
    return [pytest.param(x, id=x["name"]) for x in json.loads(text, object_hook=decode)["cases"]]
