"""A recorded run whose pieces a vendor converts, and a phone's runtime runs."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from leantensor.auditor.numerics.deviation import cast_like
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.backends.phone import Kernels, Phone
from leantensor.program.errors import BackendError, UnsupportedError
from leantensor.program.values import Value, Values
from leantensor.torch.audits.eager.subject import EagerSubject
from leantensor.torch.audits.phones.converters import Converted
from leantensor.torch.audits.reproducers import Excerpt, Script, as_function

_MOST_KEPT = 8  # conversions; each holds its weights


@dataclass(frozen=True)
class PhoneScript(Script):
    piece: Any = None


@dataclass(eq=False, kw_only=True)
class PhoneSubject(EagerSubject):
    offers, converts_pieces = "pieces", True

    phone: Phone
    kernels: Kernels
    whole: Callable[[Kernels], list[Value]] | None = None  # the module itself, converted
    kept: OrderedDict[Hashable, Converted] = field(default_factory=OrderedDict)

    def piece(
        self,
        nodes: Sequence[Any],
        values: Values,
        constants: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> Self:
        return replace(super().piece(nodes, values, constants, outputs), whole=None)

    def run(self, watched: Collection[str] = (), seconds: float = 0.0) -> list[dict[str, Value]]:
        if self.whole:
            results = self.whole(self.kernels)
        else:
            fed = [x for name, x in self.given.items() if name not in self.constants]
            results = self._converted().run([*fed, np.zeros(1, np.float32)], self.kernels)[:-1]
        if len(results) != len(self.outputs):
            raise BackendError(f"it gives {len(results)} outputs, and not {len(self.outputs)}")
        return [{n: self._as_declared(n, x) for n, x in zip(self.outputs, results, strict=True)}]

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        """They share one model, since a conversion takes seconds however small it is."""
        nodes, values, constants = {}, dict[str, Value](), list[str]()
        for at, step in (x for x in enumerate(steps) if x[1].node.op_type):
            names = {name: f"{at}/{name}" for name in (*step.node.reads, *step.node.writes)}
            ends = (
                tuple(names.get(x, x) for x in each)
                for each in (step.node.inputs, step.node.outputs)
            )
            nodes[at] = replace(step.node, inputs=next(ends), outputs=next(ends))
            values.update((names[name], x) for name, x in step.values.items())
            constants += [names[name] for name in step.constants]
        got = self.piece(list(nodes.values()), values, constants).run()[0] if nodes else {}
        return [
            [
                [got.get(x) for x in nodes[at].outputs] if at in nodes else step.outputs
                for at, step in enumerate(steps)
            ]
        ]

    def evidence(self, expected: Values, got: Values | None, *, strictly: bool = False) -> Script:
        return script_of(self, expected, got, self.phone.name, self.kernels)

    def _as_declared(self, name: str, value: Value) -> Value:
        """LiteRT's converter narrows 64 bits to 32. What that loses still shows in the values."""
        while (node := self.program.writers.get(name)) and not node.op_type and node.reads:
            name = node.reads[0]
        dtype = node and node.payload.operator.dtypes[node.outputs.index(name)]
        like = self.given.get(name) if dtype is None else np.empty(0, dtype)
        return cast_like(value, like) if like is not None and like.itemsize == 8 else value

    def _converted(self) -> Converted:
        """Other values of the same shapes need no new conversion."""
        if not all(isinstance(x, np.ndarray) for x in self.given.values()):
            raise UnsupportedError("it reads a tensor that is not plain")
        try:
            graph, inputs = as_function(self, gives_all=True)
        except LookupError as error:
            raise UnsupportedError(str(error)) from None
        flags = [name in self.constants for name in self.given]
        key = (
            str(graph),
            *(_mark(x, flag) for x, flag in zip(self.given.values(), flags, strict=True)),
        )
        if key not in self.kept:
            fed = [x.contiguous() for x, flag in zip(inputs, flags, strict=True) if not flag]
            module = _PieceModule(Excerpt(graph, inputs), flags).eval()
            self.kept[key] = Converted(self.phone, module, [*fed, torch.zeros(1)])
        self.kept.move_to_end(key)
        while len(self.kept) > _MOST_KEPT:
            self.kept.popitem(last=False)
        return self.kept[key]


class _PieceModule(torch.nn.Module):
    """Its last input and output mean nothing. A converter refuses a model that has none."""

    def __init__(self, excerpt: Excerpt, are_constant: Sequence[bool]) -> None:
        super().__init__()
        self.body, self._are_constant = torch.fx.GraphModule({}, excerpt.graph), are_constant
        for at in np.flatnonzero(are_constant).tolist():
            self.register_buffer(f"constant_{at}", excerpt.inputs[at].contiguous())

    def forward(self, *fed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rest, flags = iter(fed), enumerate(self._are_constant)
        inputs = [getattr(self, f"constant_{at}") if flag else next(rest) for at, flag in flags]
        return *self.body(*inputs), fed[-1] + 1


def _mark(x: Value, is_constant: bool) -> Hashable:
    return x.shape, x.dtype, zlib.crc32(x.ravel().view(np.uint8)) if is_constant else None


def script_of(
    piece: Subject, expected: Values, got: Values | None, vendor: str, kernels: Kernels
) -> PhoneScript:
    flags = [name in piece.constants for name in piece.given]
    settings = {"vendor": vendor, "xnnpack": kernels == "xnnpack", "are_constant": flags}

    def functions() -> dict[str, Excerpt]:
        return {"inputs": as_function(piece, gives_all=True)}

    return PhoneScript(expected, got, "phone.py.jinja", functions, settings, piece=piece)
