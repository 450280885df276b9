"""The ONNX operators of the built-in backend, which in float64 are also the audit's reference."""

from leantensor.graph.operators.base import Composite, Operator, UnsupportedOperatorError
from leantensor.graph.operators.binding import bind
from leantensor.graph.operators.error_models import Arithmetic, Call, ErrorModel

__all__ = [
    "Arithmetic",
    "Call",
    "Composite",
    "ErrorModel",
    "Operator",
    "UnsupportedOperatorError",
    "bind",
]
