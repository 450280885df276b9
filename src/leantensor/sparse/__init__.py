"""Sparse arrays on the host."""

import leantensor.sparse.operations  # noqa: F401  its rows give the arrays their operators
