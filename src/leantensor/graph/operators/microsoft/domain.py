"""Registers operators in ONNX Runtime's domain."""

import functools

from leantensor.graph.operators.registry import operator

DOMAIN = "com.microsoft"
IN_DEFAULT_DOMAIN = frozenset({"LayerNormalization", "SimplifiedLayerNormalization"})
"""ONNX Runtime writes these without a domain, at opsets where ONNX does not define them."""

microsoft = functools.partial(operator, domain=DOMAIN)
