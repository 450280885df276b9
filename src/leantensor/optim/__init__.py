"""Optimisers for NumPy parameters, with dense and `IndexedSlices` gradients in any mix."""

import sys

from leantensor.optim._gradient_limits import clip_grad_norm, clip_grad_value
from leantensor.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "RowwiseAdagrad",
    "clip_grad_norm",
    "clip_grad_value",
]

# Pickles of 0.1.0 know these functions by that path.
sys.modules[f"{__name__}._clipping"] = sys.modules[clip_grad_norm.__module__]
