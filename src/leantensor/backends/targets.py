"""From `module:attribute`, as an entry point names it, to a backend's class."""

from __future__ import annotations

import functools
import importlib

from leantensor.backends.protocol import Backend
from leantensor.backends.runtimes.function import backend_of
from leantensor.program.errors import MissingBackendError, one_line


def load_target(target: str) -> type[Backend]:
    module, _, attribute = target.partition(":")
    try:
        found: object = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module)
        )
    except Exception as error:
        raise MissingBackendError(f"the backend {target} is broken: {one_line(error)}") from error
    if isinstance(found, type) and issubclass(found, Backend):
        return found
    if callable(found) and not isinstance(found, type):
        return backend_of(found)
    raise MissingBackendError(
        f"the backend {target} is neither a subclass of leantensor.backends.Backend nor a function"
    )
