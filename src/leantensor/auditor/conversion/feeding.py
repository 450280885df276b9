"""Give each model the same inputs in its own declared types."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.numerics.deviation import is_float
from leantensor.graph.inputs import check_inputs, input_specs
from leantensor.graph.structure import Graph, TensorSpec, Value


def with_wider_inputs(copy: Graph, original: Graph) -> Graph:
    """The copy, accepting floats as wide as the original does. For checking inputs only."""
    theirs = input_specs(original)

    def widen(spec: TensorSpec) -> TensorSpec:
        dtype = theirs.get(spec.name, spec).dtype
        if dtype is None or spec.dtype is None or dtype.itemsize <= spec.dtype.itemsize:
            return spec
        both_floats = kind_of(dtype) == kind_of(spec.dtype) == "float"
        return replace(spec, dtype=dtype) if both_floats else spec

    return replace(copy, inputs=tuple(map(widen, copy.inputs)))


def feeds_for(graph: Graph, feeds: Mapping[str, Value]) -> dict[str, Value]:
    rounded = dict(feeds)
    for name, spec in input_specs(graph).items():
        if is_float(feeds.get(name)) and spec.dtype is not None and kind_of(spec.dtype) == "float":
            with np.errstate(all="ignore"):
                rounded[name] = feeds[name].astype(spec.dtype, copy=False)
    return check_inputs(graph, rounded)
