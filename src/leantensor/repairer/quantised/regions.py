"""The regions in which a copy differs from its original, and what each remedy gains there."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.auditor.align.alignment import Restoration, align
from leantensor.auditor.align.original import Original
from leantensor.auditor.numerics.deviation import cast_like, furthest, is_float
from leantensor.auditor.walk import Recall, Walk, outputs_of
from leantensor.formats.onnx.inputs import paired_inputs
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendError, ModelError
from leantensor.program.nodes import Node
from leantensor.program.values import Value
from leantensor.repairer.editor import Editor, InapplicableError, require
from leantensor.repairer.quantised.graft import Graft
from leantensor.repairer.quantised.remedies import FULL_SPAN, REMEDIES, Spot
from leantensor.repairer.storage import as_graph, from_graph
from leantensor.repairer.trials import Trials

RESTORED = "restored from the original"
IN_FLOAT = "computed in float, with its result still quantised"
_HEADROOM = 1.25  # of a recalibrated scale
_MOST_CALIBRATED = 32  # sets
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


@dataclass(frozen=True)
class Option:
    text: str
    tier: int
    error: float  # of the region alone, on the original's values
    size: int  # of its weights
    apply: Callable[[Editor, int], None] | None = None  # None leaves the region as it is


@dataclass
class Stretch:
    name: str  # of its main node
    target: str
    sources: list[str]
    theirs: list[str]  # the original's nodes
    is_broken: bool
    options: list[Option]  # The first is the region as it is, and the last its restoration.
    gain: float = 1.0  # from its own error to the outputs'
    work: int = 0  # the multiplications of its product
    is_rounded: bool = False  # whether it ends in levels, which an integer product can read
    effect: Callable[[], float] | None = None  # runs the model with this region's error alone


@dataclass
class Surveyor:
    """Finds the regions on one set of inputs."""

    graph: Graph
    trials: Trials
    at: int
    extents: Mapping[str, tuple[float, float]]
    made: dict[object, Any]
    _dtypes: dict[str, DType | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        trials = self.trials
        self._copy = trials.subject(self.graph, self.at, "exact")
        self._original = Original(trials.subject(trials.right, self.at, "exact"))
        self._quick = trials.subject(trials.right, self.at)
        self._recall = Recall(self._quick)
        for step in Walk(trials.subject(self.graph, self.at)):
            values = step.values | step.written
            self._dtypes |= {name: getattr(x, "dtype", None) for name, x in values.items()}
        inputs, self._outputs = paired_inputs(self.graph, trials.right), trials.outputs()
        self._found = align(self._copy, self._original, inputs, self._outputs, trials.progress)

    def suspects(
        self, blamed: Collection[str], *, with_losses: bool
    ) -> dict[str, tuple[str, Restoration, float, bool]]:
        """By the tensor that each ends in: its main node, its edges, its error, and if it broke."""
        nodes, model_of = {x.name: x for x in self.graph.nodes}, self._copy.model_of

        def is_quantised(name: str) -> bool:
            model = model_of(nodes[name])
            return bool(model.levels) or model.arithmetic is Arithmetic.QUANTIZES

        losses = [x for x in self._found.losses if with_losses and any(map(is_quantised, x.nodes))]
        found = {
            repair.target: (x.nodes[0], repair, x.pair.deviation.error, x.broken is not None)
            for x in (*losses, *self._found.breaks.values())
            for repair in x.restorations
        }
        for name in blamed:
            found |= {x.target: (name, x, math.inf, True) for x in self._ends_after(name)}
        return dict(sorted(found.items(), key=lambda pair: self.graph.position_of(pair[0])))

    def _ends_after(self, name: str) -> Iterator[Restoration]:
        """The first tensors from a node on that have a partner in the original."""
        partners = self._outputs | self._found.meanings
        reached: set[str] = set()
        for node in self.graph.nodes:
            is_inside = node.name == name or not reached.isdisjoint(node.reads)
            for ours in node.writes if is_inside else ():
                is_namesake = ours not in self._dtypes and ours in self._original.program.writers
                theirs = partners.get(ours, ours if is_namesake else "")
                if self._original.has(theirs):
                    yield Restoration({}, ours, theirs)
                else:
                    reached.add(ours)

    def region(self, name: str, repair: Restoration, *, is_broken: bool) -> Stretch:
        graft = self._graft(repair)
        expected = self._original.value(repair.theirs)
        nodes = self.graph.upstream([repair.target], self._known(repair))
        feeds = {
            ours: self._as_ours(ours, self._original.value(theirs))
            for ours, theirs in self._known(repair).items()
            if any(ours in x.reads for x in nodes)
        }
        piece = cut(self.graph, nodes, feeds, [repair.target])
        got = self._run(piece, feeds)
        options = [Option("", 0, _error(got, expected), _size(piece))]
        table, _ = self._weight_of(graft.piece, ["Gather"], 0)
        weight, is_transposed = self._weight_of(graft.piece, _PRODUCTS, 1)
        names, extent = [x.name for x in nodes], self.extents.get(repair.theirs)
        site = Spot(names, repair.target, table, weight, is_transposed, extent, self.made)
        model = from_graph(piece)
        edits: list[tuple[str, int, Callable[[Editor, int], None]]] = [
            (x.text, x.tier, partial(x.edit, site)) for x in REMEDIES
        ]
        if weight is not None and (inner := self._before_rounding(nodes, graft)):
            edits.append((IN_FLOAT, 2, lambda editor, _: inner(editor)))
        for text, tier, edit in edits:
            with suppress(InapplicableError, ModelError):
                edit(editor := Editor(model), FULL_SPAN)
                edited = as_graph(editor.finish())
                result = self._run(edited, feeds)
                require(not self._differs(repair.target, result))
                options.append(Option(text, tier, _error(result, expected), _size(edited), edit))
        is_rounded = any(x.op_type == "QuantizeLinear" for x in self.graph.readers[repair.target])
        whole = replace(graft, is_guarded=is_rounded and weight is not None)
        options.append(Option(RESTORED, 2, 0.0, graft.size, lambda editor, _: whole(editor)))
        theirs = self._names_in(graft.piece, repair)
        region = Stretch(name, repair.target, [*graft.sources.values()], theirs, is_broken, options)
        if weight is not None and is_float(expected) and expected.ndim:
            channels = weight.shape[0] if weight.ndim > 2 else expected.shape[-1]
            region.work = weight.size * expected.size // max(channels, 1)
        region.is_rounded = nodes[-1].op_type == "DequantizeLinear" if nodes else False
        if not is_broken and 0 < options[0].error < math.inf:
            region.effect = partial(self._effect, repair.theirs, got)
        return region

    @staticmethod
    def _before_rounding(nodes: Sequence[Node], graft: Graft) -> Graft | None:
        """The same, but the pair that ends the region stays, and so its readers in integers."""
        if [x.op_type for x in nodes[-2:]] != ["QuantizeLinear", "DequantizeLinear"]:
            return None
        target = nodes[-2].inputs[0]
        is_own = any(target in x.writes for x in nodes) and graft.target not in graft.casts
        return replace(graft, target=target, is_guarded=True) if is_own else None

    def _known(self, repair: Restoration) -> dict[str, str]:
        """The tensors before the region's end that stand for one of the original's."""
        end, meanings = self.graph.position_of(repair.target), self._found.meanings
        return {a: b for a, b in meanings.items() if self.graph.position_of(a) < end}

    def _graft(self, repair: Restoration) -> Graft:
        original, right = self._original, self.trials.right
        ours_of = {b: a for a, b in (*self._known(repair).items(), *repair.sources.items())}
        nodes = [] if repair.theirs in ours_of else right.upstream([repair.theirs], ours_of)
        read = {repair.theirs, *(x for node in nodes for x in node.reads)}
        values = {x: original.value(x) for x in ours_of if x in read}
        weights = {name: x for name, x in right.weights.items() if name in read - values.keys()}
        piece = cut(right, nodes, values, [repair.theirs], constants=weights)
        sources = {x.name: ours_of[x.name] for x in piece.inputs}
        casts = {
            ours: values[theirs].dtype
            for theirs, ours in sources.items()
            if self._differs(ours, values[theirs])
        }
        dtype = self._dtypes.get(repair.target)
        if dtype is not None and self._differs(repair.target, original.value(repair.theirs)):
            casts[repair.target] = dtype
        return Graft(piece, sources, repair.target, casts)

    def _differs(self, ours: str, theirs: Value) -> bool:
        dtype = self._dtypes.get(ours)
        return dtype is not None and isinstance(theirs, np.ndarray) and theirs.dtype != dtype

    def _as_ours(self, name: str, value: Value) -> Value:
        with np.errstate(all="ignore"):
            return value.astype(self._dtypes[name]) if self._differs(name, value) else value

    def _weight_of(
        self, piece: Graph, op_types: Collection[str], slot: int
    ) -> tuple[Array | None, bool]:
        """The only one of its kind, and whether it is used transposed."""
        original = self._original
        nodes = (x for x in piece.nodes if x.op_type in op_types)
        constant = (x for x in nodes if x.inputs[slot] in original.constants)
        found = [x for x in constant if is_float(original.value(x.inputs[slot]))]
        if len(found) != 1:
            return None, False
        name = found[0].inputs[slot]
        is_transposed = any(x.name == "transB" and x.i for x in found[0].payload.attribute)
        # One array for each weight, so that regions that share it share its new levels too.
        return self.made.setdefault(name, original.value(name)), is_transposed

    def _names_in(self, piece: Graph, repair: Restoration) -> list[str]:
        """For a scale alone, the node whose result it rounds."""
        writer = self._original.program.writers.get(repair.theirs)
        names = [x.name for x in piece.nodes if not self._original.constants.issuperset(x.writes)]
        return names or ([writer.name] if writer else [])

    def _run(self, piece: Graph, feeds: Mapping[str, Value]) -> Value:
        try:
            return self.trials.backend.run(piece, feeds)[piece.output_names[0]]
        except BackendError:
            return None

    def _effect(self, theirs: str, got: Value) -> float:
        """The outputs' error if only this tensor is off."""
        subject, program = self._quick, self._quick.program
        nodes = program.nodes[program.position_of(theirs) + 1 :]
        written = {x for node in nodes for x in node.writes}
        values = self._recall.get({theirs, *(x for node in nodes for x in node.reads)} - written)
        values[theirs] = cast_like(got, values.get(theirs))
        outputs = {**self._original.outputs, **values}
        with suppress(KeyError):  # Nothing could compute one of them.
            ends, constants = [x for x in subject.outputs if x in written], self._original.constants
            rest = subject.piece(nodes, values, (constants & values.keys()) - {theirs}, ends)
            outputs |= outputs_of(rest)
        pairs = self._outputs.items()
        got, right = (
            {a: x[b] for a, b in pairs if b in x} for x in (outputs, self._original.outputs)
        )
        error = self.trials.budget.distance(got, right, self.graph)
        return error if math.isfinite(error) else 1.0


def extents_of(trials: Trials) -> dict[str, tuple[float, float]]:
    """The range of each of the original's tensors, with headroom."""
    extents: dict[str, tuple[float, float]] = {}
    for at in range(0, len(trials.sets), 1 + len(trials.sets) // _MOST_CALIBRATED):
        if at and trials.clock.has_used(0.2):
            break
        subject = trials.subject(trials.right, at)
        for step in Walk(subject):
            fed = {name: x for name, x in step.values.items() if name in subject.feeds}
            for name, value in (fed | step.written).items():
                if is_float(value) and value.size and np.isfinite(value).all():
                    # A scale that stands in for a Clip must not reach past it.
                    room = 1 if step.node.op_type == "Clip" else _HEADROOM
                    ends = room * float(value.min()), room * float(value.max())
                    known = [*ends, *extents.get(name, ())]
                    extents[name] = min(known), max(known)
    return extents


def _error(got: Value, expected: Value) -> float:
    return math.inf if got is None else furthest(got, expected).error


def _size(piece: Graph) -> int:
    """Four-bit levels take a byte each in memory."""
    return sum(x.nbytes // (2 if "int4" in x.dtype.name else 1) for x in piece.weights.values())
