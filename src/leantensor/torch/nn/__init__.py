"""Drop-in PyTorch modules on leantensor's kernels."""

from leantensor.torch.nn._embedding import Embedding, EmbeddingBag
from leantensor.torch.nn._masked import (
    MaskedAvgPool1d,
    MaskedBatchNorm1d,
    MaskedBatchNorm2d,
    MaskedBatchNorm3d,
    convert_batch_norm,
)

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "MaskedAvgPool1d",
    "MaskedBatchNorm1d",
    "MaskedBatchNorm2d",
    "MaskedBatchNorm3d",
    "convert_batch_norm",
]
