"""The table of operations. A row names NumPy's function and the family that makes it sparse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.views import as_numpy, kept, refuse_gradient
from leantensor.sparse import contractions, families
from leantensor.sparse.base import SparseArray
from leantensor.sparse.interop import KEEPING_GRADIENTS, is_scipy_sparse, is_torch_sparse
from leantensor.sparse.protocols import route

Function = Callable[..., Any]


class Family(NamedTuple):
    name: str
    rule: Function
    expose: Callable[[Function], Function]  # gives a row's function its public signature
    result: str


class Row(NamedTuple):
    name: str
    numpy_function: Function
    family: Family
    function: Function


TABLE: list[Row] = []


def row(name: str, numpy_function: Function, family: Family) -> Function:
    """Add a row, and return its function for `leantensor.ops`."""

    def run(operands: tuple[Any, ...], **options: Any) -> Any:
        operands = tuple(map(_as_operand, operands))
        if any(isinstance(x, SparseArray) for x in operands):
            return family.rule(numpy_function, *operands, **options)
        result = numpy_function(*operands, **options)
        return kept(result) if isinstance(result, np.ndarray) else result  # it may be a view

    function = family.expose(run)
    function.__name__ = function.__qualname__ = name
    function.__module__ = "leantensor.ops"
    function.__doc__ = f"`numpy.{name}` of sparse or dense arrays. Result: {family.result}."
    TABLE.append(Row(name, numpy_function, family, function))
    route(numpy_function, function)
    return function


def _as_operand(value: Any) -> Any:
    if is_scipy_sparse(value) or is_torch_sparse(value):
        raise TypeError(
            f"an operand is a {type(value).__name__}; convert it with SparseTensor.from_scipy "
            "or SparseTensor.from_torch"
        )
    if isinstance(value, SparseArray) or type(value) in (bool, int, float, complex):
        return value
    refuse_gradient(value, "an operand", KEEPING_GRADIENTS)
    return as_numpy(value, "an operand")


def _unary(run: Function) -> Function:
    return lambda x: run((x,))


def _rounding(run: Function) -> Function:
    return lambda x, decimals=0: run((x,), decimals=decimals)


def _binary(run: Function) -> Function:
    return lambda x, y: run((x, y))


def _reducing(run: Function) -> Function:
    return lambda x, axis=None, *, keepdims=False: run((x,), axis=axis, keepdims=keepdims)


ZERO_PRESERVING = Family("zero-preserving", families.zero_preserving, _unary, "same type")
ROUNDING = ZERO_PRESERVING._replace(expose=_rounding)
DENSIFYING = Family("densifying", families.densifying, _unary, "dense")
UNION = Family(
    "union", families.union, _binary,
    "same type for two of a kind; dense with a dense array or a scalar",
)  # fmt: skip
INTERSECTION = Family("intersection", families.intersection, _binary, "sparse if either operand is")
DIVISION = Family(
    "division", families.division, _binary,
    "the sparse dividend's type, with new entries where the divisor is 0 or NaN; "
    "dense for a sparse divisor",
)  # fmt: skip
REDUCTION = Family(
    "reduction", contractions.reduction, _reducing,
    "dense, but IndexedSlices stay so if axis 0 is kept and the result has two axes or more",
)  # fmt: skip
PRODUCT = Family(
    "product", contractions.product, _binary, "dense, from a 2-D SparseTensor and a dense array"
)


def support_table() -> str:
    """The table in the docs."""
    names: dict[tuple[str, str], list[str]] = {}
    for each in TABLE:
        names.setdefault((each.family.name, each.family.result), []).append(each.name)
    lines = [
        f"| {family} | {', '.join(ops)} | {result} |" for (family, result), ops in names.items()
    ]
    return "\n".join(["| Family | Operations | Result |", "|---|---|---|", *lines])
