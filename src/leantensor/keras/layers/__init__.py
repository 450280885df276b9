"""Keras layers on leantensor's operations."""

from leantensor.keras.layers._embedding import EmbeddingBag
from leantensor.keras.layers._masked import BatchNormalization, GlobalAveragePooling1D

__all__ = ["BatchNormalization", "EmbeddingBag", "GlobalAveragePooling1D"]
