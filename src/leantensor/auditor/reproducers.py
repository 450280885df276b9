"""Write each culprit as a folder that shows its fault without leantensor."""

import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from onnx import (
    ModelProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    helper,
    numpy_helper,
    shape_inference,
)

from leantensor.auditor.deviation import distance, is_float, roundoff, tensor_pairs
from leantensor.auditor.evidence import Evidence
from leantensor.auditor.report import AuditReport, Culprit
from leantensor.graph.encoding import is_numpy_number, onnx_type_of
from leantensor.graph.errors import ModelError
from leantensor.graph.serializing import to_proto
from leantensor.graph.structure import Value

_LOOSEST_TOLERANCE = 1e-3
_NARROW_ROUNDINGS = 16

# Nothing from the model enters the script, so no name can become code.
_SCRIPT = '''\
"""Exits with 1 while the fault in README.txt shows, and with 0 once it is gone."""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
try:
    import numpy as np
    import onnx
{% if runtime == "openvino" %}
    import openvino as ov
{% elif runtime == "onnxruntime" %}
    import onnxruntime as ort
{% else %}
    from onnx.reference import ReferenceEvaluator
{% endif %}
    from onnx import numpy_helper
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(2)

HERE = Path(__file__).parent
TOLERANCE = {{ "%.3g" % tolerance }}  # for floats, as a share of |expected| + mean |expected|


def load(role, declared):
    values = {}
    for n, info in enumerate(declared):
        if (path := HERE / f"{role}_{n}.pb").exists():
{% if has_containers %}
            proto, convert = {
                "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
                "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
                "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
            }[info.type.WhichOneof("value")]
            values[info.name] = convert(proto.FromString(path.read_bytes()))
{% else %}
            values[info.name] = numpy_helper.to_array(onnx.load_tensor(path))
{% endif %}
    return values


{% if has_raw_types and runtime in ("onnxruntime", "openvino") %}
def from_bytes(raw, onnx_type, shape):
    return numpy_helper.to_array(onnx.TensorProto(data_type=onnx_type, dims=shape, raw_data=raw))


{% endif %}
def run(model, feeds):
{% if runtime in ("onnxruntime", "openvino") %}
    model = onnx.ModelProto.FromString(model.SerializeToString())
{% if has_raw_types and runtime == "openvino" %}
    types = [output.type.tensor_type.elem_type for output in model.graph.output]
{% endif %}
    for output in model.graph.output:
        output.ClearField("type")  # The runtime works out types and shapes for itself.
{% endif %}
{% if runtime == "onnxruntime" %}
    print("onnxruntime", ort.__version__)
    options = ort.SessionOptions()
{% if "optimize" in options %}
    options.graph_optimization_level = ort.GraphOptimizationLevel.{{ levels[options.optimize] }}
{% endif %}
{% if "threads" in options %}
    options.intra_op_num_threads = {{ options.threads | int }}
{% endif %}
    providers = [{{ options.get("provider", "CPUExecutionProvider") | tojson }}]
    session = ort.InferenceSession(model.SerializeToString(), options, providers=providers)
{% if has_raw_types %}
    import ctypes  # It takes types that NumPy lacks only as raw memory.

    held = {}
    for name, array in feeds.items():
        tensor = numpy_helper.from_array(array)
        held[name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(held[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    results = session.run_with_ort_values(None, held)
    raw = [ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()) for x in results]
    return [from_bytes(data, x.element_type(), x.shape()) for data, x in zip(raw, results)]
{% else %}
    return session.run(None, feeds)
{% endif %}
{% elif runtime == "openvino" %}
    print("openvino", ov.__version__)
    core, config = ov.Core(), {}
{% if "precision" in options %}
    config["INFERENCE_PRECISION_HINT"] = {{ options.precision | tojson }}
{% endif %}
{% if "threads" in options %}
    config["INFERENCE_NUM_THREADS"] = {{ options.threads | int }}
{% endif %}
    read = core.read_model(model.SerializeToString())
    compiled = core.compile_model(read, {{ options.get("device", "CPU") | tojson }}, config)
    request, arrays = compiled.create_infer_request(), list(feeds.values())
    if len(arrays) != len(read.inputs):  # It drops inputs that it does not need.
        arrays = [feeds[port.get_node().get_friendly_name()] for port in read.inputs]
    for n, array in enumerate(arrays):
        if array.dtype == object:
            tensor = ov.Tensor(array.astype(str))
        else:
            tensor = ov.Tensor(compiled.input(n).get_element_type(), ov.Shape(list(array.shape)))
            raw = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
            tensor.data.reshape(-1).view(np.uint8)[:] = raw
        request.set_input_tensor(n, tensor)
    request.infer()
    results = [request.get_output_tensor(n) for n in range(len(compiled.outputs))]
{% if has_raw_types %}
    return [from_bytes(x.data.tobytes(), t, list(x.shape)) for x, t in zip(results, types)]
{% else %}
    return [np.array(x.str_data if x.element_type == ov.Type.string else x.data) for x in results]
{% endif %}
{% else %}
    try:
        with np.errstate(all="ignore"):  # Unlike a CPU runtime, it keeps float16 in float16.
            return ReferenceEvaluator(model).run(None, feeds)
    except Exception as error:
        print(f"onnx.reference cannot run it ({error!r:.80}), so ONNX Runtime does")
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)
{% endif %}


def difference(got, expected):
{% if has_containers %}
    if got is None or expected is None:
        return None if got is expected else f"got {got}, expected {expected}"
    if isinstance(expected, list):
        if len(got) != len(expected):
            return f"got {len(got)} tensors, expected {len(expected)}"
        return next(filter(None, map(difference, got, expected)), None)
{% endif %}
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape:
        return f"got shape {got.shape}, expected {expected.shape}"
    wrong = got != expected
    if "float" in expected.dtype.name:
        with np.errstate(all="ignore"):
            x, y = got.astype(float), expected.astype(float)
            size = np.where(np.isfinite(y), np.abs(y), 0)
            close = np.abs(x - y) <= TOLERANCE * (size + size.sum() / max(size.size, 1))
        wrong = wrong & ~close & ~(np.isnan(x) & np.isnan(y))
    if not np.any(wrong):
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    first = f"at {list(at)} got {got[at]!s}, expected {expected[at]!s}"
    return f"{np.sum(wrong)} of {got.size} elements differ; {first}"


def main():
    model = onnx.load(HERE / "model.onnx")
    outputs = model.graph.output
    results = dict(zip([x.name for x in outputs], run(model, load("input", model.graph.input))))
{% if second_opinion %}
    # The backend at fault is not run here, so its saved results are held to another's.
    got, expected = load("actual", outputs), results
{% else %}
    got, expected = results, load("expected", outputs)
{% endif %}
    found = {name: difference(got[name], expected[name]) for name in expected if name in got}
    for name, text in found.items():
        print(f"{name!a}: {text or 'as expected'}")
    return int(any(found.values()))


{% if may_crash %}
if __name__ == "__main__" and "--in-process" not in sys.argv:
    import subprocess  # The runtime may crash or hang, so it gets a process of its own.

    try:
        status = subprocess.run([sys.executable, __file__, "--in-process"], timeout=120).returncode
    except subprocess.TimeoutExpired:
        sys.exit("no result after 120 seconds")
    sys.exit(status if status in (0, 1, 2) else f"the process died with status {status}")
{% endif %}
if __name__ == "__main__":
    sys.exit(main())
'''
_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_README = """\
{kind} fault: {message}

Nodes:    {nodes}
Shapes:   {shapes}
Backend:  {backend}
Expected: from {source}

Run `python reproduce.py`. It exits with 1 while the fault shows, and with 0 once it is gone.

input_N.pb, expected_N.pb and actual_N.pb belong to the Nth input or output of model.onnx, and
are in the format of ONNX's own test data. There is no actual_N.pb if the backend gave no result.
"""


class Written(NamedTuple):
    folders: list[Path]
    skipped: list[str]  # why a culprit has no folder


def check_folder(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after the audit. Nothing is created."""
    target = Path(path)
    nearest = next(x for x in (target, *target.absolute().parents) if os.path.lexists(x))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write into {str(target)!r}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write into {str(target)!r}: permission denied")


def write_reproducers(report: AuditReport, path: str | os.PathLike[str]) -> Written:
    """One new folder for each culprit. What is already in `path` stays as it is."""
    written = Written([], [])
    for rank, (culprit, evidence) in enumerate(
        zip(report.culprits, report._evidence, strict=True), start=1
    ):
        if evidence is None:
            written.skipped.append(f"culprit {rank}: its values were not kept")
            continue
        name = re.sub(r"[^A-Za-z0-9_]+", "-", culprit.nodes[0])[-48:].strip("-") or "node"
        try:
            files = _files(report, culprit, evidence)
            written.folders.append(_publish(Path(path), f"{rank:02}-{culprit.kind}-{name}", files))
        except ModelError as error:
            written.skipped.append(f"culprit {rank}: {error}")
    return written


def _publish(parent: Path, name: str, files: Iterator[tuple[str, bytes]]) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    staged = parent / f".leantensor-{secrets.token_hex(6)}.part"
    try:
        staged.mkdir()
        for file_name, content in files:
            (staged / file_name).write_bytes(content)
        candidates = (parent / (name if n == 1 else f"{name}.{n}") for n in count(1))
        return staged.rename(next(x for x in candidates if not os.path.lexists(x)))
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _files(
    report: AuditReport, culprit: Culprit, evidence: Evidence
) -> Iterator[tuple[str, bytes]]:
    model = _typed_model(evidence)
    yield "model.onnx", model.SerializeToString()
    for role, declared, values in (
        ("input", model.graph.input, evidence.feeds),
        ("expected", model.graph.output, evidence.expected),
        ("actual", model.graph.output, evidence.got or {}),
    ):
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


def _typed_model(evidence: Evidence) -> ModelProto:
    """ONNX's checker wants each output's type and rank. Sizes stay open."""
    model = to_proto(evidence.piece)
    inferred = shape_inference.infer_shapes(model).graph.output
    for output, guess in zip(model.graph.output, inferred, strict=True):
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


def _script(culprit: Culprit, evidence: Evidence, model: ModelProto) -> str:
    runtime, _, settings = evidence.backend.partition(":")
    values = [*evidence.feeds.values(), *evidence.expected.values()]
    dtypes = {x.dtype for x in values if isinstance(x, np.ndarray)}
    declared = (*model.graph.input, *model.graph.output)
    is_runtime = runtime in ("onnxruntime", "openvino")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(_SCRIPT).render(
        runtime=runtime,
        options=dict(x.partition("=")[::2] for x in settings.split(",") if x),
        levels=_LEVELS,
        tolerance=_tolerance(evidence),
        has_containers=not all(x.type.HasField("tensor_type") for x in declared),
        has_raw_types=any(x.kind not in "OUST" and not is_numpy_number(x) for x in dtypes),
        second_opinion=not is_runtime and culprit.kind != "conversion" and bool(evidence.got),
        may_crash=evidence.got is None,
    )


def _tolerance(evidence: Evidence) -> float:
    """Above rounding, but below the error that was seen, in the script's own measure."""
    loosest, seen = _LOOSEST_TOLERANCE, 0.0
    for name, value in evidence.expected.items():
        for got, expected in tensor_pairs((evidence.got or {}).get(name), value):
            if not is_float(expected) or not expected.size:
                continue
            loosest = max(loosest, min(_NARROW_ROUNDINGS * roundoff(expected.dtype), 0.25))
            if not is_float(got) or got.shape != expected.shape:
                seen = math.inf
                continue
            with np.errstate(all="ignore"):
                size = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
                shares = distance(got, expected) / (size + size.mean())
            seen = max(seen, float(np.max(shares, initial=0, where=~np.isnan(shares))))
    return min(loosest, seen / 2) if seen else loosest
