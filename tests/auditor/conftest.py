"""Backends with faults of the test's choosing."""

from tests.backends.sabotaging import sabotage  # noqa: F401
