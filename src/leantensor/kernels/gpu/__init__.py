"""Triton kernels. Each module has the name and the functions of its twin in `kernels.portable`."""
