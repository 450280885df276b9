"""What the executor and the audit see of an operator."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, DType
from leantensor.program.dtypes import dtype_of, round_to, widen
from leantensor.program.error_models import Arithmetic, Attributes, ErrorModel


class UnsupportedOperatorError(NotImplementedError):
    """The built-in backend has no implementation of a node that it can vouch for."""


class Operator(abc.ABC):
    """One node, with its attributes parsed, ready to run any number of times from any thread.

    Every method takes one value per node input (None where it is omitted) and gives one per node
    output: an array, a list for a sequence, or None for an empty optional. Inputs are never
    written to, but a result may be an input or a view of one.
    """

    source: str
    keeps_results = True  # whether it may hold on to an array that it gives

    def __init__(
        self, op_type: str, error_model: ErrorModel, attributes: Attributes | None = None
    ) -> None:
        self.op_type = op_type
        self.error_model = error_model
        self.attributes = attributes or {}

    @property
    def arithmetic(self) -> Arithmetic:
        return self.error_model.arithmetic

    @property
    def random(self) -> bool:
        """Whether it is random whatever its inputs."""
        return self.is_random(())

    def is_random(self, inputs: Sequence[Any]) -> bool:
        """Whether two correct runs on these inputs may differ."""
        return bool(self.error_model.random and self.error_model.random(inputs))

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
        if self.error_model.correctly_rounded and all(x.dtype == FLOAT32 for x in inputs):
            return self.run(inputs)
        with np.errstate(all="ignore"):
            return round_results(*self.run_wide(inputs))

    @abc.abstractmethod
    def _run(self, inputs: Sequence[Any]) -> list[Any]: ...

    @abc.abstractmethod
    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]: ...


class Composite(Operator):
    """An operator made of other nodes. In float64, each of them rounds its own results."""

    @abc.abstractmethod
    def _execute(self, inputs: Sequence[Any], exact: bool) -> list[Any]: ...

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        return self._execute(inputs, exact=False)

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        # The nodes mix the inputs with their own constants, so these need their declared types.
        results = self._execute(round_results(inputs, list(map(dtype_of, like))), exact=True)
        return [widen(value, FLOAT64) for value in results], list(map(dtype_of, results))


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
