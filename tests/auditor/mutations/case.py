"""One node with its inputs, and models of many such nodes side by side."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from leantensor.graph.operators.registry import NEWEST_OPSET, find_definition, qualified_name
from tests.graph.building import model

MICROSOFT = "com.microsoft"
_USUAL_OPSET = 24  # the runtimes accept it


@dataclass(frozen=True)
class Case:
    """The first element of input `nan_in` must not reach the last element of the first result."""

    op_type: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    wrong: dict = field(default_factory=dict)  # attributes, each with a value that is a fault
    outputs: int = 1
    opset: int = _USUAL_OPSET
    domain: str = ""
    nan_in: int | None = 0
    is_coarse: bool = False  # a right runtime may round its inputs to 8 bits

    @property
    def definition(self):
        version = 1 if self.domain else onnx.defs.get_schema(self.op_type, self.opset).since_version
        return find_definition(self.op_type, version, self.domain)

    @property
    def name(self):
        return f"{qualified_name(self.domain, self.op_type)}-{self.opset}"

    def but(self, **changes):
        return replace(self, **changes)

    def beside_nan(self):
        """None if it has no input that could hold one."""
        x = self.inputs[self.nan_in] if self.inputs and self.nan_in is not None else None
        first = x[0] if isinstance(x, list) else x
        if first is None or first.dtype.kind != "f":
            return None
        first = first.copy()
        first.flat[0] = np.nan
        inputs = list(self.inputs)
        inputs[self.nan_in] = [first, *x[1:]] if isinstance(x, list) else first
        return self.but(inputs=tuple(inputs))


def case(op_type, *inputs, **attributes):
    """An attribute given as a tuple is its right value and a wrong one."""
    wrong = {name: x[1] for name, x in attributes.items() if isinstance(x, tuple)}
    right = {name: x[0] if name in wrong else x for name, x in attributes.items()}
    opset = _USUAL_OPSET if onnx.defs.has(op_type, _USUAL_OPSET) else NEWEST_OPSET
    return Case(op_type, inputs, right, wrong, opset=opset)


def microsoft(op_type, *inputs, **attributes):
    return case(op_type, *inputs, **attributes).but(domain=MICROSOFT, opset=_USUAL_OPSET)


class Draws:
    """Seeded tensors."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def normal(self, *shape):
        return np.asarray(self._rng.standard_normal(shape), np.float32)

    def between(self, low, high, *shape):
        return np.asarray(self._rng.uniform(low, high, shape), np.float32)

    def whole(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self._rng.integers(low, high, shape), dtype)

    def levels(self, *shape):
        return self.whole(0, 256, *shape, dtype=np.uint8)

    def weight_levels(self, *shape):
        """Of 7 bits, whose products no processor saturates."""
        return self.whole(-64, 64, *shape, dtype=np.int8)


def int64(*values):
    return np.array(values, np.int64)


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def side_by_side(cases):
    """A model and its inputs, from cases of one opset by node name."""
    nodes, feeds = [], {}
    for name, each in cases.items():
        reads = ["" if x is None else f"{name}:x{at}" for at, x in enumerate(each.inputs)]
        writes = [f"{name}:y{at}" for at in range(each.outputs)]
        nodes.append(
            helper.make_node(
                each.op_type, reads, writes, name, domain=each.domain, **each.attributes
            )
        )
        feeds.update((read, x) for read, x in zip(reads, each.inputs, strict=True) if read)
    (opset,) = {each.opset for each in cases.values()}
    inputs = [_declared(name, x) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for each in nodes for name in each.output]
    return model(nodes, inputs, outputs, opset=opset, domains=[MICROSOFT]), feeds


def _declared(name, value):
    if isinstance(value, list):
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, value.shape)
