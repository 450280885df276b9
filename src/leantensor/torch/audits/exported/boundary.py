"""Pair the graph's inputs and outputs with the module's."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.numerics.deviation import furthest
from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names
from leantensor.program.values import TensorSpec, Value, Values, format_shape
from leantensor.torch.audits.exported.module_run import ModuleRun
from leantensor.torch.audits.values import to_array


def arrays_of(run: ModuleRun) -> dict[str, Value]:
    """The arguments, by path. TorchScript makes inputs of numbers too, even of defaults."""
    given = run.arguments.named(run.module)
    defaults = {
        name: x.default
        for name, x in inspect.signature(run.module.forward).parameters.items()
        if isinstance(x.default, int | float) and name not in given
    }
    named = (given | defaults).items()
    return {n: to_array(x) if isinstance(x, Tensor) else np.asarray(x) for n, x in named}


def pair_arguments(graph: Graph, run: ModuleRun) -> dict[str, str]:
    """The argument for each input: by name, then in order. Exporters drop the unused ones."""
    arrays, pairs = arrays_of(run), dict[str, str]()
    for spec in graph.inputs:
        named = (x for x in arrays if _plain(x) == _plain(spec.name) and x not in pairs.values())
        if path := next((x for x in named if _fits(spec, arrays[x], exactly=False)), None):
            pairs[spec.name] = path
    read = {name for x in run.operations for name in x.node.reads}.union(run.outputs.values())
    left = [x for x in arrays if x not in pairs.values()]
    specs = [x for x in graph.inputs if x.name not in pairs]
    if sum(x in run.inputs for x in left) > len(specs):
        left.sort(key=lambda x: run.inputs.get(x) not in read)
    for spec in specs:
        fitting = [x for exactly in (True, False) for x in left if _fits(spec, arrays[x], exactly)]
        if not fitting:
            shape = "" if spec.shape is None else f" {format_shape(spec.shape)}"
            raise ValueError(
                f"the file's input {spec.name!r} ({spec.dtype}{shape}) fits none of the module's "
                f"arguments; those left are {list_names(left)}"
            )
        pairs[spec.name] = fitting[0]
        left.remove(fitting[0])
    return pairs


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name).lower()


def _fits(spec: TensorSpec, array: Any, exactly: bool) -> bool:
    if spec.dtype is not None and kind_of(spec.dtype) != kind_of(array.dtype):
        return False
    if spec.shape is None:
        return True
    fixed = (a == b for a, b in zip(spec.shape, array.shape, strict=False) if isinstance(a, int))
    return len(spec.shape) == array.ndim and (not exactly or all(fixed))


def pair_results(names: Sequence[str], got: Values, run: ModuleRun) -> dict[str, str]:
    """The path in the module's result for each output: by name, in order, or else by value."""
    ends = {path.rpartition(".")[2]: path for path in run.outputs}
    is_unique = len(ends) == len(run.outputs)
    pairs = {x: ends[x] for x in names if is_unique and x in ends and x.isidentifier()}
    pairs = {name: path for name, path in pairs.items() if path != "output"}
    ours = [x for x in names if x not in pairs]
    theirs = [x for x in run.outputs if x not in pairs.values()]
    if len(ours) == len(theirs):
        return pairs | dict(zip(ours, theirs, strict=True))
    errors = {(a, b): furthest(got.get(a), run.results[b]).error for a in ours for b in theirs}
    for a, b in sorted(errors, key=errors.__getitem__):
        if a not in pairs and b not in pairs.values():
            pairs[a] = b
    return pairs
