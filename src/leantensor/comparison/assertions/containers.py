"""Walk two nested containers together, and check each pair of leaves."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.views import is_tensor
from leantensor.comparison.assertions.arrays import check_arrays
from leantensor.comparison.assertions.messages import Path, keys_failure, located
from leantensor.comparison.assertions.options import Failure, IncomparableError, Options
from leantensor.comparison.assertions.scalars import check_numbers
from leantensor.sparse.base import SparseArray
from leantensor.sparse.interop import is_scipy_sparse

_NUMBERS = (int, float, complex, np.number, np.bool_)
_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__")


def find_failures(
    actual: Any, expected: Any, options: Options, path: Path = (), in_record: bool = False
) -> Iterator[tuple[Path, Failure]]:
    """`in_record`: inside a dataclass, where a field that is no number only has to be equal."""
    keys: Iterable[Any] = ()
    failure = None
    if type(actual) is np.ndarray or is_tensor(actual):
        failure = _check_leaf(actual, expected, options, path, in_record)
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) == len(expected):
            keys = range(len(actual))
        else:
            failure = Failure(
                f"The length of the sequences mismatch: {len(actual)} != {len(expected)}"
            )
    elif (
        isinstance(actual, Mapping)
        and isinstance(expected, Mapping)
        and not is_scipy_sparse(actual)
    ):
        keys = [key for key in actual if key in expected]
        missing, additional = _only_in(expected, actual), _only_in(actual, expected)
        failure = keys_failure(missing, additional) if missing or additional else None
    elif _is_record(actual) and type(actual) is type(expected):
        if (verdict := _own_equality(actual, expected)) is None:
            actual, expected, in_record = _fields(actual), _fields(expected), True
            keys = actual
        elif not verdict:
            failure = Failure(f"{actual!r} != {expected!r}")
    else:
        failure = _check_leaf(actual, expected, options, path, in_record)
    if failure:
        yield path, failure
    for key in keys:
        yield from find_failures(actual[key], expected[key], options, (*path, key), in_record)


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _only_in(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> list[Any]:
    keys = [key for key in ours if key not in theirs]
    try:
        return sorted(keys)
    except TypeError:
        return keys


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(record: Any) -> dict[str, Any]:
    return {x.name: getattr(record, x.name) for x in dataclasses.fields(record) if x.compare}


def _own_equality(actual: Any, expected: Any) -> bool | None:
    """What a dataclass's `__eq__` says, if its author wrote one and it gives a plain answer."""
    code = getattr(type(actual).__eq__, "__code__", None)
    if code is None or code.co_qualname.startswith("__create_fn__"):
        return None
    try:
        verdict = actual == expected
    except (RuntimeError, ValueError):  # the truth value of an array
        return None
    return verdict if isinstance(verdict, bool) else None


def _check_leaf(
    actual: Any, expected: Any, options: Options, path: Path, in_record: bool
) -> Failure | None:
    if actual is None or expected is None:
        return None if actual is expected else Failure(f"None mismatch: {actual} is not {expected}")
    if isinstance(actual, _NUMBERS) and isinstance(expected, _NUMBERS):
        a, b = (x.item() if isinstance(x, np.generic) else x for x in (actual, expected))
        if isinstance(a, bool) and isinstance(b, bool):
            return None if a is b else Failure(f"Booleans mismatch: {a} is not {b}")
        if not (isinstance(a, np.generic) or isinstance(b, np.generic)):  # long doubles stay
            return check_numbers(a, b, options)
    try:
        if _may_meet(actual, expected, options):
            return check_arrays(actual, expected, options)
    except IncomparableError as error:
        raise error.kind(located(str(error), path)) from None
    if in_record and not (_is_array(actual) or _is_array(expected)):
        return None if actual == expected else Failure(f"{actual!r} != {expected!r}")
    text = (
        f"No comparison pair was able to handle inputs of type {type(actual)} and {type(expected)}."
    )
    if options.check_type and _is_array(actual) and _is_array(expected):
        text += " Pass check_type=False to compare their values."
    raise TypeError(located(text, path))


def _is_array(value: object) -> bool:
    return any(hasattr(value, name) for name in _ARRAY_PROTOCOLS) or is_scipy_sparse(value)


def _may_meet(actual: Any, expected: Any, options: Options) -> bool:
    if type(actual) is type(expected):
        return _is_array(actual)
    sides = (actual, expected)
    if not options.check_type:
        convertible = (_is_array(x) or _is_sequence(x) or isinstance(x, _NUMBERS) for x in sides)
        return any(map(_is_array, sides)) and all(convertible)
    # Each sparse layout has a class of its own, and their dense counterpart is the ndarray.
    sparse = [isinstance(x, SparseArray) or is_scipy_sparse(x) for x in sides]
    if all(sparse) or (any(sparse) and any(isinstance(x, np.ndarray) for x in sides)):
        return True
    related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    return options.allow_subclasses and related and _is_array(actual) and _is_array(expected)
