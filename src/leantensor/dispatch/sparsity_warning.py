"""Say, once, that a gradient which was meant to be sparse is dense."""

import warnings
from weakref import WeakSet

UNDER_FSDP = (
    "sparse=True and lazy=True are ignored under fully_shard, which takes only dense gradients; "
    "leantensor.torch.distributed.shard_tables keeps a collection's sparse"
)
_warned: WeakSet[object] = WeakSet()


def warn_of_dense_gradient(owner: object, message: str) -> None:
    """Once for each `owner`. Python's own record is wiped whenever a library changes a filter."""
    if owner not in _warned:
        warnings.warn(message, stacklevel=2)
        _warned.add(owner)  # only now: where warnings are errors, each attempt must raise
