"""A folder that shows a fault of an ONNX model without leantensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources

import jinja2
import numpy as np
from onnx import (
    ModelProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from leantensor.auditor.report.data import Culprit, ReportData
from leantensor.auditor.report.reproducers import tolerance_for
from leantensor.backends.hosted import Choice
from leantensor.backends.registry import BUILT_IN, registered_names
from leantensor.backends.resolution import choose
from leantensor.backends.specs import name_in
from leantensor.backends.stage import suit_piece
from leantensor.backends.worker.environments import find_python
from leantensor.formats.onnx.subject import OnnxEvidence
from leantensor.graph.element_types import is_numpy_number, onnx_type_of
from leantensor.graph.protos import to_proto
from leantensor.program.errors import ModelError
from leantensor.program.values import Value

# Nothing from the model enters the script, so no name can become code.
_SCRIPT = resources.files(__package__).joinpath("reproduce.py.jinja").read_text("utf-8")
_ONNX_REFERENCE = """\
from onnx.reference import ReferenceEvaluator

REPEATS = 1


def load(path, inputs, outputs):
    def run(feeds):
        try:
            with np.errstate(all="ignore"):  # Unlike a CPU runtime, it keeps float16 in float16.
                return ReferenceEvaluator(path).run(outputs, feeds)
        except Exception as error:
            print(f"onnx.reference cannot run it ({error!r:.80}), so ONNX Runtime does")
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return ort.InferenceSession(path, options).run(outputs, feeds)

    return run
"""
_README = """\
{kind} fault: {message}

Nodes:    {nodes}
Shapes:   {shapes}
Backend:  {backend}
Expected: from {source}

Run `python reproduce.py`. It exits with 1 while the fault shows, with 0 once it is gone, and
with 2 if it cannot tell.

input_N.pb, expected_N.pb and actual_N.pb belong to the Nth input or output of model.onnx, and
are in the format of ONNX's own test data. There is no actual_N.pb if the backend gave no result.
"""


def files_of(
    evidence: OnnxEvidence, culprit: Culprit, report: ReportData
) -> Iterator[tuple[str, bytes]]:
    if choice := _choice_of(evidence.backend):
        evidence = replace(
            evidence, piece=suit_piece(evidence.piece, evidence.feeds, choice.backend)
        )
    model = typed_model(evidence)
    yield "model.onnx", model.SerializeToString()
    for role, declared, values in _roles(evidence, model):
        for n, info in enumerate(declared):
            if info.name in values:
                yield f"{role}_{n}.pb", _serialize(info.name, values[info.name], info.type)
    yield "reproduce.py", _script(culprit, evidence, model).encode()
    is_conversion = culprit.kind == "conversion"
    source = culprit.reference_source or report.reference
    readme = _README.format(
        kind=culprit.kind,
        message=culprit.message,
        nodes=", ".join(f"{node.name!r} ({node.op_type})" for node in evidence.piece.nodes),
        shapes=culprit.shapes,
        backend="any" if is_conversion else f"{evidence.backend} {report.backend_version}",
        source="the original model" if is_conversion else f"the reference ({source})",
    )
    yield "README.txt", readme.encode(errors="backslashreplace")


def typed_model(evidence: OnnxEvidence) -> ModelProto:
    """ONNX's checker wants each output's type and rank. Sizes stay open."""
    model = to_proto(evidence.piece)
    inferred = shape_inference.infer_shapes(model).graph.output
    for spec, output, guess in zip(
        evidence.piece.outputs, model.graph.output, inferred, strict=True
    ):
        if spec.dtype is not None and spec.shape is not None:
            continue  # The fault may lie in what the model declares.
        value = evidence.expected.get(output.name)
        declared = _type_of(value)
        if output.name not in evidence.expected or value is None or _is_empty_list(value):
            declared = guess.type if guess.type.WhichOneof("value") else declared
        elif guess.type.HasField("optional_type"):
            declared = helper.make_optional_type_proto(declared)
        output.type.CopyFrom(declared)
        if output.type.HasField("tensor_type"):
            # A conversion's expected value may have another type or rank than the piece gives.
            tensor, known = output.type.tensor_type, guess.type.tensor_type
            tensor.elem_type = known.elem_type or tensor.elem_type
            rank = len((known if known.HasField("shape") else tensor).shape.dim)
            tensor.shape.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension()] * rank))
    return model


def _is_empty_list(value: Value) -> bool:
    return isinstance(value, list) and not value


def _type_of(value: Value) -> TypeProto:
    if isinstance(value, np.ndarray | np.generic):
        return helper.make_tensor_type_proto(onnx_type_of(value.dtype), [None] * value.ndim)
    first = value[0] if isinstance(value, list) and value else None
    element = onnx_type_of(first.dtype) if isinstance(first, np.ndarray) else TensorProto.FLOAT
    inner = helper.make_tensor_type_proto(element, None)
    wrap = helper.make_optional_type_proto if value is None else helper.make_sequence_type_proto
    return wrap(inner)


def _serialize(name: str, value: Value, declared: TypeProto) -> bytes:
    plain = [_plain(x) for x in value] if isinstance(value, list) else _plain(value)
    if declared.HasField("optional_type") or plain is None:
        return bytes(numpy_helper.from_optional(plain, name).SerializeToString())
    if isinstance(plain, list):
        return bytes(numpy_helper.from_list(plain, name).SerializeToString())
    return bytes(numpy_helper.from_array(plain, name).SerializeToString())


def _plain(value: Value) -> Value:
    if value is None:
        return None
    if not isinstance(value, np.ndarray | np.generic):
        raise ModelError(f"a value of type {type(value).__name__} cannot be saved")
    return np.asarray(value, object if value.dtype.kind in "UST" else None)


def _script(culprit: Culprit, evidence: OnnxEvidence, model: ModelProto) -> str:
    choice = _choice_of(evidence.backend)
    lines = choice.backend.reproducer(choice.own_options) if choice else None
    python = find_python(choice.python) if choice and lines else None
    got = evidence.got or {}
    values = [*evidence.feeds.values(), *evidence.expected.values()]
    dtypes = {x.dtype for x in values if isinstance(x, np.ndarray | np.generic)}
    kinds = {
        role: {
            n: str(info.type.WhichOneof("value")).removesuffix("_type")
            for n, info in enumerate(declared)
            if info.name in saved
        }
        for role, declared, saved in _roles(evidence, model)
    }
    has_containers = any(kind != "tensor" for each in kinds.values() for kind in each.values())
    is_plain = not has_containers and all(map(is_numpy_number, dtypes))
    blames_backend = culprit.kind not in ("conversion", "model")
    keeps_types = choice is not None and choice.backend.needs_output_types
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(_SCRIPT).render(
        runtime=lines or _ONNX_REFERENCE,
        python=python and ascii(python),
        # Another environment need not have it.
        uses_onnx=not (python and is_plain and len(kinds["expected"]) == len(model.graph.output)),
        undeclared=[
            n for n, x in enumerate(evidence.piece.outputs) if x.dtype is None and not keeps_types
        ],
        kinds=kinds,
        tolerance=tolerance_for(evidence),
        has_containers=has_containers,
        has_narrow_types=any(x.kind not in "OUST" and not is_numpy_number(x) for x in dtypes),
        checks_types=blames_backend
        and any(
            _dtype(got[x]) != _dtype(value) for x, value in evidence.expected.items() if x in got
        ),
        second_opinion=not lines and blames_backend and bool(got),
        may_crash=evidence.got is None and (bool(lines) or not blames_backend),
        cannot_run=evidence.got is None
        and not lines
        and blames_backend
        and evidence.backend not in BUILT_IN,
    )


def _choice_of(spec: str) -> Choice | None:
    """None for our own executor, and for a function."""
    name = name_in(spec)
    return choose(spec) if name not in BUILT_IN and name in registered_names() else None


def _dtype(value: Value) -> object:
    return getattr(value, "dtype", None)


def _roles(
    evidence: OnnxEvidence, model: ModelProto
) -> list[tuple[str, Sequence[ValueInfoProto], Mapping[str, Value]]]:
    return [
        ("input", model.graph.input, evidence.feeds),
        ("expected", model.graph.output, evidence.expected),
        ("actual", model.graph.output, evidence.got or {}),
    ]
