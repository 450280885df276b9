"""What the executor and the audit see of an operator."""

import abc
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import DType
from leantensor.graph.operators.dtypes import dtype_of, round_to


class Arithmetic(enum.Enum):
    """How far a correct implementation may stray from the exact result."""

    MOVES = enum.auto()
    """Only selects, moves or fills values: the result is bit-exact."""
    DISCRETE = enum.auto()
    """Discontinuous, so only the exact answer is right."""
    ROUNDS = enum.auto()
    """Floating-point arithmetic that rounds."""
    QUANTIZES = enum.auto()
    """Float to integer: may differ by one step near a tie."""


MOVES = Arithmetic.MOVES
DISCRETE = Arithmetic.DISCRETE
ROUNDS = Arithmetic.ROUNDS
QUANTIZES = Arithmetic.QUANTIZES


class UnsupportedOperatorError(NotImplementedError):
    """The built-in backend has no implementation of a node that it can vouch for."""


_RANDOM = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


class Operator(abc.ABC):
    """One node, with its attributes parsed, ready to run any number of times from any thread.

    Every method takes one value per node input (None where it is omitted) and gives one per node
    output: an array, a list for a sequence, or None for an empty optional. Inputs are never
    written to, but a result may be an input or a view of one.
    """

    source: str

    def __init__(self, op_type: str, arithmetic: Arithmetic) -> None:
        self.op_type = op_type
        self.arithmetic = arithmetic
        self.random = op_type in _RANDOM

    def is_random(self, inputs: Sequence[Any]) -> bool:
        """Whether two correct runs on these inputs may differ."""
        if self.op_type == "Dropout" and len(inputs) == 3:
            _, ratio, training = inputs
            return training is not None and bool(training) and (ratio is None or bool(ratio))
        return self.random

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Compute in the declared types; narrow floats compute in float32 and round once."""
        with np.errstate(all="ignore"):
            return self._run(inputs)

    def run_wide(
        self, inputs: Sequence[Any], *, like: Sequence[Any] | None = None
    ) -> tuple[list[Any], list[DType | None]]:
        """Compute in float64 without rounding, and give each output's declared dtype too.

        An operator that does not round computes as in `run`. If `inputs` are perturbed float64
        copies, `like` holds the originals. They supply the declared types, and the inputs that
        are settings more than data (Resize's scales, Pow's exponent), which must not be perturbed.
        """
        with np.errstate(all="ignore"):
            if self.arithmetic is Arithmetic.ROUNDS:
                return self._run_wide(inputs, inputs if like is None else like)
            results = self._run(inputs)
            typed = results if like is None or like is inputs else self._run(like)
            return results, [dtype_of(value) for value in typed]

    def run_exact(self, inputs: Sequence[Any]) -> list[Any]:
        """Compute in float64 and round once to the declared types."""
        with np.errstate(all="ignore"):
            return round_results(*self.run_wide(inputs))

    @abc.abstractmethod
    def _run(self, inputs: Sequence[Any]) -> list[Any]: ...

    @abc.abstractmethod
    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]: ...


def round_results(results: Sequence[Any], dtypes: Sequence[DType | None]) -> list[Any]:
    return [
        value if dtype is None or value is None else round_to(value, dtype)
        for value, dtype in zip(results, dtypes, strict=True)
    ]


def as_value(result: Any) -> Any:
    """NumPy turns 0-d results into scalars: turn them back."""
    if result is None or isinstance(result, np.ndarray | list):
        return result
    return np.asarray(result, dtype=object if isinstance(result, str | bytes) else None)
