"""Sparse arrays on the host."""
