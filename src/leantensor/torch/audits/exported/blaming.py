"""Say which of the module's operations the graph gets wrong, and at which line."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import fx

from leantensor.auditor.findings import Fault, culprit_of
from leantensor.auditor.numerics.deviation import Deviation, cast_like, furthest, is_float
from leantensor.auditor.numerics.envelope import THOROUGH
from leantensor.auditor.report.data import Culprit
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.reproducers import typed_model
from leantensor.auditor.subject import Subject, describe_shapes
from leantensor.auditor.walk import Walk, outputs_of, upstream
from leantensor.formats.onnx.places import Origins
from leantensor.program.nodes import Node, Place
from leantensor.program.values import Value
from leantensor.torch.audits.eager.tape import Escape, Operation
from leantensor.torch.audits.exported.matching import Cursor, Swap, is_explained
from leantensor.torch.audits.exported.module_run import ModuleRun, does_work
from leantensor.torch.audits.reproducers import Script, TorchEvidence, saved
from leantensor.torch.audits.values import to_tensor

_MOST_NAMED = 4
_TRAINING = "is in training mode; call eval() on the module before exporting it"
_CPU = torch.device("cpu")


class Break:
    """A region of the graph, beside the module's operations that it should have computed."""

    def __init__(self, cursor: Cursor, swap: Swap) -> None:
        self._cursor, self._swap, self._run = cursor, swap, cursor.run
        self._nodes = [] if swap.name in cursor.meanings else cursor.region(swap.name)
        self._got, self._expected = (
            cursor.live.get(swap.name),
            cursor.run.original.value(swap.theirs),
        )
        self.operations = self._skipped()
        self._piece = cursor.piece(self._nodes, swap.name) if self._nodes else None
        steps = list(Walk(self._piece)) if self._piece else []
        self._is_random = any(x.is_random for x in steps)
        self._failed = next((x for x in steps if x.results is None), None)

    def doubt(self) -> str | None:
        """Why the two cannot be compared."""
        if self._failed and not self._failed.operator:
            return f"nothing can compute {self._failed.node.name!r}"
        is_random = self._is_random and any(x.is_random for x in self.operations)
        return "both are random" if is_random and not self._training() else None

    def is_rounding(self) -> bool:
        cursor, (_, name, theirs, _), got = self._cursor, self._swap, self._got
        if got is None or self._is_random or any(x.is_random for x in self.operations):
            return False
        if cursor.agrees(name, got, theirs, THOROUGH * bool(self._nodes)):
            return True
        if furthest(got, self._expected).mismatch:
            return False
        # The module's own rounding counts too.
        if self.operations:
            nodes = [x.node for x in self.operations]
            values = {x: self._run.original.value(x) for node in nodes for x in node.reads}
            piece = replace(self._run.subject.piece(nodes, values, (), [theirs]), is_exact=True)
            exact = outputs_of(piece)
            if exact and is_explained(piece, {theirs: got}, exact):
                return True
        # A tensor may have been matched too early, as before adding a small bias.
        early = {x for node in self._nodes for x in node.reads if cursor.meanings.get(x) == theirs}
        if not (early - cursor.graph.given.keys() and is_float(got)):
            return False
        known = cursor.meanings.keys() - (early - cursor.graph.given.keys())
        longer = cursor.piece(upstream(cursor.graph.nodes, [name], known), name)
        again = outputs_of(longer)
        return bool(again) and is_explained(longer, {name: self._expected}, again)

    def fault(self) -> Fault:
        cursor, name = self._cursor, self._swap.name
        deviation = Deviation(math.inf, mismatch="cannot run")
        if self._got is not None:
            deviation = furthest(self._got, self._expected)
        place, text = self._explain(deviation)
        nodes = self._blamed_nodes()
        entries = {} if self._piece is None else self._piece.given
        fed = {n: x for n, x in entries.items() if n not in cursor.constants}
        fields = {
            "shapes": describe_shapes(fed, {name: self._expected}),
            "error": deviation.error,
            "message": text,
            "reference_source": "torch",
            "span": [x.name for x in self._nodes],
            "module": place.module,
            "source": place.source,
        }
        culprit = culprit_of(nodes, "export", **fields)
        if not nodes:
            culprit = replace(culprit, nodes=[name], op_types=["output"])
        return Fault(culprit, self._evidence())

    def _skipped(self) -> list[Operation]:
        run, theirs = self._run, self._swap.theirs
        known = set(self._cursor.meanings.values())
        if not known.isdisjoint([theirs, *run.twins(theirs)]) and not self._is_overwritten():
            return []
        # An exporter computes equal values once, and drops copies.
        found = run.behind(theirs, known)
        results = (x for operation in found for x in operation.node.writes if x != theirs)
        return run.behind(theirs, known | {x for x in results if known & set(run.twins(x))})

    def _is_overwritten(self) -> bool:
        """Whether the module's value only happens to equal one that was matched elsewhere."""
        meanings = self._cursor.meanings
        reads = {self._swap.name, *(x for node in self._nodes for x in node.reads)}
        return {meanings.get(x) for x in reads}.isdisjoint(self._run.twins(self._swap.theirs))

    def _working(self) -> list[Operation]:
        """The last one leads. Constants are folded away unmatched, so they are the least likely."""
        real = [x for x in self.operations if x.call]
        working = [x for x in real if does_work(x)]
        varying = [x for x in working if not self._run.varying.isdisjoint(x.node.writes)]
        return varying or working or real

    def _training(self) -> Operation | None:
        return next((x for x in self.operations if x.left_training), None)

    def _explain(self, deviation: Deviation) -> tuple[Place, str]:
        if training := self._training():
            return training.place, f"{training.node.op_type} {_TRAINING}"
        working, outcome = self._working(), deviation.describe()
        if self._failed:
            outcome = f"fails at {self._failed.node.name!r}: {self._failed.doubt}"
        types = list(dict.fromkeys(x.node.op_type for x in working))
        named = ", ".join(types[-_MOST_NAMED:]) + " and more" * (len(types) > _MOST_NAMED)
        place = working[-1].place if working else self._place_of_extra()
        if self._is_random:
            text = "the graph is random here and the module is not, as if exported in training mode"
        elif any(
            x.name == "training_mode" and x.i for y in self._nodes for x in y.payload.attribute
        ):
            text = f"the graph was exported in training mode, and in place of {named} it {outcome}"
        elif any(x.is_random for x in working):
            text = f"{named} is random, but the graph has fixed its values"
        elif not working:
            text = f"the graph does something here that the module does not, and {outcome}"
        elif not self._nodes:
            changes = any(x.call and x.call.written for x in working)
            text = f"the graph lacks {'the in-place change ' * changes}{named}, and {outcome}"
        else:
            text = f"in place of {named}, the graph {outcome}"
        if escape := self._escape(working):
            baked = "Python reads a tensor's value here, and a tracer keeps what it first saw"
            return escape.place, f"{baked}: {text}"
        return place, text

    def _place_of_extra(self) -> Place:
        """Of nodes that stand for an operation that changes nothing, or for none."""
        idle = list(filter(None, map(self._run.writer, self._run.twins(self._swap.theirs))))
        for node in reversed(self._nodes):
            for operation in (x for x in idle[1:] if node.op_type.lower() in x.node.name):
                return operation.place
        origins = Origins(self._nodes)
        labels = [Place(*origins.of(x.name)) for x in reversed(self._nodes)]
        for label in (x for x in labels if x.module):
            paths = (x for x, _ in self._run.module.named_modules())
            module = next((x for x in paths if f".{x}".endswith(f".{label.module}")), label.module)
            return label._replace(module=module)
        return idle[-1].place if idle else Place("")

    def _escape(self, working: Sequence[Operation]) -> Escape | None:
        """One whose value these operations use, or that comes after all that was matched."""
        run, claimed = self._run, set(self._cursor.meanings.values())
        end = run.positions.get(
            (working[-1].node.writes if working else [self._swap.theirs])[0], -1
        )
        if not working:
            needed = set(upstream(run.subject.nodes, run.outputs.values()))
            later = (at for at, x in enumerate(run.operations) if at > end and x.node in needed)
            end = next(later, len(run.operations))
        matched = (run.positions[x] for x in claimed if x in run.positions)
        start = max((x for x in matched if x < end and does_work(run.operations[x])), default=-1)
        numbers = [
            x for y in working if y.call for x in y.call.arguments if type(x) in (int, float)
        ]
        for escape in (x for x in reversed(run.escapes) if x.position <= end):
            module = working[-1].place.module if working else escape.place.module
            is_inside = f"{module}.".startswith(f"{escape.place.module}.".lstrip("."))
            is_used = type(escape.value) is not bool and escape.value in numbers
            if (is_inside and escape.position > start) or (
                is_used and module == escape.place.module
            ):
                return escape
        return None

    def _blamed_nodes(self) -> list[Node]:
        cursor = self._cursor
        varying = [x for x in self._nodes if cursor.constants.isdisjoint(x.writes)]
        working = sorted(varying, key=lambda x: not cursor.is_arithmetic(x))
        readers = [x for x in cursor.graph.nodes[cursor.position :] if self._swap.name in x.reads]
        return [self._failed.node] if self._failed else working or self._nodes or readers[:1]

    def _evidence(self) -> Evidence:
        name, piece, got = self._swap.name, self._piece, self._got
        onnx = piece.evidence({name: self._expected}, None) if piece else None

        def files() -> dict[str, bytes]:
            feeds = {n: _copied(x) for n, x in (onnx.feeds if onnx else {}).items()}
            model = {"model.onnx": typed_model(onnx).SerializeToString()} if onnx else {}
            result = None if got is None else _copied(got)
            return model | {"exported.pt": saved({"feeds": feeds, "result": result})}

        script = None
        with suppress(LookupError):
            graph, inputs = _as_graph(self._run, self.operations, self._swap.theirs)
            script = Script("export.py.jinja", graph, inputs, {}, files)
        actual = None if got is None else {name: cast_like(got, self._expected)}
        return TorchEvidence.of({name: self._expected}, actual, script)


def _copied(value: Value) -> torch.Tensor:
    return to_tensor(value, _CPU).clone()


def _as_graph(
    run: ModuleRun, operations: Sequence[Operation], result: str
) -> tuple[fx.Graph, list[torch.Tensor]]:
    """As the module called them, so that a change in place reaches the same views."""
    graph, nodes, inputs = fx.Graph(), dict[str, fx.Node](), list[torch.Tensor]()

    def node_for(name: str) -> fx.Node:
        if name not in nodes:
            with graph.inserting_before():
                nodes[name] = graph.placeholder(f"input_{len(inputs)}")
            inputs.insert(0, _copied(run.original.value(name)))
        return nodes[name]

    for operation in operations:
        reads, writes = [node_for(x) for x in operation.node.inputs], operation.node.writes
        made = operation.as_fx(graph, reads)
        nodes.update(zip(writes, made, strict=False))
    graph.output(node_for(result))
    return graph, inputs


def left_training(run: ModuleRun, blamed: Sequence[Operation]) -> Iterator[Fault]:
    """Those that no break has shown, because the graph trains along."""
    places = {x.place for x in blamed}
    for operation in (x for x in run.operations if x.left_training):
        if operation.place not in places:
            places.add(operation.place)
            node, place = operation.node, operation.place
            culprit = Culprit(
                nodes=[node.name],
                kind="export",
                op_types=[node.op_type],
                shapes="",
                error=math.inf,
                message=f"{node.op_type} {_TRAINING}",
                module=place.module,
                source=place.source,
            )
            yield Fault(culprit, None)


def place_of_node(name: str, graph: Subject, cursor: Cursor) -> Place | None:
    """That of the module's operation whose result the node leads to."""
    reached: set[str] = set()
    for node in graph.nodes:
        if node.name == name or not reached.isdisjoint(node.reads):
            reached.update(node.writes)
            for result in (x for x in node.writes if x in cursor.meanings):
                writer = cursor.run.writer(cursor.meanings[result])
                return writer.place if writer and writer.call else None
    return None
