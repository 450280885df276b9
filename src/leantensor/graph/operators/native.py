"""Runs one of our own functions as an `Operator`, handling the float types for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType
from leantensor.graph.operators.registry import Definition
from leantensor.program.dtypes import dtype_of, is_float, widen
from leantensor.program.error_models import Arithmetic
from leantensor.program.operator import Operator, as_value, round_results

_BLOCK = 2**16  # elements


class NativeOperator(Operator):
    source, keeps_results = "leantensor", False

    def __init__(
        self, op_type: str, definition: Definition, attributes: dict[str, Any], output_count: int
    ) -> None:
        super().__init__(op_type, definition.error_model(attributes), attributes)
        if "output_count" in definition.keywords:
            attributes["output_count"] = output_count
        self._definition = definition
        self._output_count = output_count

    def run_exact(self, inputs: Sequence[Any]) -> list[Any]:
        if "rounded" in self._definition.keywords and all(dtype_of(x) == FLOAT32 for x in inputs):
            with np.errstate(all="ignore"):
                results = self._call(inputs, work=FLOAT64, rounded=FLOAT32)
                return round_results(results, self._declared_types(inputs))
        model = self.error_model
        is_alone = len(inputs) == self._output_count == 1 and dtype_of(inputs[0]) == FLOAT32
        if is_alone and model.near_one and model.pointwise and inputs[0].size > 2 * _BLOCK:
            return [self._in_blocks(inputs[0])]
        return super().run_exact(inputs)

    def _in_blocks(self, x: Array) -> Array:
        """An activation's temporaries in float64 then stay in the cache."""
        values, result = x.reshape(-1), np.empty(x.size, x.dtype)
        with np.errstate(all="ignore"):
            for start in range(0, x.size, _BLOCK):
                part = slice(start, start + _BLOCK)
                (result[part],) = self._compute_in(FLOAT64, [values[part]])
        return result.reshape(x.shape)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        if self.arithmetic is not Arithmetic.ROUNDS:
            return self._call(inputs)
        has_float64 = any(x is not None and x.dtype == FLOAT64 for x in inputs)
        results = self._compute_in(FLOAT64 if has_float64 else FLOAT32, inputs)
        return round_results(results, self._declared_types(inputs))

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        settings = self.error_model.settings
        inputs = [like[index] if index in settings else x for index, x in enumerate(inputs)]
        dtypes = self._declared_types(like)
        # An integer result has no unrounded form, even if it was computed in floats.
        integers = [None if dtype is None or is_float(dtype) else dtype for dtype in dtypes]
        return round_results(self._compute_in(FLOAT64, inputs), integers), dtypes

    def _compute_in(self, work: DType, inputs: Sequence[Any]) -> list[Any]:
        if "work" in self._definition.keywords:
            return self._call(inputs, work=work)
        return self._call([widen(x, work) for x in inputs])

    def _call(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        returned = self._definition.function(*inputs, **self.attributes, **options)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) < self._output_count:
            raise ValueError(
                f"{self.op_type} gives {len(results)} output(s), "
                f"but the node lists {self._output_count}"
            )
        return [as_value(result) for result in results[: self._output_count]]

    def _declared_types(self, inputs: Sequence[Any]) -> list[DType | None]:
        rule = self._definition.result_types
        if rule is None:
            return [dtype_of(inputs[0])] * self._output_count
        return list(rule(inputs, self.attributes)[: self._output_count])
