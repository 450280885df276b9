"""A tape that also follows code outside PyTorch, and knows what quantising may cost."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from leantensor.arrays.torch_internals import outside_modes, outside_torch_function
from leantensor.program import error_models
from leantensor.program.error_models import ErrorModel
from leantensor.program.nodes import Place
from leantensor.torch.audits.eager.error_models import error_model_of
from leantensor.torch.audits.eager.operations import Function, Placement, Recorded, TorchOperator
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.ported import quantised
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import is_plain, to_array

_OUTSIDE = "code outside PyTorch"
# Its results are fixed, so they do not follow when its inputs are rounded otherwise.
_OPAQUE = error_models.ROUNDS.but(worst=1024, typical=256)
_LOOKUPS = ("embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")


class PortTape(Tape):
    """`theirs` has the ways in which the original rounds coarsely. Those excuse nothing here."""

    def __init__(self, state: State, theirs: set[str] | None = None) -> None:
        super().__init__(state)
        self._theirs, self.coarse = theirs, set[str]()
        self._varying, self._scanned = set[str](), 0
        self._exits: dict[str, Tensor] = {}  # what outside code was last handed
        self._are_exits_used, self._exit_place = False, Place()
        self._watched: dict[StorageWeakRef, Tensor] = {}  # memory that it may write, as it was

    def note_exit(self, tensor: Tensor, way: Any) -> None:
        if is_plain(tensor):
            self._exits, self._are_exits_used = {} if self._are_exits_used else self._exits, False
            self._exits[self.name_of(tensor)] = tensor.detach().clone()
            self._exit_place = self.locate()
            self._watched[StorageWeakRef(tensor.untyped_storage())] = _bytes_of(tensor).clone()

    def name_of(self, tensor: Tensor) -> str:
        if not (is_plain(tensor) and (self._watched or self._exits)):
            return super().name_of(tensor)
        memory = StorageWeakRef(tensor.untyped_storage())
        before = self._watched.pop(memory, None)
        is_new = memory not in self._storages and id(tensor) not in self._state.names
        is_changed = before is not None and not torch.equal(before, _bytes_of(tensor))
        if is_changed or (is_new and self._exits):
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            with outside_torch_function():  # or reading them would count as another exit
                result, seen = whole.clone(), list(map(to_array, self._exits.values()))
            self._apply(_OUTSIDE, _OPAQUE, lambda *_: [result], self._exits, whole, seen)
            self.nodes[-1] = replace(self.nodes[-1], place=self._exit_place)
            self._are_exits_used = True
        return super().name_of(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass, such as a quantised weight, comes back as plain operations.
        if any(x.__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in types):
            return NotImplemented
        if emulation := quantised.emulation_of(func):
            with self:
                return emulation(self._fake_quantise, *args, **kwargs or {})
        name = getattr(getattr(func, "overloadpacket", None), "__name__", "")
        if name and not func.is_view:
            takes_matrices = name in _LOOKUPS or error_model_of(func, True).multiplies
            for x in (x for x in args if isinstance(x, Tensor) and x.ndim and is_plain(x)):
                if (takes_matrices and x.ndim > 1) or id(x) in self._state.names:
                    self._note_levels(x)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if "empty" in name and isinstance(result, Tensor) and is_plain(result):
            self._watched[StorageWeakRef(result.untyped_storage())] = (
                _bytes_of(result).zero_().clone()
            )
        return result

    def _error_model(self, target: Any, gives_floats: bool, reads: list[str]) -> ErrorModel:
        model, name = (
            super()._error_model(target, gives_floats, reads),
            target.overloadpacket.__name__,
        )
        is_quantiser = name.removesuffix("_") in ("round", "floor", "ceil", "trunc")
        is_news = is_quantiser and not self._is_constant(reads[0]) and self._is_news("round")
        # Only a value that has just been scaled is on its way to levels.
        is_scaled = is_news and reads[0].startswith(("div", "mul", "add", "clamp"))
        return model.but(blur=quantised.blur_of_round) if is_scaled and "round" in name else model

    def _is_news(self, way: str) -> bool:
        self.coarse.add(way)
        return self._theirs is not None and way not in self._theirs

    def _is_constant(self, name: str) -> bool:
        self._varying.update(self.inputs.values())
        for node in self.nodes[self._scanned :]:
            self._varying.update(() if self._varying.isdisjoint(node.reads) else node.writes)
        self._scanned = len(self.nodes)
        return name not in self._varying

    def _note_levels(self, weight: Tensor) -> None:
        name = self.name_of(weight)
        if name.startswith("levels#") or not (
            self._is_constant(name) and weight.is_floating_point()
        ):
            return
        for way, blur in quantised.blurs_of(weight.detach()):
            if self._is_news(way):
                model = error_models.MOVES.but(converts=True, blur=blur)
                self._apply("levels", model, lambda tensors, _: tensors, {name: weight}, weight)
                return

    def _fake_quantise(self, x: Tensor, levels: quantised.Levels) -> Tensor:
        """Called from an emulation, with this mode on."""
        with outside_modes():
            model = (
                levels.error_model if self._is_news("levels") else levels.error_model.but(blur=None)
            )
            result = levels.rounded([x], None)[0].clone()
            self._apply("quantise", model, levels.rounded, {self.name_of(x): x}, result)
        return result

    def _apply(
        self,
        op_type: str,
        model: ErrorModel,
        function: Function,
        reads: dict[str, Tensor],
        result: Tensor,
        seen: list[Any] | None = None,
    ) -> None:
        """Record a node that no operator was called for."""
        layouts = list(map(Placement.of, reads.values()))
        operator = TorchOperator(op_type, model, function, layouts, [Placement.of(result)])
        payload = Recorded(operator, None, (seen is None,) * len(reads), seen=seen)
        node = self._append(
            op_type.split()[0], "" if op_type == "levels" else op_type, [*reads], 1, payload
        )
        self._bind(node.writes[0], result, is_written=seen is not None)


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
