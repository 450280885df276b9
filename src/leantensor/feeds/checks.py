"""Check the inputs that a user gives, and bring them into the form that backends take."""

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.arrays.views import as_numpy, is_tensor
from leantensor.feeds.sizes import SymbolicSizes, unknown_input
from leantensor.program.errors import list_names, one_line
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Value, format_shape

_NOT_NUMBERS = {"U": "text", "S": "text", "T": "text", "O": "not all numbers"}


def check_inputs(program: Program, inputs: Mapping[str, Any]) -> dict[str, Value]:
    """`inputs` as native arrays of the declared types, copied only where they must be.

    An array of another type is cast if no value changes. Python floats have no type of their
    own, and are rounded to a declared float type. Raises ValueError for anything else.
    """
    require_mapping(program, inputs)
    specs = input_specs(program)
    for name in inputs:
        if name not in specs:
            raise unknown_input(name, program)
    require_present(program, inputs)
    return {spec.name: None for spec in program.inputs} | check_values(specs, inputs)


def input_specs(program: Program) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in program.inputs + program.optional_inputs}


def require_mapping(program: Program, inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must map names ({list_names(spec.name for spec in program.inputs)}) "
            f"to arrays, not be a {type(inputs).__name__}"
        )


def require_present(program: Program, names: Container[str]) -> None:
    missing = [spec for spec in program.inputs if spec.name not in names and not spec.is_optional]
    if missing:
        raise ValueError(f"missing input {', '.join(map(_describe, missing))}")


def check_values(specs: Mapping[str, TensorSpec], inputs: Mapping[str, Any]) -> dict[str, Value]:
    sizes = SymbolicSizes()
    return {name: _check_value(specs[name], value, sizes) for name, value in inputs.items()}


def _check_value(spec: TensorSpec, value: Any, sizes: SymbolicSizes) -> Value:
    if value is None:
        if spec.is_optional:
            return None
        raise ValueError(f"input {_describe(spec)} is None")
    if spec.is_sequence:
        if not isinstance(value, Sequence):
            raise ValueError(
                f"input {spec.name!r} must be a list of arrays, not {type(value).__name__}"
            )
        return [_check_tensor(spec, item) for item in value]
    if spec.proto is not None and spec.proto.HasField("map_type"):
        return value
    array = _check_tensor(spec, value)
    sizes.bind(spec, array.shape)
    return array


def _check_tensor(spec: TensorSpec, value: Any) -> Array:
    try:
        array = _as_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"input {spec.name!r} is not an array: {one_line(error)}") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if spec.dtype is None:
        return array
    if spec.dtype.kind == "O":
        return _check_strings(spec, array)
    if array.dtype == spec.dtype:
        return array.view(spec.dtype)  # int64 has two spellings, and runtimes know only one.

    found = _NOT_NUMBERS.get(array.dtype.kind, array.dtype)
    problem = f"input {spec.name!r} is {found}, but the model takes {spec.dtype}"
    if array.dtype.kind in "OUSTMm" or array.dtype.names:
        raise ValueError(problem)
    cast = _cast(array, spec.dtype, may_round=not hasattr(value, "dtype"))
    if cast is None:
        raise ValueError(f"{problem}, and a cast would change its values")
    return cast


def _as_array(value: Any) -> Array:
    return as_numpy(value, "it") if is_tensor(value) else np.asarray(value)


def _check_strings(spec: TensorSpec, array: Array) -> Array:
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"input {spec.name!r} is {array.dtype}, but the model takes strings")
    try:
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
    except UnicodeDecodeError as error:
        raise ValueError(f"input {spec.name!r} holds bytes that are not UTF-8") from error
    return np.array(texts, dtype=object).reshape(array.shape)


def _cast(array: Array, dtype: np.dtype[Any], *, may_round: bool) -> Array | None:
    """`array` as `dtype`, or None if that changes a value."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        try:
            cast = array.astype(dtype)
            back = cast.astype(array.dtype)
        except TypeError:
            return None
        if may_round and array.dtype.kind == "f" and "float" in dtype.name:
            kept = np.isfinite(back) == np.isfinite(array)
        else:
            # The round trip alone would miss -1 wrapping to an unsigned maximum and back.
            kept = ((back == array) & (cast == array)) | ((array != array) & (cast != cast))
    return cast if np.all(kept) else None


def _describe(spec: TensorSpec) -> str:
    shape = "of any shape" if spec.shape is None else format_shape(spec.shape)
    return f"{spec.name!r} ({'any type' if spec.dtype is None else spec.dtype} {shape})"
