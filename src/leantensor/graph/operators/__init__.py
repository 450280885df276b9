"""The ONNX operators of the built-in backend, which in float64 are also the audit's reference."""

from leantensor.graph.operators.base import Arithmetic, Operator, UnsupportedOperatorError
from leantensor.graph.operators.binding import bind

__all__ = ["Arithmetic", "Operator", "UnsupportedOperatorError", "bind"]
