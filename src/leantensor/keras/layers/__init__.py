"""Keras layers on leantensor's operations."""

from leantensor.keras.layers._embedding import Embedding, EmbeddingBag
from leantensor.keras.layers._masked import (
    BatchNormalization,
    GlobalAveragePooling1D,
    GlobalMaxPooling1D,
)

__all__ = [
    "BatchNormalization",
    "Embedding",
    "EmbeddingBag",
    "GlobalAveragePooling1D",
    "GlobalMaxPooling1D",
]
