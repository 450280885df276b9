"""ONNX Runtime's own operators, which its optimisers and quantisers write into models.

ONNX has no schemas for them, so each function's signature serves as one: see `signatures.py`.
"""

from leantensor.graph.operators.microsoft import (  # noqa: F401  registers their operators
    activations,
    attention,
    block_quantization,
    experts,
    grouped_attention,
    integer_products,
    linear_attention,
    normalization,
    products,
    qlinear,
    rotary,
)
