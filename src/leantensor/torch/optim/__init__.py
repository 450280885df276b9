"""PyTorch optimisers that take dense and row-sparse gradients in any mix."""

from leantensor.torch.optim._clipping import clip_grad_norm_, clip_grad_value_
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
