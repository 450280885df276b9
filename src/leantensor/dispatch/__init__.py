"""Declares operations to PyTorch, and chooses the kernel for a device."""
