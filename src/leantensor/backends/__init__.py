"""The runtimes that can run a `Graph`, behind one interface."""

from leantensor.backends.interface import Backend, Session
from leantensor.backends.resolving import is_installed, resolve_backend
from leantensor.graph.errors import BackendError, MissingBackendError

__all__ = [
    "Backend",
    "BackendError",
    "MissingBackendError",
    "Session",
    "is_installed",
    "resolve_backend",
]
