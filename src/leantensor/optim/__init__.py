"""Optimisers for NumPy parameters, with dense and `IndexedSlices` gradients in any mix."""

from leantensor.optim._clipping import clip_grad_norm, clip_grad_value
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
