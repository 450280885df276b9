"""Operations that skip what is masked, on NumPy arrays, tensors and JAX tracers, with gradients.

A mask is bool, integer or float, and nonzero means keep. It has the rank of the data and broadcasts
to it. NaN or inf at a masked position changes no result and no gradient. A slice with nothing kept
gives 0.
"""

import sys

from leantensor.masked._elementwise import apply, non_neg
from leantensor.masked._metrics import ConfusionCounts, confusion_counts, reduce_loss
from leantensor.masked._normalisation import (
    batch_norm,
    group_norm,
    instance_norm,
    log_softmax,
    softmax,
)
from leantensor.masked._reductions import logsumexp, max, mean, min, moments, sum

__all__ = [
    "ConfusionCounts",
    "apply",
    "batch_norm",
    "confusion_counts",
    "group_norm",
    "instance_norm",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "moments",
    "non_neg",
    "reduce_loss",
    "softmax",
    "sum",
]

# Pickles of 0.1.0 know these functions by that path.
sys.modules[f"{__name__}._normalising"] = sys.modules[softmax.__module__]
