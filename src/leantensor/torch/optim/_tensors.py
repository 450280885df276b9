"""How a step handles tensors."""

from typing import Any

import torch

from leantensor.arrays.dtypes import Array, DType
from leantensor.arrays.tensors import check_not_freed, check_writable, readable
from leantensor.arrays.views import as_numpy, as_tensor
from leantensor.dispatch.devices import kernels_for, on_host, uses_triton
from leantensor.optim._operands import (
    NUMPY,
    Gradient,
    Library,
    check_no_overlap,
    check_rows,
    empty_in_order,
    state_dtype,
    sum_duplicates,
)


def _fits_kernel(tensor: torch.Tensor) -> bool:
    return on_host(tensor) and not tensor.is_neg()


class Tensors(Library):
    functions = NUMPY.functions._replace(sqrt=torch.sqrt, maximum=torch.maximum)

    def check_writable(self, array: Any, name: str) -> None:
        if not isinstance(array, torch.Tensor):
            raise TypeError(f"{name} is a {type(array).__name__}; it must be a tensor")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"{name} is sparse or nested; it must be a plain dense tensor")
        check_writable(array, name)
        if array.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{name} was made in inference mode; it must be a normal tensor")
        if not array.is_contiguous():
            check_no_overlap(array.shape, array.stride(), 1, name)

    def gradient(self, given: Any, name: str) -> Gradient:
        state_dtype(given, name)
        shape = tuple(given.shape)
        if given.layout is torch.strided:
            return Gradient(readable(given, name), None, shape)
        if not given.is_sparse or given.sparse_dim() != 1:
            found = f"sparse_dim {given.sparse_dim()}" if given.is_sparse else given.layout
            raise TypeError(
                f"{name} has {found}; it must be dense, or sparse COO with sparse_dim 1: "
                "convert it with .to_dense()"
            )
        # Autograd drops the coalesced flag and anyone can set it, so the rows themselves decide.
        rows, values = readable(given._indices(), name)[0], readable(given._values(), name)
        if _fits_kernel(values):
            view = as_numpy(values, name)
            summed = sum_duplicates(as_numpy(rows, name), view, shape, name)
            if summed.values is view:
                return Gradient(values, rows.contiguous(), shape)
            return Gradient(as_tensor(summed.values), as_tensor(summed.rows), shape)
        check_rows(rows, shape[0], name)
        if not (rows[1:] > rows[:-1]).all():
            values = self.cast(values, state_dtype(values, name))
            merged = torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
            merged = merged.coalesce()
            rows, values = merged.indices()[0], merged.values()
        return Gradient(values, rows.contiguous(), shape)

    def device_kernel(self, parameter: Any) -> Any:
        return kernels_for(parameter, "update").prepare_update if uses_triton(parameter) else None

    def for_kernel(self, array: Any) -> Array | None:
        return as_numpy(array, "a tensor") if _fits_kernel(array) else None

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        if like.is_cpu:
            return as_tensor(empty_in_order(shape, like.stride(), dtype))
        if like.shape == shape:
            return torch.empty_like(like, dtype=getattr(torch, dtype.name))
        return like.new_empty(shape, dtype=getattr(torch, dtype.name))

    def copy(self, array: Any) -> Any:
        return array.clone()

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(torch, dtype.name))

    def round_like(self, array: Any, model: Any) -> Any:
        return array.to(model.dtype)

    def count_below(self, rows: Any, row: int) -> int:
        return int(torch.searchsorted(rows, row))

    def counter(self, step: float) -> Any:
        # As torch's, until float32 can no longer count.
        dtype = torch.float32 if step < 2**24 else torch.float64
        return torch.scalar_tensor(step, dtype=dtype, device="cpu")

    def saved_state(self, saved: Any, name: str) -> Any:
        if not isinstance(saved, torch.Tensor):
            return as_tensor(as_numpy(saved, name))
        check_not_freed(saved, name)
        return saved.detach().to_dense()  # torch's SGD keeps a sparse gradient's momentum sparse

    def written(self, arrays: list[Any]) -> None:
        torch.autograd.graph.increment_version(arrays)  # autograd does not see a kernel's writes


TENSORS = Tensors()
