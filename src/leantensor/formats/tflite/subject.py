"""A `.tflite` file as the subject of an audit.

The reference for an operator is LiteRT's own float32 kernel, with no delegate. Levels are spelt out
around it with ONNX's QuantizeLinear and DequantizeLinear, which the audit already knows.
"""

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

from onnx import helper

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, DType
from leantensor.auditor.plain_subject import PlainSubject
from leantensor.backends.phone import Kernels, Phone
from leantensor.formats.tflite.file import TfliteFile
from leantensor.graph.operators import bind
from leantensor.program import error_models as models
from leantensor.program.dtypes import dtype_of, widen
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node, Program
from leantensor.program.operator import Operator, round_results
from leantensor.program.values import TensorSpec

_OPSETS = {"": 21}
_PRODUCT = models.summing(
    lambda call: call.inputs[1].size / max(len(call.inputs[1]), 1), typical=16, multiplies=True
)
_KINDS = {
    models.MOVES: """RESHAPE TRANSPOSE CONCATENATION PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE GATHER
        GATHER_ND EMBEDDING_LOOKUP SPLIT SPLIT_V PACK UNPACK SQUEEZE EXPAND_DIMS TILE FILL
        SELECT SELECT_V2 REVERSE_V2 DEPTH_TO_SPACE SPACE_TO_DEPTH RELU RELU6 RELU_0_TO_1 NEG ABS
        BROADCAST_TO RESIZE_NEAREST_NEIGHBOR DYNAMIC_UPDATE_SLICE""",
    models.SELECTS: "MAX_POOL_2D REDUCE_MAX REDUCE_MIN MAXIMUM MINIMUM TOPK_V2",
    models.DISCRETE: "FLOOR CEIL ROUND SIGN FLOOR_DIV FLOOR_MOD",
    models.DISCRETE.but(converts=True): "CAST DEQUANTIZE",
    models.ARITHMETIC: "ADD SUB MUL DIV SQUARE SQRT SQUARED_DIFFERENCE LEAKY_RELU PRELU",
    models.NEAR_ONE: "LOGISTIC TANH GELU HARD_SWISH ELU EXP LOG SIN COS POW RSQRT",
    _PRODUCT: "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D FULLY_CONNECTED BATCH_MATMUL",
    models.normalising(models.longest_axis, typical=32): "SOFTMAX LOG_SOFTMAX L2_NORMALIZATION",
}
_MODELS = {kind: model for model, kinds in _KINDS.items() for kind in kinds.split()}


class LiteRtOperator(Operator):
    source = "litert"

    def __init__(self, file: TfliteFile, stored: Any, phone: Phone) -> None:
        kind, self.stored, self._file, self._phone = file.kind(stored), stored, file, phone
        gives_floats = file.scales(stored.outputs[0]) or file.dtype(stored.outputs[0]).kind == "f"
        model = _MODELS.get(kind, models.ROUNDS)
        if model.multiplies and file.scales(stored.inputs[1]) and not file.scales(stored.inputs[0]):
            model = model.but(quantises=(0,))
        is_exact = not gives_floats and model.arithmetic is models.Arithmetic.ROUNDS
        super().__init__(kind, models.DISCRETE if is_exact else model)
        self.kernels: Kernels = "plain"
        self._contents: dict[object, bytes] = {}

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        """A kernel wants its sizes and axes as constants."""
        known, places = self._file.constants, enumerate(self.stored.inputs)
        fixed = {n: inputs[n] for n, at in places if at in known and inputs[n].dtype.kind != "f"}
        fed = [x for at, x in enumerate(inputs) if x is not None and at not in fixed]
        if (
            key := (*(x.shape for x in fed), *(x.tobytes() for x in fixed.values()))
        ) not in self._contents:
            self._contents = {key: self._file.alone(self.stored, inputs, fixed)}
        try:
            return list(self._phone.run(self._contents[key], fed, self.kernels))
        except BackendError as error:
            raise ValueError(str(error)) from None

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        results = self._run(round_results(inputs, list(map(dtype_of, like))))
        return [widen(x, FLOAT64) for x in results], list(map(dtype_of, results))


def _identity() -> Operator:
    return bind(helper.make_node("Identity", ["x"], ["y"]), _OPSETS)


def program_of(file: TfliteFile, phone: Phone) -> Program:
    """A tensor `tN` always holds numbers. Its levels, if it has some, are `tN/levels`."""
    weights: dict[str, Any] = {}
    ends = {at: name for name, at in (file.outputs | file.inputs).items()}

    def name_of(at: int) -> str:
        return "" if at < 0 else ends.get(at, f"t{at}")

    def spelt_out(at: int, kind: str, source: str, target: str) -> Node:
        scales, name = file.scales(at), name_of(at)
        assert scales
        weights[f"{name}/scale"], weights[f"{name}/zero"] = scales[:2]
        reads = source, f"{name}/scale", f"{name}/zero"
        operator = bind(helper.make_node(kind, reads, [target], axis=scales.axis), _OPSETS)
        return Node(f"{name}/{kind}", kind, reads, (target,), payload=operator)

    def rounded(at: int, source: str, target: str) -> Iterator[Node]:
        yield spelt_out(at, "QuantizeLinear", source, levels := f"{name_of(at)}/levels")
        yield spelt_out(at, "DequantizeLinear", levels, target)

    nodes, read = list[Node](), {at: name_of(at) for at in range(-1, len(file.tensors))}
    for at in (x for x in file.inputs.values() if file.scales(x)):
        read[at] += "/rounded"
        nodes += rounded(at, name_of(at), read[at])
    for number, stored in enumerate(file.operators):
        for at in (x for x in stored.inputs if x in file.constants):
            levels = name_of(at) + "/levels" * bool(file.scales(at))
            if levels not in weights and file.scales(at):
                nodes.append(spelt_out(at, "DequantizeLinear", levels, name_of(at)))
            weights[levels] = file.constants[at]
        reads, kind = tuple(read[x] for x in stored.inputs), file.kind(stored)
        if kind in ("QUANTIZE", "DEQUANTIZE") and any(
            map(file.scales, (*stored.inputs, *stored.outputs))
        ):
            operator = _identity()
        else:
            operator = LiteRtOperator(file, stored, phone)
        writes = tuple(name_of(x) + "/unrounded" * bool(file.scales(x)) for x in stored.outputs)
        nodes.append(Node(f"{kind}_{number}", kind, reads, writes, payload=operator))
        for at, name in zip(stored.outputs, writes, strict=True):
            nodes += rounded(at, name, name_of(at)) if file.scales(at) else ()

    def spec(name: str, at: int) -> TensorSpec:
        signature = file.tensors[at].shapeSignature
        sizes = (
            file.shape(at) if signature is None else (None if x < 0 else int(x) for x in signature)
        )
        return TensorSpec(name, FLOAT32 if file.scales(at) else file.dtype(at), tuple(sizes))

    weights |= {
        name_of(at): file.constants[at] for at in file.outputs.values() if at in file.constants
    }
    for name, at in (x for x in file.outputs.items() if x[0] != name_of(x[1])):  # given twice
        nodes.append(Node(name, "Identity", (name_of(at),), (name,), payload=_identity()))
    inputs, outputs = (tuple(starmap(spec, x.items())) for x in (file.inputs, file.outputs))
    return Program(tuple(nodes), inputs, outputs, weights)


class TfliteSubject(PlainSubject):
    offers = "taps"
