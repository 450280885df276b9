"""The protocol through which leantensor runs any runtime. `docs/backends.md` has an example."""

from leantensor.backends.model import Model
from leantensor.backends.protocol import Backend
from leantensor.program.errors import BackendCrashError, BackendError, UnsupportedError

__all__ = ["Backend", "BackendCrashError", "BackendError", "Model", "UnsupportedError"]
