"""Audits of PyTorch modules. For layers and optimisers see `leantensor.torch.nn` and `.optim`."""

# Programs that hold our operators, as older releases exported them, load once these are imported.
import leantensor.dispatch.torch_front_end
import leantensor.masked._declarations
import leantensor.segment.declarations  # noqa: F401
from leantensor.torch.audits.api import audit_compile, audit_export, audit_modules

__all__ = ["audit_compile", "audit_export", "audit_modules"]
