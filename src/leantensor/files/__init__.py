"""Tensor files: `.npy`, `.npz` and safetensors, told apart by content and never unpickled."""

from leantensor.files.entries import TensorEntry
from leantensor.files.reading import open_tensors, read_tensors

__all__ = ["TensorEntry", "open_tensors", "read_tensors"]
