"""Recorded operations, which can be run again on other values and change none of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from leantensor.arrays.dtypes import FLOAT64, DType, named_dtype
from leantensor.arrays.torch_internals import outside_autocast, pytree, schema_of
from leantensor.auditor.numerics.deviation import is_half
from leantensor.program.dtypes import dtype_of, widen
from leantensor.program.error_models import Arithmetic, ErrorModel
from leantensor.program.errors import one_line
from leantensor.program.manner import sums_plainly
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator, round_results
from leantensor.torch.audits.values import is_plain, to_array, to_tensor

aten = torch.ops.aten
# From tensors, and the type to compute in if it is not their own, to the results.
Function = Callable[[list[Tensor], torch.dtype | None], list[Tensor]]


class Placement(NamedTuple):
    """Where a tensor's elements lie in its storage. An unusual tensor has no strides."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    offset: int = 0
    is_conj: bool = False

    @classmethod
    def of(cls, x: Tensor) -> Self:
        if not is_plain(x):
            return cls(x.dtype, x.device)
        offset = int(x.storage_offset())
        return cls(x.dtype, x.device, tuple(x.shape), x.stride(), offset, x.is_conj())

    def within(self, flat: Tensor) -> Tensor:
        view = flat.as_strided(self.shape, self.strides or (), self.offset)
        return view.conj() if self.is_conj else view


@dataclass(frozen=True)
class AtenCall:
    """A call with holes for its tensors."""

    target: Any
    arguments: list[Any]  # flattened
    structure: Any
    holes: tuple[int, ...]
    written: tuple[int, ...]  # among its tensors

    @property
    def stride_free(self) -> Any:
        """The strides that made a view possible are not kept."""
        is_view = self.target in (aten.view.default, aten._unsafe_view.default)
        return aten.reshape.default if is_view else self.target

    def filled(self, tensors: Sequence[Any], wide: torch.dtype | None = None) -> Any:
        flat = [
            wide if wide and isinstance(x, torch.dtype) and x.is_floating_point else x
            for x in self.arguments
        ]
        for hole, tensor in zip(self.holes, tensors, strict=True):
            flat[hole] = tensor
        return pytree.tree_unflatten(flat, self.structure)

    def __call__(self, tensors: list[Tensor], wide: torch.dtype | None) -> list[Tensor]:
        tensors = [x.clone() if at in self.written else x for at, x in enumerate(tensors)]
        args, kwargs = self.filled(tensors, wide)
        result = self.stride_free(*args, **kwargs)
        results = results_of(result, [tensors[at] for at in self.written])
        return [x.zero_() for x in results] if "empty" in self.target.__name__ else results


def results_of(returned: object, written: list[Tensor]) -> list[Tensor]:
    made = [x for x in pytree.tree_leaves(returned) if isinstance(x, Tensor)]
    return [x for x in made if not any(x is y for y in written)] + written


class Contents(NamedTuple):
    """A storage, whose contents are those of one tensor in it."""

    layout: Placement
    size: int  # in bytes


@dataclass(frozen=True)
class Access:
    """From a memory's contents, a view of it; or with new values for that view, all of it."""

    memory: Contents
    view: Placement

    def __call__(self, tensors: list[Any], _: torch.dtype | None = None) -> list[Any]:
        layout, size = self.memory
        flat = tensors[0].new_zeros(size // layout.dtype.itemsize)
        layout.within(flat).copy_(tensors[0])
        if self.view.dtype != layout.dtype:
            flat = flat.to(layout.dtype).view(self.view.dtype)
        if len(tensors) == 1:
            return [self.view.within(flat)]
        self.view.within(flat).copy_(tensors[1])
        return [flat]

    def as_fx(self, graph: fx.Graph, reads: list[fx.Node]) -> fx.Node:
        tracer = fx.proxy.GraphAppendingTracer(graph)
        node: fx.Node = self([fx.Proxy(x, tracer) for x in reads])[0].node
        return node


class TorchOperator(Operator):
    source = "torch"

    def __init__(
        self,
        op_type: str,
        error_model: ErrorModel,
        function: Function,
        operands: Sequence[Placement],
        results: Sequence[Placement],
    ) -> None:
        super().__init__(op_type, error_model)
        self.function, self._operands = function, operands
        self.dtypes = [_numpy_type(x) for x in results]
        self._grad_mode = torch.is_grad_enabled()  # with it, some kernels give more results
        self.keeps_its_types = False  # where float64 would be another operation

    def run_eagerly(self, inputs: Sequence[Any]) -> list[Any]:
        """As the recorded run did."""
        return self._call(inputs, None)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        if self.arithmetic is Arithmetic.ROUNDS and any(map(is_half, inputs)):
            return round_results(self._widely(inputs, inputs, torch.float32), self.dtypes)
        return self.run_eagerly(inputs)

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        results = self._widely(inputs, like, torch.float64)
        return [widen(x, FLOAT64) if hasattr(x, "flat") else x for x in results], self.dtypes

    def _widely(self, inputs: Sequence[Any], like: Sequence[Any], wide: torch.dtype) -> list[Any]:
        if not self.keeps_its_types:
            with suppress(ValueError):  # not every kernel takes every type
                return self._call(inputs, wide)
        return self.run_eagerly(round_results(inputs, [_array_type(x) for x in like]))

    def _call(self, inputs: Sequence[Any], wide: torch.dtype | None) -> list[Any]:
        try:
            # Autocast did its work when the run was recorded.
            with torch.set_grad_enabled(self._grad_mode), outside_autocast():
                pairs = zip(inputs, self._operands, strict=True)
                run = partial(self.function, [_operand(*pair, wide) for pair in pairs], wide)
                results = _plainly(run) if sums_plainly() and self.error_model.sums else run()
        except Exception as error:  # a custom operator may raise anything
            raise ValueError(one_line(error)) from None
        if len(results) != len(self.dtypes):
            raise ValueError(f"it gives {len(results)} results, not {len(self.dtypes)}")
        return [to_array(x) for x in results]


@dataclass(eq=False)
class Recorded:
    """The payload of a node on a tape."""

    operator: TorchOperator
    call: AtenCall | None = None  # None for bookkeeping, and for code that no operator shows
    is_tracked: tuple[bool, ...] = ()  # whether a gradient flows back to each operand
    is_grad_off: bool = False
    forward: Node | None = None  # in the backward pass, the node whose gradient it computes
    seen: list[Any] | None = None  # the only operands for which its results are known


def as_fx(node: Node, graph: fx.Graph, reads: list[fx.Node]) -> list[fx.Node]:
    """Add a recorded node to a graph. Its results are new tensors, as they are on the tape."""
    function, call = node.payload.operator.function, node.payload.call
    if isinstance(function, Access):
        return [function.as_fx(graph, reads)]
    if call is None:
        if node.op_type:
            raise LookupError(f"{node.op_type} is no operator")
        return reads
    for at in call.written:
        reads[at] = graph.call_method("clone", (reads[at],))
    args, kwargs = call.filled(reads)
    made = [graph.call_function(call.stride_free, tuple(args), kwargs)]
    count, returns = len(node.writes) - len(call.written), schema_of(call.target).returns
    if len(returns) > 1 or any("List" in str(x.type) for x in returns):
        made = [graph.call_function(getitem, (made[0], at)) for at in range(count)]
    return made[:count] + [reads[at] for at in call.written]


def _plainly(run: Callable[[], list[Tensor]]) -> list[Tensor]:
    from leantensor.torch.audits.eager.sums import summed_plainly  # slow to import

    return summed_plainly(run)


def _operand(value: Any, layout: Placement, wide: torch.dtype | None) -> Tensor:
    tensor = to_tensor(value, layout.device, layout.dtype.is_complex)
    if wide and (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.to(torch.promote_types(tensor.dtype, wide))
    return tensor


def _array_type(value: Any) -> DType | None:
    return None if isinstance(value, Tensor) else dtype_of(value)


def _numpy_type(layout: Placement) -> DType | None:
    if layout.strides is None:
        return None
    dtype = layout.dtype.to_real() if layout.dtype.is_complex else layout.dtype
    return named_dtype(str(dtype).removeprefix("torch."))
