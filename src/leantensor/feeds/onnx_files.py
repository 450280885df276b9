"""An input or an output in a `.pb` file, as in ONNX's test data."""

from collections.abc import Callable, Mapping
from pathlib import Path

from onnx import OptionalProto, SequenceProto, TensorProto

from leantensor.files.onnx_values import ValueProto, parse_value, read_value
from leantensor.files.trouble import naming
from leantensor.program.values import TensorSpec, Value

Specs = Mapping[str, TensorSpec]


def onnx_value(
    file: Path, specs: Specs, likely: TensorSpec | None
) -> tuple[str, Callable[[], Value]]:
    name, kinds = _identify(file, specs, likely)

    def read() -> Value:
        with naming(file):
            value = parse_value(file, kinds)
            if value is None:
                raise ValueError(f"is not a value of the type of input {name!r}, or is truncated")
            return read_value(value, file)

    return name, read


def _identify(
    file: Path, specs: Specs, likely: TensorSpec | None
) -> tuple[str, tuple[type[ValueProto], ...]]:
    """By the name inside it, else as the file's name makes `likely`."""
    for kinds in dict.fromkeys(map(_kinds_of, specs.values())):
        value = parse_value(file, kinds)
        if value and value.name in specs and _kinds_of(specs[value.name]) == kinds:
            return value.name, kinds
    if likely:
        return likely.name, _kinds_of(likely)
    value = parse_value(file, [TensorProto, SequenceProto])
    if value is None:
        raise ValueError("is not an ONNX tensor, or is truncated")
    return value.name or file.stem, (type(value),)


def _kinds_of(spec: TensorSpec) -> tuple[type[ValueProto], ...]:
    plain = SequenceProto if spec.is_sequence else TensorProto
    return (OptionalProto, plain) if spec.is_optional else (plain,)
