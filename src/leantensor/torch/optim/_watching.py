"""Notice a dense gradient where a sparse one was asked for."""

from collections.abc import Sequence
from typing import Any

from leantensor.dispatch.torch_sparsity import UNDER_FSDP, warn_of_dense_gradient
from leantensor.optim._methods import Options
from leantensor.optim._stepping import parameter_name
from leantensor.torch._tables import modules_by_parameter

_CAUSE = (
    "something besides its lookups has used it, such as a tied layer, a penalty on the weight or "
    "an index into it; or its .grad was dense already, and was zeroed instead of set to None"
)


class SparsityWatch:
    """One for an optimiser. It looks closer only when the kinds of the gradients change."""

    def __init__(self) -> None:
        self._kinds: list[bool | None] = []
        self.sparse_numbers: list[int] = []
        self._were_sparse: set[int] = set()

    def look(self, groups: Sequence[Options], gradients: Sequence[Any]) -> None:
        kinds = [None if x is None else x.is_sparse for x in gradients]
        if kinds == self._kinds:
            return
        self._kinds, self.sparse_numbers = [], [n for n, is_sparse in enumerate(kinds) if is_sparse]
        # torch's distributed checkpoint makes the state by a step on dense zeros, at a rate of 0.
        if all(_is_zero(group["lr"]) for group in groups):
            return
        modules, number, has_tables, is_lazy = modules_by_parameter(), 0, False, False
        self._were_sparse.update(self.sparse_numbers)
        for group_number, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                module = modules.get(id(parameter))
                is_asked = (
                    module.sparse if module else group["lazy"] and number in self._were_sparse
                )
                if is_asked and kinds[number] is False:
                    name = parameter_name(group, group_number, position)
                    warn_of_dense_gradient(module or self, _message(name, parameter, module, group))
                has_tables |= bool(is_asked)
                is_lazy |= bool(group["lazy"]) and kinds[number] is not None
                number += 1
        if is_lazy and not (has_tables or self._were_sparse):
            warn_of_dense_gradient(
                self,
                "lazy=True has no effect, because no gradient is sparse: every row is updated. A "
                f"table needs sparse=True. If it has that, {_CAUSE}",
            )
        self._kinds = kinds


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
