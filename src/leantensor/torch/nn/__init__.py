"""Drop-in PyTorch modules on leantensor's kernels."""

import sys

from leantensor.torch.nn._collection import EmbeddingBagCollection
from leantensor.torch.nn._embedding import Embedding, EmbeddingBag
from leantensor.torch.nn._masked import (
    MaskedAvgPool1d,
    MaskedBatchNorm1d,
    MaskedBatchNorm2d,
    MaskedBatchNorm3d,
    convert_batch_norm,
)
from leantensor.torch.nn._masked_items import (
    MaskedGroupNorm,
    MaskedInstanceNorm1d,
    MaskedInstanceNorm2d,
    MaskedInstanceNorm3d,
    MaskedMaxPool1d,
)
from leantensor.torch.nn._torch_forms import to_torch

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "MaskedAvgPool1d",
    "MaskedBatchNorm1d",
    "MaskedBatchNorm2d",
    "MaskedBatchNorm3d",
    "MaskedGroupNorm",
    "MaskedInstanceNorm1d",
    "MaskedInstanceNorm2d",
    "MaskedInstanceNorm3d",
    "MaskedMaxPool1d",
    "convert_batch_norm",
    "to_torch",
]

# Pickles of 0.1.0 know this function by that path.
sys.modules[f"{__name__}._reverting"] = sys.modules[to_torch.__module__]
