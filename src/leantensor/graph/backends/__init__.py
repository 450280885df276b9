"""The runtimes that can run a `Graph`, behind one interface."""

from leantensor.graph.backends.interface import Backend, Session
from leantensor.graph.backends.resolving import is_installed, resolve_backend
from leantensor.graph.errors import BackendError, MissingBackendError

__all__ = [
    "Backend",
    "BackendError",
    "MissingBackendError",
    "Session",
    "is_installed",
    "resolve_backend",
]
