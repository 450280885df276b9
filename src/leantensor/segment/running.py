"""Send a checked request to NumPy or to torch, whichever the table belongs to."""

from typing import Any

from leantensor.arrays.views import is_tensor
from leantensor.segment import forward
from leantensor.segment.request import Request


def run(data: Any, request: Request, sparse: bool) -> Any:
    if not is_tensor(data):
        return forward.reduce(data, request)
    from leantensor.segment import torch_operators

    return torch_operators.reduce(data, request, bool(sparse))
