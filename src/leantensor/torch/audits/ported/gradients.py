"""Pair the gradients of two modules, and find where one of them is cut."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from leantensor.auditor.align.breaks import Break
from leantensor.auditor.findings import Fault, culprit_of
from leantensor.program.nodes import Node, Program
from leantensor.torch.audits.eager.invocation import Recording

Part = Callable[[Tensor], Tensor]
Parts = dict[str, tuple[str, Part]]  # as in `Gradients`

_GLANCE = 16


def pair_weights(ours: Recording, theirs: Recording) -> tuple[Parts, Parts]:
    """By value, for the weights that the original trains. A fused one is paired part by part."""
    mine, others = (
        _weights_of(ours),
        {n: x for n, x in _weights_of(theirs).items() if x.requires_grad},
    )
    groups = defaultdict[object, tuple[list[str], list[str]]](lambda: ([], []))
    coarsest = min(
        (x.dtype for x in (*mine.values(), *others.values())),
        key=lambda x: x.itemsize,
        default=None,
    )
    for side, weights in enumerate((mine, others)):
        for name, x in weights.items():
            groups[x.shape, *x.flatten()[:_GLANCE].to(coarsest).tolist()][side].append(name)
    # Weights that are all alike, as fresh ones may be, go in the order of their use.
    found: list[tuple[str, str, Part, Part]] = [
        (a, b, _whole, _whole)
        for x, y in groups.values()
        if len(x) == len(y)
        for a, b in zip(x, y, strict=True)
    ]
    lone = [
        [x[side][0] for x in groups.values() if len(x[side]) == 1 and not x[1 - side]]
        for side in (0, 1)
    ]
    for a, b in ((a, b) for a in lone[0] for b in lone[1]):
        x, y = mine[a].detach().to("cpu", coarsest), others[b].detach().to("cpu", coarsest)
        found += [(a, b, part, _whole) for part in _parts_like(x, y)][:1] or [
            (a, b, _whole, part) for part in _parts_like(y, x)
        ][:1]
    labels = [f"gradient of {a}" + f" ({b})" * (part is not _whole) for a, b, part, _ in found]
    return (
        {label: (x[0], x[2]) for label, x in zip(labels, found, strict=True)},
        {label: (x[1], x[3]) for label, x in zip(labels, found, strict=True)},
    )


def _whole(x: Tensor) -> Tensor:
    return x


def _weights_of(run: Recording) -> dict[str, Tensor]:
    """In the order of their first use."""
    own = run.invocation.state.parameters()
    used = (name.removeprefix("self.") for name in run.tape.given)
    return {name: own[name] for name in used if name in own and own[name].is_floating_point()}


def _parts_like(whole: Tensor, part: Tensor) -> Iterator[Part]:
    """The ways to take one tensor out of another: as a run of rows or columns, perhaps turned."""
    for is_turned in (False, True)[: 1 + (whole.ndim == 2)] if whole.ndim == part.ndim > 0 else ():
        turn: Part = torch.t if is_turned else _whole
        for axis in range(min(whole.ndim, 2)):
            rows, wanted = turn(whole).movedim(axis, 0), part.movedim(axis, 0)
            if rows.shape[1:] == wanted.shape[1:] and wanted.numel():
                firsts = rows.reshape(len(rows), -1)[:, 0]
                for start in (firsts == wanted.flatten()[0]).nonzero().flatten().tolist():
                    if torch.equal(rows[start : start + len(wanted)], wanted):
                        place = axis, start, len(wanted)
                        yield lambda x, turn=turn, place=place: turn(x).narrow(*place)  # type: ignore[misc]


class Cuts:
    """The places in a forward pass through which no gradient flows back, rightly or not."""

    def __init__(self, run: Recording) -> None:
        self._run = run
        self._program = Program(tuple(x for x in run.tape.nodes if not x.payload.forward))

    def behind(self, leaf: str) -> Node | None:
        """The last one that the flow from a weight or an input comes to."""
        tape = self._run.tape
        reached, last = {tape.inputs.get(leaf, leaf), f"self.{leaf}"}, None
        for node in self._program.nodes:
            if not reached.isdisjoint(_tracked(node)):
                reached.update(node.writes)
                last = self.starts.get(node, last)
        return last

    @cached_property
    def starts(self) -> dict[Node, Node]:
        """For each, the first of the operations that ran without a gradient along with it."""
        found, first = {}, None
        for node in (x for x in self._program.nodes if x.op_type):
            first = (first or node) if node.payload.is_grad_off else None
            floats = (
                x
                for x, y in zip(node.writes, node.payload.operator.dtypes, strict=True)
                if y is not None and "float" in y.name
            )
            readers = [
                (x, y) for x in floats for y in self._program.readers[x] if y.payload.is_tracked
            ]
            if _tracked(node) and any(name not in _tracked(reader) for name, reader in readers):
                found[node] = first or node
        return found

    def explaining(self, found: Break, theirs: "Cuts") -> Node | None:
        """The one that accounts for a break in the backward pass: the original goes on there."""
        cursor, forward = found.cursor, {x.payload.forward for x in found.skipped} - {None}
        touched = {name for node in forward for name in node.reads + node.writes}
        shared = {name for node in theirs.starts for name in node.writes}
        for node, start in reversed(self.starts.items()):
            pairs = (x for x in cursor.pairs if node in x.region.nodes)
            partners = [x for pair in pairs for x in (pair.theirs, *pair.region.entries.values())]
            twins = {x for name in partners for x in cursor.original.twins(name)}
            if twins & touched and not twins & shared:
                return start
        return None


def _tracked(node: Node) -> list[str]:
    return [x for x, y in zip(node.inputs, node.payload.is_tracked, strict=False) if y]


def cut_at(node: Node, text: str, *, is_ours: bool = True) -> Fault:
    fields = {"shapes": "", "error": math.inf, "message": text}
    if not is_ours:
        fields |= {
            "module": None,
            "source": None,
            "original_module": node.place.module,
            "original_source": node.place.source,
        }
    return Fault(culprit_of([node], "port", "gradient_cut", **fields), None, is_ours=is_ours)
