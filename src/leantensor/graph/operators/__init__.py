"""The ONNX operators of the built-in backend, which in float64 are also the audit's reference."""

from leantensor.graph.operators.bindings import bind

__all__ = ["bind"]
