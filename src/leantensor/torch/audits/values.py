"""Between PyTorch's nested values and the auditor's named arrays."""

import copy
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leantensor.arrays.torch_internals import identity_of, outside_modes, pytree
from leantensor.arrays.views import as_numpy, as_tensor
from leantensor.program.values import Value

_CODE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_DEEPEST = 8


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in one storage, by strides, in a type that NumPy can hold."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def to_array(tensor: Tensor) -> Value:
    """On the CPU a view. A complex tensor gains an axis of 2, and an unusual one stays as it is."""
    if not is_plain(tensor):
        return tensor
    tensor = tensor.detach().resolve_conj()
    return as_numpy((torch.view_as_real(tensor) if tensor.is_complex() else tensor).cpu(), "tensor")


def to_tensor(value: Value, device: torch.device, is_complex: bool = False) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    tensor: Tensor = as_tensor(array).to(device)
    return torch.complex(tensor[..., 0], tensor[..., 1]) if is_complex else tensor


def leaves(value: object, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in containers and plain objects, each with its path."""
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if isinstance(value, Tensor | bool | int | float) or (is_array and name.startswith("output")):
        yield name, value
    elif depth < _DEEPEST and not isinstance(value, _CODE):
        if isinstance(value, Mapping):
            items: Any = value.items()
        elif isinstance(value, tuple | list):
            items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        else:  # a dataclass or a cache; its numbers are settings
            items = [
                x for x in getattr(value, "__dict__", {}).items() if tensors_in(x[1], depth + 1)
            ]
        for key, item in items:
            yield from leaves(item, f"{name}.{key}" if name else str(key), depth + 1)


def tensors_in(value: object, depth: int = 0) -> list[Tensor]:
    return [x for _, x in leaves(value, "", depth) if isinstance(x, Tensor)]


def sharing(outputs: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each output, the others and the earlier outputs that a change to it would reach."""
    by_storage, found = defaultdict[int, list[tuple[str, Tensor]]](list), {}
    with outside_modes():
        for name, x in (*others.items(), *outputs.items()):
            if is_plain(x) and x.numel():
                known = by_storage[x.untyped_storage().data_ptr()]
                found[name] = [other for other, y in known if _overlap(x, y)]
                known.append((name, x))
    return {name: found[name] for name in outputs if name in found}


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.device.type != "cpu" or a.is_conj() or b.is_conj():
        return a.data_ptr() == b.data_ptr()
    return bool(np.shares_memory(to_array(a), to_array(b)))


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def checked(cls, args: object, kwargs: object) -> "Arguments":
        if not isinstance(args, Tensor | tuple | list):
            raise TypeError(
                f"args is a {type(args).__name__}; it must be a tuple of positional arguments, or "
                "one tensor. Keyword arguments go in kwargs"
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs is a {type(kwargs).__name__}; it must be a dict or None")
        return cls((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))

    def named(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The leaves, in the order and under the names of the function's parameters."""
        given = {f"args.{at}": x for at, x in enumerate(self.args)} | self.kwargs
        with suppress(TypeError, ValueError):
            signature = inspect.signature(getattr(function, "forward", function))
            given = {}
            for name, x in signature.bind(*self.args, **self.kwargs).arguments.items():
                is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                given |= x if is_rest else {name: x}
        return dict(leaves(given, ""))

    def described(self, function: Callable[..., Any]) -> dict[str, str]:
        named = self.named(function).items()
        return {n: describe_tensor(x) if isinstance(x, Tensor) else repr(x) for n, x in named}

    def copied(self, replacements: Mapping[int, Tensor] | None = None) -> "Arguments":
        """Copies for a run to change. `replacements` are by the `id` of a tensor."""
        copier = Copier()
        memo: dict[int, Any] = {
            id(x): copier((replacements or {}).get(id(x), x)) for x in tensors_in(tuple(self))
        }

        def fresh(x: object) -> object:
            return copy.deepcopy(x, memo) if tensors_in(x) else x

        return Arguments(*pytree.tree_map(fresh, tuple(self)))


class Copier:
    """Copies tensors with their strides, and keeps those together that share memory."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[Any, Any]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if is_plain(tensor) and not tensor.is_conj():
            storage = tensor.untyped_storage()
            if identity_of(storage) not in self._storages:
                self._storages[identity_of(storage)] = storage, storage.clone()
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            twin.set_(self._storages[identity_of(storage)][1], *place)
        else:
            twin = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, tensor.requires_grad)
        elif tensor.requires_grad:
            with torch.enable_grad():  # a leaf could not be changed in place
                twin = twin.requires_grad_() if tensor.is_leaf else twin.requires_grad_().clone()
        vars(twin).update((k, x) for k, x in vars(tensor).items() if k.startswith("_dynamo"))
        return twin


def describe_tensor(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape}"
