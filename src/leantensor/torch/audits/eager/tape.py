"""Record the operations of an eager run as a graph in which no value ever changes.

An operation in place gets a new result. Other views of that memory are then read from it afresh,
by helper nodes that no report shows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from leantensor.arrays.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    backward_node,
    identity_of,
    is_forward_grad_enabled,
    next_sequence_number,
    outside_modes,
    pytree,
    schema_of,
    sequence_number_of,
)
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.program import error_models
from leantensor.program.error_models import ErrorModel
from leantensor.program.nodes import Node, Place
from leantensor.torch.audits.eager.error_models import error_model_of
from leantensor.torch.audits.eager.operations import (
    Access,
    AtenCall,
    Contents,
    Function,
    Placement,
    Recorded,
    TorchOperator,
    aten,
    results_of,
)
from leantensor.torch.audits.state import State, restore
from leantensor.torch.audits.values import is_plain

# Their results depend on strides, so they are read from memory like any unknown view.
_STRIDED = (aten.as_strided.default, aten._reshape_alias.default)
_LEAVING = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr)


@dataclass
class Escape:
    """A tensor's value that Python has read. A tracer cannot follow it there."""

    reads: list[str]
    value: object
    place: Place
    position: int  # how many operations came before


@dataclass
class _Storage:
    memory: Contents | None = None  # None while it holds what it held before the run
    contents: str = ""
    views: dict[Placement, str] = field(default_factory=dict)


class Tape(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, state: State) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state, self._undo = state, ExitStack()
        self.nodes: list[Node] = []
        self.given: dict[str, Tensor] = {}
        self.inputs: dict[str, str] = {}  # by the path in the arguments
        self.escapes: list[Escape] = []
        self._storages = defaultdict[StorageWeakRef, _Storage](_Storage)
        self._unusual: dict[int, tuple[Tensor, str]] = {}
        self._counts: Counter[str] = Counter()
        self._forward: dict[int, Node] = {}  # by the number of its node in autograd
        self.locate: Callable[[], Place] = state.locator.here

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Afterwards, every tensor that existed before has its old values again."""
        with self._undo, torch.compiler.set_stance("force_eager"), self:
            yield

    def name_of(self, tensor: Tensor) -> str:
        """The name of the value that it holds now."""
        if not is_plain(tensor):
            return self._unusual.setdefault(id(tensor), (tensor, self._give(tensor)))[1]
        storage, layout = self._storage(tensor), Placement.of(tensor)
        if layout not in storage.views:
            if (memory := storage.memory) is None:
                storage.views[layout] = self._give(tensor)
            else:
                reads = {storage.contents: memory.layout}
                storage.views[layout] = self._help("read", Access(memory, layout), reads, layout)
        return storage.views[layout]

    def mark(self, label: str, tensor: Tensor) -> None:
        """Make its present value an output of this name."""
        with outside_modes():
            layout, name = Placement.of(tensor), self.name_of(tensor)
        operator = TorchOperator("output", error_models.MOVES, _same, [layout], [layout])
        payload = Recorded(operator, is_tracked=(tensor.requires_grad,))
        self.nodes.append(Node(self._fresh("output"), "", (name,), (label,), payload=payload))

    def note_escape(self, tensors: Sequence[Tensor], value: object) -> None:
        reads = [self.name_of(x) for x in tensors]
        self.escapes.append(Escape(reads, value, self.locate(), len(self.nodes)))

    def note_exit(self, tensor: Tensor, way: Any) -> None:
        if way is not Tensor.data_ptr:
            self.note_escape([tensor], tensor.tolist())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        end_if_abandoned()
        kwargs = kwargs or {}
        if func is torch.ops.higher_order.cond:
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        flat, structure = pytree.tree_flatten((args, kwargs))
        holes = tuple(at for at, x in enumerate(flat) if isinstance(x, Tensor))
        tensors = [flat[at] for at in holes]
        is_aten = isinstance(func, OpOverload)
        if func in _STRIDED or (is_aten and torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        named = _by_name(func, args, kwargs) if is_aten else {}
        written = _written(func, named) if is_aten else []
        reads, layouts = [self.name_of(x) for x in tensors], [Placement.of(x) for x in tensors]
        for tensor in filter(is_plain, written):
            self._save(tensor)
        has_drawn = self._watch_draws(func, named, tensors)
        returned = func(*args, **kwargs)
        results = results_of(returned, written)
        if not results:
            if tensors and isinstance(returned, bool | int | float | complex):
                self.note_escape(tensors, returned)
            return returned
        blanked = [None if isinstance(x, Tensor) else x for x in flat]
        changed = tuple(next(at for at, x in enumerate(tensors) if x is y) for y in written)
        call = AtenCall(func, blanked, structure, holes, changed)
        self._add(call, named, tensors, reads, layouts, results, has_drawn())
        return returned

    def _add(
        self,
        call: AtenCall,
        named: dict[str, Any],
        tensors: list[Tensor],
        reads: list[str],
        layouts: list[Placement],
        results: list[Tensor],
        is_random: bool,
    ) -> None:
        function: Function = call
        gives_floats = any(x.is_floating_point() or x.is_complex() for x in results)
        model: ErrorModel = error_models.ROUNDS
        if isinstance(call.target, OpOverload):
            model = self._error_model(call.target, gives_floats, reads)
        if is_random:
            draws = [x.detach().clone() for x in results]
            function, model = (lambda *_: draws), error_models.RANDOM
        op_type = str(call.target)
        operator = TorchOperator(
            op_type, model, function, layouts, list(map(Placement.of, results))
        )
        drops = is_random and (
            "dropout" in op_type or "bernoulli_" in op_type or bool(named.get("dropout_p"))
        )
        if drops or (_updates_statistics(named) and "backward" not in op_type):
            operator.attributes = {"training_mode": True}
        # Inside an autograd function, what flows back is up to its own `backward`.
        is_inside = not is_forward_grad_enabled()
        is_tracked = tuple(is_inside or x.requires_grad for x in tensors)
        payload = Recorded(operator, call, is_tracked, not (is_inside or torch.is_grad_enabled()))
        stem = call.target.__name__.partition(".")[0]
        writes = self._append(stem, op_type, reads, len(results), payload).outputs
        first_written = len(results) - len(call.written)
        for at, (value, tensor) in enumerate(zip(writes, results, strict=True)):
            self._bind(value, tensor, is_written=at >= first_written)

    def _error_model(self, target: Any, gives_floats: bool, reads: list[str]) -> ErrorModel:
        return error_model_of(target, gives_floats)

    def _append(
        self, stem: str, op_type: str, reads: Sequence[str], count: int, payload: Recorded
    ) -> Node:
        name, place = self._fresh(stem), self.locate()
        if step := backward_node():
            payload.forward = origin = self._forward.get(sequence_number_of(step))
            if origin:  # An autograd function has lines of its own.
                place = Place(origin.place.module, place.source or origin.place.source)
        writes = tuple(f"{name}:{at}" for at in range(count))
        self.nodes.append(
            node := Node(name, op_type, tuple(reads), writes, place=place, payload=payload)
        )
        if not step:
            self._forward.setdefault(next_sequence_number() - 1, node)
        return node

    def _bind(self, name: str, tensor: Tensor, is_written: bool) -> None:
        if not is_plain(tensor):
            self._unusual[id(tensor)] = tensor, name
            return
        is_new = StorageWeakRef(tensor.untyped_storage()) not in self._storages
        storage, layout = self._storage(tensor), Placement.of(tensor)
        size = tensor.untyped_storage().nbytes()
        if is_new or (is_written and tensor.nbytes == size):
            storage.memory, storage.contents, storage.views = Contents(layout, size), name, {}
        elif is_written and storage.memory:
            memory = storage.memory._replace(size=size)
            flat = Placement(tensor.dtype, tensor.device, (size // tensor.itemsize,), (1,))
            reads = {storage.contents: memory.layout, name: layout}
            storage.contents = self._help("write", Access(memory, layout), reads, flat)
            storage.memory, storage.views = Contents(flat, size), {}
        storage.views[layout] = name

    def _save(self, tensor: Tensor) -> None:
        """Before the first change to memory that the run did not allocate."""
        storage, memory = self._storage(tensor), tensor.untyped_storage()
        if storage.memory is None:
            self._undo.callback(restore, memory, memory.clone())
            flat = tensor.new_empty(0).set_(memory)
            self._state.changed[identity_of(memory)] = flat
            storage.memory = Contents(Placement.of(flat), memory.nbytes())
            storage.contents = self._give(flat)

    def _watch_draws(
        self, func: Any, named: dict[str, Any], tensors: list[Tensor]
    ) -> Callable[[], bool]:
        """Attention and dropout are tagged as random even when they draw nothing."""
        is_custom = getattr(func, "namespace", "aten") != "aten"
        if not (is_custom or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())):
            return lambda: False
        if (generator := named.get("generator")) is not None:
            self._state.generators.append(generator)
            self._undo.callback(generator.set_state, generator.get_state())
            return lambda: True
        device = torch.device(named.get("device") or (tensors[0].device if tensors else "cpu"))

        def position() -> Tensor:
            if device.type == "cpu":
                return torch.get_rng_state()
            return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]

        before = position()
        return lambda: not torch.equal(before, position())

    def _storage(self, tensor: Tensor) -> _Storage:
        return self._storages[StorageWeakRef(tensor.untyped_storage())]

    def _give(self, tensor: Tensor) -> str:
        name = self._state.names.get(id(tensor), "")
        # A module called `output` has weights whose paths look like those in a result.
        name = f"self.{name}" if name.split(".")[0] == "output" else name
        is_free = name and name not in self.given
        name = name if is_free else self._fresh("given")
        self.given[name] = tensor.detach()
        return name

    def _help(
        self, kind: str, function: Function, reads: dict[str, Placement], result: Placement
    ) -> str:
        name = self._fresh(f"memory_{kind}")
        operator = TorchOperator(kind, error_models.MOVES, function, [*reads.values()], [result])
        self.nodes.append(Node(name, "", tuple(reads), (name,), payload=Recorded(operator)))
        return name

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}#{self._counts[stem]}"


class WatchingExits(TorchFunctionMode):
    """Notes the ways from a tensor to Python that pass no operator."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(func is x for x in _LEAVING):
            with outside_modes():
                self._tape.note_exit(args[0], func)
        return result


def _same(tensors: list[Tensor], _: object) -> list[Tensor]:
    return tensors


def _by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((x.name for x in schema_of(func).arguments), args, strict=False)) | kwargs


def _updates_statistics(named: dict[str, Any]) -> bool:
    is_training = named.get("training") or named.get("use_input_stats")
    return bool(is_training) and named.get("running_mean") is not None


def _written(func: Any, named: dict[str, Any]) -> list[Tensor]:
    names = [x.name for x in schema_of(func).arguments if x.alias_info and x.alias_info.is_write]
    if _updates_statistics(named) and "backward" not in func.__name__:  # the schemas hide this
        names += ["running_mean", "running_var"]
    found = pytree.tree_leaves([named.get(name) for name in dict.fromkeys(names)])
    return [x for x in found if isinstance(x, Tensor)]
