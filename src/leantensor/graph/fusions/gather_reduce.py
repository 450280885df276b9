"""Gather of rows, then ReduceSum or ReduceMean over the last axes of the indices."""

import math

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.fusions.absorption import Connections
from leantensor.graph.fusions.bags import MODES, is_integers, is_table, reduce_bags
from leantensor.graph.fusions.expressions import attributes_of
from leantensor.graph.fusions.fused import Fusion, Values
from leantensor.program.nodes import Node


def find_gather_reduce(reduce: Node, wiring: Connections) -> Fusion | None:
    chain = wiring.private_chain(reduce.inputs[0], "Gather") if reduce.inputs else []
    if not chain or len(chain[0].inputs) != 2 or len(reduce.inputs) > 2:
        return None
    gather = chain[0]
    gather_axis = attributes_of(gather, wiring.graph).get("axis", 0)
    if gather_axis > 0:
        return None
    attributes = attributes_of(reduce, wiring.graph)
    axes_name = reduce.inputs[1] if len(reduce.inputs) == 2 else ""
    fixed_axes = np.array(attributes.get("axes", ()), np.int64)

    def shortcut(values: Values) -> Array | None:
        table, indices = map(values.get, gather.inputs)
        axes = values[axes_name] if axes_name else fixed_axes
        if not (is_table(table) and is_integers(indices) and is_integers(axes, 1)):
            return None
        if gather_axis not in (0, -table.ndim) or not indices.size:
            return None
        rank, kept = indices.ndim + table.ndim - 1, indices.ndim - len(axes)
        reduced = sorted(axis + rank if axis < 0 else axis for axis in axes.tolist())
        if not reduced or kept < 0 or reduced != list(range(kept, indices.ndim)):
            return None
        bounds = np.arange(0, indices.size + 1, math.prod(indices.shape[kept:]))
        bags = reduce_bags(table, indices, bounds, MODES[reduce.op_type])
        ones = (1,) * len(axes) if attributes.get("keepdims", 1) else ()
        return None if bags is None else bags.reshape(indices.shape[:kept] + ones + table.shape[1:])

    return Fusion([*chain, reduce], shortcut)
