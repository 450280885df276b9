"""Backends that get the first result of every node wrong by a chosen amount."""

import numpy as np
from onnx import helper

from tests.auditor.planting import computing, editing


def scaling(by):
    """Floats are off by this share. Whole numbers double, and truths turn over."""

    def change(x):
        if x.dtype.kind == "f":
            return x.astype(np.float64) * (1 + by)
        return ~x if x.dtype == bool else x * 2

    return _changing(change)


def nudging(by):
    """The last element is off by this share of the results' size, or a whole number by 1."""

    def change(x):
        x = x.copy()
        size = np.nanmean(np.abs(x.astype(np.float64)))
        x.flat[-1] = x.flat[-1] + by * size if x.dtype.kind == "f" else int(x.flat[-1]) ^ 1
        return x

    return _changing(change)


def _changing(change):
    def changed(x):
        if isinstance(x, list):
            return [*x[:-1], changed(x[-1])] if x else [np.zeros(1, np.float32)]
        return np.asarray(change(x), x.dtype)

    def kernel(node, operands, run):
        first, *others = run(operands)
        return [changed(first), *others]

    return computing(kernel)


def misreading(attributes):
    """Each node, by name, has the attribute that is given here as a name and a value."""

    def edit(proto):
        for node in proto.graph.node:
            wrong = helper.make_attribute(*attributes[node.name])
            next(x for x in node.attribute if x.name == wrong.name).CopyFrom(wrong)

    return editing(edit)
