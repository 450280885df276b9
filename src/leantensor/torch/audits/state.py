"""Put back whatever a run of the user's code changes."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantensor.torch.audits.places import Locator, modules_in, reachable
from leantensor.torch.audits.values import Arguments, is_plain, leaves, tensors_in

_CONTAINERS = (dict, list, set, deque)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class State:
    """The modules and tensors that a module or function can reach, apart from its arguments."""

    def __init__(self, target: Callable[..., Any], arguments: Arguments) -> None:
        self._objects = reachable(target)
        passed = {f"args.{at}": x for at, x in enumerate(arguments.args)} | arguments.kwargs
        self.modules = modules_in(passed | self._objects)
        self.locator = Locator(self.modules)
        own = self.buffers() | self.parameters()
        self.names = {id(x): name for name, x in reversed(own.items())}
        tensors = [*tensors_in(tuple(arguments)), *self.parameters().values()]
        self._devices = {x.device for x in tensors if x.device.type not in ("cpu", "meta")}
        # Others that a run was seen to change, by their storage.
        self.changed: dict[int, Tensor] = {}
        self.generators: list[torch.Generator] = []

    def parameters(self) -> dict[str, Tensor]:
        found = {name: x for name, x in self._objects.items() if isinstance(x, Tensor)}
        found = {name: x for name, x in found.items() if x.requires_grad and x.is_leaf}
        for path, module in self.modules.items():
            found.update(module.named_parameters(path, recurse=False))
        return found

    def buffers(self) -> dict[str, Tensor]:
        """Also tensors in plain attributes, such as a cache."""
        found = [x for x in self._objects.items() if isinstance(x[1], Tensor)]
        for path, module in self.modules.items():
            own = {n: x for n, x in vars(module).items() if n not in _OF_EVERY_MODULE}
            found += leaves({**module._buffers, **own}, path)
        return {n: x for n, x in found if isinstance(x, Tensor) and not x.requires_grad}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            for device in self._devices:
                api = torch.get_device_module(device)
                undo.callback(api.set_rng_state, api.get_rng_state(device), device)
            for generator in self.generators:
                undo.callback(generator.set_state, generator.get_state())
            attributes = map(vars, self.modules.values())
            _keep_contents(undo, (y for x in attributes for y in (x, *x.values())))
            for tensor in filter(is_plain, [*self.buffers().values(), *self.changed.values()]):
                undo.callback(restore, tensor.untyped_storage(), tensor.untyped_storage().clone())
            # Autocast keeps its casts of the weights, which would tie one run to the next.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            yield


def restore(storage: Any, saved: Any) -> None:
    """Writes only what has changed, since the memory may be mapped for reading."""
    now, before = (
        torch.empty(0, dtype=torch.uint8, device=x.device).set_(x) for x in (storage, saved)
    )
    if not torch.equal(now[: len(before)], before):
        now[: len(before)] = before


def _keep_contents(undo: ExitStack, values: Iterable[Any]) -> None:
    containers = [x for x in values if isinstance(x, _CONTAINERS)]
    # Most are a module's empty tables of hooks.
    undo.callback(_refill, containers, [copy.copy(x) if x else () for x in containers])


def _refill(containers: list[Any], copies: list[Any]) -> None:
    def contents(x: Any) -> list[int]:
        return [*map(id, x), *map(id, x.values() if isinstance(x, dict) else ())]

    for container, saved in zip(containers, copies, strict=True):
        if (container or saved) and contents(container) != contents(saved):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(saved)
