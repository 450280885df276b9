"""Tensor files, told apart by content. No code in them is ever run."""

from leantensor.files.whole_tensors import read_tensors

__all__ = ["read_tensors"]
