"""llama.cpp's graph for a file, with the original's own weights and nothing stored narrowly.

It has to give the original's results to the last bits of float32, whatever the file's types are.
So the one matcher can find a fault in it that quantising would hide.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.auditor.plain_subject import PlainSubject
from leantensor.formats.gguf.file import GgmlType
from leantensor.formats.gguf.operators import GgmlOperator, places_of_rows
from leantensor.formats.gguf.session import GgmlNode
from leantensor.formats.gguf.taps import Described, Namer, setup_of, sources_of, writes_in_part
from leantensor.program.dtypes import widen
from leantensor.program.nodes import Node, Program
from leantensor.program.operator import Operator
from leantensor.program.values import TensorSpec


class _OnWholeTensors(Operator):
    """ggml's nodes read and write views. This one takes and gives the tensors that hold them."""

    source = GgmlOperator.source

    def __init__(self, node: GgmlNode) -> None:
        self._node = node
        self._inner = GgmlOperator(
            node.operation, setup_of(node)._replace(storage=GgmlType.of("F32"))
        )
        super().__init__(node.operation, self._inner.error_model.but(spread=None, closest=None))

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        return self._placed(inputs, self._inner.run(self._views(inputs))[0])

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        (result,), types = self._inner.run_wide(self._views(inputs))
        return self._placed(inputs, result), types

    def _views(self, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(inputs, sources_of(self._node), strict=False)
        return [x and _view(widen(root, FLOAT32), x) for root, x in pairs]

    def _placed(self, inputs: Sequence[Any], result: Array) -> list[Any]:
        target = self._node.result
        if not writes_in_part(self._node):
            return [np.ascontiguousarray(result).reshape(_short(target["root_shape"]))]
        whole = inputs[-1].astype(result.dtype, order="C")
        is_rows = self._node.operation == "SET_ROWS"
        _view(whole, target)[places_of_rows(*self._views(inputs)) if is_rows else ...] = result
        return [whole]


def ideal_subject(call: Iterable[GgmlNode], stand_ins: Mapping[str, str]) -> PlainSubject:
    """Of a call that was watched without values. It lacks only its weights.

    `stand_ins` are operations to compute in place of others.
    """
    nodes, given, weights = list[Node](), dict[str, Array](), set[str]()
    for node, recorded in Namer().nodes(call):
        tensors = [*sources_of(recorded), recorded.result]
        for name, x in zip(node.operands, tensors, strict=False):
            weights.update([name] * bool(x and "weight" in x))
            if x and "root_data" in x:
                given[name] = GgmlType.of(x["code"]).values(x["root_data"], _short(x["root_shape"]))
        for x in (
            x
            for x in recorded.sources
            if x and "root_data" in x and x["root"] == recorded.result["root"]
        ):
            given[node.operands[-1]] = GgmlType.of(x["code"]).values(
                x["root_data"], _short(x["root_shape"])
            )
        try:
            operation = stand_ins.get(recorded.operation, recorded.operation)
            operator = _OnWholeTensors(recorded._replace(operation=operation))
        except NotImplementedError:
            operator = None
        nodes.append(replace(node, payload=operator))
    whole = Program(tuple(nodes))
    program = Program(tuple(whole.upstream(nodes[-1].outputs)), (), (TensorSpec(nodes[-1].name),))
    return PlainSubject(program, given, frozenset(weights))


def _short(shape: Sequence[int]) -> tuple[int, ...]:
    """With the axes that PyTorch's tensor would have."""
    return tuple(shape[shape[0] == 1 :]) if math.prod(shape[:2]) == 1 else tuple(shape)


def _view(root: Array, tensor: Described) -> Array:
    storage = GgmlType.of(tensor["code"])
    offset, *strides = (
        x * storage.block // storage.block_bytes for x in (tensor["offset"], *tensor["strides"])
    )
    strides[-1] //= storage.block
    flat = np.ascontiguousarray(root).reshape(-1)
    if (
        offset + sum((n - 1) * x for n, x in zip(tensor["shape"], strides, strict=True))
        >= flat.size
    ):
        raise ValueError("a view reaches past its tensor")
    return as_strided(flat[offset:], tensor["shape"], [x * flat.itemsize for x in strides])
