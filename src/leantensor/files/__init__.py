"""Tensor files, told apart by content. No code in them is ever run."""

from leantensor.files.reading import read_tensors

__all__ = ["read_tensors"]
