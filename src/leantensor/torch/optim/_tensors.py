"""How a step handles tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from leantensor.arrays.dtypes import INT64, Array, DType, named_dtype
from leantensor.arrays.tensors import (
    check_not_freed,
    check_writable,
    is_sharded,
    plain_address,
    readable,
)
from leantensor.arrays.torch_internals import local_part_of
from leantensor.arrays.views import as_numpy, as_tensor, dtype_name
from leantensor.dispatch import devices
from leantensor.dispatch.devices import on_host, route_of
from leantensor.dispatch.guards import Guard, tensor_guard
from leantensor.kernels.cpu.addresses import locate, locate_rows
from leantensor.kernels.stochastic_rounding import Bits
from leantensor.optim._operands import (
    NUMPY,
    Gradient,
    Library,
    OperandLayout,
    Unpacked,
    Watch,
    check_no_overlap,
    check_rows,
    empty_in_order,
    state_dtype,
    sum_duplicates,
)
from leantensor.torch.optim import _dtensors

Tensor = torch.Tensor


class Tensors(Library):
    functions = NUMPY.functions._replace(sqrt=torch.sqrt, maximum=torch.maximum)
    bits = Bits(
        Tensor.int, lambda x: x.view(torch.int32), lambda x: x.view(torch.float32), torch.where
    )

    def watch(self, arrays: list[Any], varying: list[int]) -> Watch:
        if not all(x.is_cpu or x.is_cuda for x in arrays):  # it may have no storage to look at
            return lambda _: None
        sizes: Any = [list(x.shape) for x in arrays]
        for position in varying:
            sizes[position][0] = None
        is_alike = tensor_guard(arrays, sizes, [list(x.stride()) for x in arrays])
        items, route = np.array([x.itemsize for x in arrays], INT64), devices.cpu_route()

        def addresses(tensors: list[Any]) -> Array | None:
            is_same = is_alike(*tensors) and devices.cpu_route() == route
            return locate(tensors, items) if is_same else None

        return addresses

    def describe(self, array: Any) -> OperandLayout:
        steps = tuple(step * array.itemsize for step in array.stride())
        route = "portable" if array.is_neg() else route_of(array)
        return OperandLayout(named_dtype(dtype_name(array)), steps, route)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def unpack(self, gradients: list[Any], name: Callable[[int], str]) -> Unpacked:
        strided = torch.strided
        positions = [n for n, x in enumerate(gradients) if x.layout is not strided]
        if positions and (found := _as_coalesced([gradients[n] for n in positions])):
            return Unpacked(dict(zip(positions, found[0], strict=True)), found[1])
        return self._unpack_each(gradients, positions, name)

    def local(self, array: Any) -> Any:
        return local_part_of(array) if is_sharded(array) else array

    def part_for(self, parameter: Any, values: Any, name: str) -> Any:
        if is_sharded(parameter):
            values = _dtensors.local_part(parameter, values, name)
        return readable(values, name).resolve_neg()

    def check_writable(self, array: Any, name: str) -> None:
        if not isinstance(array, Tensor):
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
            return Gradient(given if is_sharded(given) else readable(given, name), None, shape)
        if not given.is_sparse or given.sparse_dim() != 1:
            check_not_freed(given, name)
            return self._by_row(given.to_sparse_coo(), name)
        # Autograd drops the coalesced flag and anyone can set it, so the rows themselves decide.
        rows, values = readable(given._indices(), name)[0], readable(given._values(), name)
        if on_host(values):
            view = as_numpy(values, name)
            summed = sum_duplicates(as_numpy(rows, name), view, shape, name)
            if summed.values is view:
                return Gradient(values.resolve_neg(), rows.contiguous(), shape)
            return Gradient(as_tensor(summed.values), as_tensor(summed.rows), shape)
        check_rows(rows, shape[0], name)
        if not (rows[1:] > rows[:-1]).all():
            values = self.cast(values, state_dtype(values, name))
            merged = torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
            merged = merged.coalesce()
            rows, values = merged.indices()[0], merged.values()
        return Gradient(values, rows.contiguous(), shape)

    def _by_row(self, given: Tensor, name: str) -> Gradient:
        """From a COO tensor with no sparse axis, or with several."""
        places, shape = given._indices(), tuple(given.shape)
        values = self.cast(given._values(), state_dtype(given, name))
        if not len(places):
            return Gradient(values.sum(0), None, shape)
        for along, size in zip(places, shape, strict=False):
            check_rows(along, size, name)
        rows, slots = places[0].unique(return_inverse=True)
        summed = values.new_zeros((len(rows), *shape[1:]))
        return Gradient(summed.index_put_((slots, *places[1:]), values, True), rows, shape)

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        if is_sharded(like):
            own = local_part_of(like)
            return _dtensors.sharded_like(like, self._empty(own, own.shape[: len(shape)], dtype))
        if like.is_cpu:
            return as_tensor(empty_in_order(shape, like.stride(), dtype))
        if like.shape == shape:
            return torch.empty_like(like, dtype=getattr(torch, dtype.name))
        return like.new_empty(shape, dtype=getattr(torch, dtype.name))

    def full(self, like: Any, shape: tuple[int, ...], dtype: DType, value: Any) -> Any:
        state = self._empty(like, shape, dtype)
        if not isinstance(value, Tensor):
            self.local(state).fill_(value)
        elif is_sharded(state):
            local_part_of(state).copy_(_dtensors.local_part(state, value, "a saved state"))
        else:
            state.copy_(value)
        return state

    def copy(self, array: Any) -> Any:
        return array.clone()

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(torch, dtype.name))

    def round_like(self, array: Any, model: Any) -> Any:
        return array.to(model.dtype)

    def count_up(self, span: slice, like: Any) -> Any:
        return torch.arange(span.start, span.stop, device=like.device)

    def count_below(self, rows: Any, row: int) -> int:
        return int(torch.searchsorted(rows, row))

    def counter(self, step: float) -> Any:
        # As torch's, until float32 can no longer count.
        dtype = torch.float32 if step < 2**24 else torch.float64
        return torch.scalar_tensor(step, dtype=dtype, device="cpu")

    def saved_state(self, saved: Any, name: str) -> Any:
        if not isinstance(saved, Tensor):
            return as_tensor(as_numpy(saved, name))
        check_not_freed(saved, name)
        # torch's SGD keeps a sparse gradient's momentum sparse.
        return saved.detach() if saved.layout is torch.strided else saved.detach().to_dense()

    def written(self, arrays: list[Any]) -> None:
        torch.autograd.graph.increment_version(arrays)  # autograd does not see a kernel's writes


def _as_coalesced(sparse: list[Any]) -> tuple[Iterable[Gradient], Array] | None:
    """Our modules' gradients are coalesced, which one launch can confirm for all of them."""
    if devices.cpu_route() != "cpu" or set(map(type, sparse)) != {Tensor}:
        return None
    try:
        rows, values = list(map(Tensor._indices, sparse)), list(map(Tensor._values, sparse))
    except RuntimeError:  # another layout than COO
        return None
    count = len(rows)
    if not (count in _row_guards and _row_guards[count](*rows)):
        if not all(x.shape[0] == 1 and plain_address(x) for x in rows):
            return None
        _row_guards[count] = tensor_guard(rows, [[1, None]] * count, [[None, 1]] * count)
    shapes = list(map(Tensor.size, sparse))
    found = locate_rows(rows, values, [shape[0] for shape in shapes])
    return None if found is None else (map(Gradient, values, rows, shapes), found)


_row_guards: dict[int, Guard] = {}
TENSORS = Tensors()
