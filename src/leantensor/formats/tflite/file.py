"""A `.tflite` file, and files that hold one of its operators."""

import copy
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.backends.protocol import import_runtime
from leantensor.backends.runtimes.phones import signature_order
from leantensor.program.errors import ModelError

_TYPES = "f4 f2 i4 u1 i8 O ? i2 c8 i1 f8 c16 u8 O O u4 u2 i1"  # by their numbers in the schema
_INT4 = 17


class Scales(NamedTuple):
    scale: Array
    zero: Array
    axis: int


class TfliteFile:
    """Only its first graph counts. Tensors go by their numbers."""

    def __init__(self, path: Path) -> None:
        self.content = path.read_bytes()
        if self.content[4:8] != b"TFL3":
            raise ModelError(f"{path}: it is not a LiteRT model")
        import_runtime("ai_edge_litert", "litert")
        self._schema = schema = import_runtime("ai_edge_litert.schema_py_generated", "litert")
        try:
            self._model = model = schema.ModelT.InitFromPackedBuf(self.content)
            signature = min(model.signatureDefs or (), key=lambda x: x.subgraphIndex, default=None)
            self._graph = graph = model.subgraphs[signature.subgraphIndex if signature else 0]
            self.tensors, self.operators = graph.tensors, graph.operators or []
            self.inputs = self._ends(signature and signature.inputs, graph.inputs)
            self.outputs = self._ends(signature and signature.outputs, graph.outputs)
            self.constants = {
                at: x for at in range(len(self.tensors)) if (x := self._value(at)) is not None
            }
        except (struct.error, ValueError, LookupError, TypeError) as error:
            raise ModelError(f"{path}: it is truncated or damaged") from error
        self._kinds = {
            x: name for name, x in vars(schema.BuiltinOperator).items() if name.isupper()
        }

    def kind(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        custom = code.customCode and code.customCode.decode(errors="replace")
        return str(custom or self._kinds.get(max(code.builtinCode, code.deprecatedBuiltinCode)))

    def dtype(self, at: int) -> DType:
        code, names = self.tensors[at].type, _TYPES.split()
        return np.dtype(names[code] if code < len(names) else object)

    def shape(self, at: int) -> tuple[int, ...]:
        return () if self.tensors[at].shape is None else tuple(map(int, self.tensors[at].shape))

    def scales(self, at: int) -> Scales | None:
        found = self.tensors[at].quantization
        if (
            found is None
            or found.scale is None
            or not len(found.scale)
            or self.dtype(at).kind == "f"
        ):
            return None
        scale = np.asarray(found.scale, FLOAT32)
        zero = np.broadcast_to(0 if found.zeroPoint is None else found.zeroPoint, scale.shape)
        shape, axis = (
            (-1,) * (scale.size > 1),
            min(found.quantizedDimension, len(self.shape(at)) - 1),
        )
        return Scales(scale.reshape(shape), zero.astype(self.dtype(at)).reshape(shape), axis)

    def alone(self, operator: Any, operands: Sequence[Any], fixed: Mapping[int, Array]) -> bytes:
        """The operator in float32, whatever levels it had. What is not `fixed` is fed."""
        schema, graph = self._schema, self._schema.SubGraphT()
        model, made = schema.ModelT(), copy.copy(operator)
        model.version, model.buffers, graph.tensors = 3, [schema.BufferT()], []

        def add(at: int, shape: Sequence[int], data: Array | None = None) -> int:
            graph.tensors.append(tensor := schema.TensorT())
            tensor.shape, tensor.type = list(shape), 0 if self.scales(at) else self.tensors[at].type
            if data is not None:
                tensor.buffer = len(model.buffers)
                model.buffers.append(buffer := schema.BufferT())
                buffer.data = np.frombuffer(data.tobytes(), np.uint8)
            return len(graph.tensors) - 1

        pairs = enumerate(zip(operator.inputs, operands, strict=True))
        made.inputs = [
            -1 if at < 0 else add(at, x.shape, fixed.get(slot)) for slot, (at, x) in pairs
        ]
        made.outputs = graph.outputs = [add(at, self.shape(at)) for at in operator.outputs]
        graph.inputs = [x for slot, x in enumerate(made.inputs) if x >= 0 and slot not in fixed]
        made.intermediates, graph.operators = None, [made]
        if getattr(made.builtinOptions, "quantizedBiasType", 0):
            made.builtinOptions = copy.copy(made.builtinOptions)
            made.builtinOptions.quantizedBiasType = 0
        # Control flow refers to the other graphs by their places.
        others = self._model.subgraphs[1:] if self._calls_graphs(operator) else []
        if others:
            for tensor in (x for x in graph.tensors if x.buffer):
                tensor.buffer += len(self._model.buffers)
            model.buffers = [*self._model.buffers, *model.buffers]
        model.subgraphs, model.operatorCodes = [graph, *others], self._model.operatorCodes
        builder = import_runtime("flatbuffers", "litert").Builder(1024)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    @staticmethod
    def _calls_graphs(operator: Any) -> bool:
        options = filter(None, (operator.builtinOptions, operator.builtinOptions2))
        return any("ubgraphIndex" in name for x in options for name in vars(x))

    def _ends(self, named: Any, numbers: Any) -> dict[str, int]:
        if not named:
            return {self.tensors[x].name.decode(errors="replace"): int(x) for x in numbers}
        found = {x.name.decode(errors="replace"): x.tensorIndex for x in named}
        return {name: found[name] for name in sorted(found, key=signature_order)}

    def _value(self, at: int) -> Array | None:
        buffer, shape = self._model.buffers[self.tensors[at].buffer], self.shape(at)
        data = buffer.data
        if buffer.offset > 1:  # Past 2 GiB, weights follow the flatbuffer.
            data = np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        if data is None or not len(data) or self.dtype(at).hasobject:
            return None if all(shape) else np.empty(shape, self.dtype(at))
        if self.tensors[at].type == _INT4:
            signed = np.asarray(data).view(np.int8)
            data = np.stack([signed << 4 >> 4, signed >> 4], -1).ravel()[: int(np.prod(shape))]
        return np.asarray(data).view(self.dtype(at)).reshape(shape)
