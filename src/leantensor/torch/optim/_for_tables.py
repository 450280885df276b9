"""What the public optimisers know about embedding tables, beyond their gradients."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from leantensor.arrays.tensors import is_sharded
from leantensor.dispatch.torch_errors import RUNTIME, raising_also
from leantensor.optim._forms import StepOperands
from leantensor.optim._saved_state import TABLE_OPTIONS
from leantensor.torch.optim._base import Optimizer
from leantensor.torch.optim._pieces import cut_into_pieces
from leantensor.torch.optim._sparsity_watch import SparsityWatch
from leantensor.torch.optim._table_options import check_table_options, keep_layouts, record_layouts


class TableOptimizer(Optimizer):
    @cached_property
    def _watch(self) -> SparsityWatch:
        return SparsityWatch()  # made on first use, because a copy has not seen `__init__`

    def _adopt_group(self, group: dict[str, Any]) -> None:
        record_layouts(group)
        check_table_options(self._method, group, self.defaults)

    def _adopt_loaded_group(self, group: dict[str, Any], number: int) -> None:
        raising_also(RUNTIME, keep_layouts)(group, self.param_groups[number], number)
        check_table_options(self._method, group, self.defaults)

    def _before_update(
        self, parameters: list[Any], gradients: list[Any]
    ) -> Callable[[StepOperands], StepOperands] | None:
        self._watch.look(self.param_groups, gradients)
        needs_pieces = any(is_sharded(parameters[n]) for n in self._watch.sparse_numbers)
        for group in self.param_groups:
            if group.get(TABLE_OPTIONS):  # like any option, they may have been changed
                check_table_options(self._method, group, self.defaults)
                needs_pieces = True
        return partial(cut_into_pieces, self._method) if needs_pieces else None
