"""PyTorch optimisers that take dense and row-sparse gradients in any mix."""

import sys

from leantensor.torch.optim._gradient_limits import clip_grad_norm_, clip_grad_value_
from leantensor.torch.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "clip_grad_value_",
]

# Pickles of 0.1.0 know these functions by that path.
sys.modules[f"{__name__}._clipping"] = sys.modules[clip_grad_norm_.__module__]
