"""Notice a dense gradient where a sparse one was asked for."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from leantensor.dispatch.sparsity_warning import UNDER_FSDP, warn_of_dense_gradient
from leantensor.optim._methods import Options
from leantensor.optim._step import parameter_name
from leantensor.torch._tables import modules_by_parameter

_CAUSE = (
    "something besides its lookups has used it, such as a tied layer, a penalty on the weight or "
    "an index into it; or its .grad was dense already, and was zeroed instead of set to None"
)


class SparsityWatch:
    """One for an optimiser. It looks closer only when a gradient changes its kind."""

    def __init__(self) -> None:
        self.sparse_numbers: list[int] = []  # of this step's parameters
        self._previous: list[bool | None] = []
        self._is_sparse: dict[int, bool] = {}  # each parameter's latest gradient
        self._were_sparse: set[int] = set()

    def look(self, groups: Sequence[Options], gradients: Sequence[Any]) -> None:
        dense = torch.strided
        kinds = [None if x is None else x.layout is not dense for x in gradients]
        if kinds == self._previous:
            return
        present = {number: kind for number, kind in enumerate(kinds) if kind is not None}
        self.sparse_numbers, self._previous = [n for n in present if present[n]], []
        # torch's distributed checkpoint makes the state by a step on dense zeros, at a rate of 0.
        if all(_is_zero(group["lr"]) for group in groups):
            return
        if not (self._is_sparse and present.items() <= self._is_sparse.items()):
            self._were_sparse.update(self.sparse_numbers)
            self._examine(groups, present)
            self._is_sparse.update(present)
        self._previous = kinds

    def _examine(self, groups: Sequence[Options], is_sparse: dict[int, bool]) -> None:
        modules, has_tables, is_lazy = modules_by_parameter(), bool(self._were_sparse), False
        for number, (group, parameter, name) in enumerate(_each_parameter(groups)):
            if getattr(parameter, "_is_replaced_by_shards", False):
                raise ValueError(
                    f"{name} was replaced by shard_tables; make the optimiser after it"
                )
            module = modules.get(id(parameter))
            is_asked = module.sparse if module else group["lazy"] and number in self._were_sparse
            if is_asked and is_sparse.get(number) is False:
                warn_of_dense_gradient(module or self, _message(name, parameter, module, group))
            has_tables |= bool(is_asked)
            is_lazy |= bool(group["lazy"]) and number in is_sparse
        if is_lazy and not has_tables:
            warn_of_dense_gradient(
                self,
                "lazy=True has no effect, because no gradient is sparse: every row is updated. A "
                f"table needs sparse=True. If it has that, {_CAUSE}",
            )


def _each_parameter(groups: Sequence[Options]) -> Iterator[tuple[Options, Any, str]]:
    for number, group in enumerate(groups):
        for position, parameter in enumerate(group["params"]):
            yield group, parameter, parameter_name(group, number, position)


def _is_zero(rate: Any) -> bool:
    return bool(getattr(rate, "is_cpu", True) and rate == 0)  # on a device, asking means waiting


def _message(name: str, parameter: Any, module: Any, group: Options) -> str:
    if module and module._is_fsdp_managed_module:
        return UNDER_FSDP
    asked = "is a table with sparse=True" if module else "had a sparse gradient before"
    effect = "lazy=True is ignored and " if group["lazy"] else ""
    return (
        f"{name}, of shape {tuple(parameter.shape)}, {asked} but has a dense gradient, so "
        f"{effect}every row is updated: {_CAUSE}"
    )
