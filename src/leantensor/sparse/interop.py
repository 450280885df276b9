"""The parts of other libraries' sparse arrays."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.arrays.views import as_numpy, as_tensor, is_tensor, kept, refuse_gradient

KEEPING_GRADIENTS = "compute with torch's sparse tensors (see to_torch), or pass its .detach()"


def is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def is_torch_sparse(value: Any) -> bool:
    return is_tensor(value) and "sparse" in str(value.layout)


def from_torch(tensor: Any) -> tuple[Array, Array]:
    """`parts_of` a tensor, to hold on to."""
    coordinates, values = parts_of(tensor)
    refuse_gradient(tensor, "tensor", KEEPING_GRADIENTS)
    return kept(coordinates), kept(values)


def parts_of(tensor: Any) -> tuple[Array, Array]:
    """One row of coordinates for each sparse axis, and the values."""
    if not is_torch_sparse(tensor):
        raise TypeError(f"tensor is a dense {type(tensor).__name__}; it must be a sparse tensor")
    coo = tensor.detach().to_sparse_coo()
    return as_numpy(coo._indices(), "tensor"), as_numpy(coo._values(), "tensor")


def to_torch(coordinates: Array, values: Array, shape: tuple[int, ...]) -> Any:
    import torch

    # torch has neither read-only tensors nor negative strides.
    indices, data = (
        as_tensor(np.require(x, requirements=("C", "W"))) for x in (coordinates, values)
    )
    return torch.sparse_coo_tensor(indices, data, shape, check_invariants=False)
