"""Tensor files, told apart by content. No code in them is ever run."""

from leantensor.files.entries import TensorEntry
from leantensor.files.reading import open_tensors, read_tensors

__all__ = ["TensorEntry", "open_tensors", "read_tensors"]
