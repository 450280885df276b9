"""Drop-in PyTorch modules on leantensor's kernels."""

from leantensor.torch.nn._embedding import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
