"""A module as the original of its export: which of its lines a break comes from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from leantensor.auditor.align.alignment import Alignment
from leantensor.auditor.align.breaks import Break
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.findings import Fault, culprit_of
from leantensor.auditor.report.data import Culprit
from leantensor.formats.onnx.reproducers import typed_model
from leantensor.formats.onnx.subject import OnnxEvidence
from leantensor.program.nodes import Place, Program
from leantensor.torch.audits.eager.invocation import Recording
from leantensor.torch.audits.eager.tape import Escape
from leantensor.torch.audits.reproducers import (
    Script,
    as_function,
    copied,
    piece_of_original,
    saved,
)

_BAKED = "Python reads a tensor's value here, and a tracer keeps what it first saw"


@dataclass(kw_only=True)
class ExportedModule(Counterpart):
    run: Recording
    blamed: set[object] = field(default_factory=set)  # places and nodes, on any set of inputs
    kind: str = "export"

    def fault(self, found: Break) -> Fault | None:
        culprit, place = found.culprit(self.kind), self._place(found)
        if any(x.payload.call and x.payload.call.written for x in found.theirs):
            culprit = replace(
                culprit, message=culprit.message.replace("it lacks", "it lacks the in-place change")
            )
        is_open = culprit.cause in ("code", "cannot_run") or culprit.cause.startswith("weight")
        if is_open and (escape := self._escape(found)):
            place = escape.place
            culprit = replace(culprit, cause="baked_value", message=f"{_BAKED}: {culprit.message}")
        return (
            Fault(self._placed(culprit, place), _script(found))
            if self._is_news(culprit, place)
            else None
        )

    def remaining(self, found: Alignment) -> Iterator[Fault]:
        """Layers in training mode that no break has shown, because the graph trains along."""
        for node in (x for x in self.subject.nodes if x.payload.operator.attributes):
            text = f"{node.op_type} is in training mode"
            fields = {"shapes": "", "error": math.inf, "message": text}
            culprit = culprit_of([node], self.kind, "training_mode", **fields)
            if self._is_news(culprit, node.place):
                yield Fault(self._placed(culprit, node.place), None, is_ours=False)

    def _is_news(self, culprit: Culprit, place: Place) -> bool:
        """One line may break at several nodes, and on several sets of inputs."""
        marks = {place, culprit.nodes[0]}
        if is_news := self.blamed.isdisjoint(marks):
            self.blamed |= marks
        return is_news

    @staticmethod
    def _placed(culprit: Culprit, place: Place) -> Culprit:
        module, source = place
        return replace(
            culprit, module=module, source=source, original_module=module, original_source=source
        )

    def _place(self, found: Break) -> Place:
        """Nodes that stand for nothing in the module may still have the exporter's label."""
        place, labels = (
            found.their_place,
            [x.place for x in found.pair.region.nodes if x.place.module],
        )
        if found.theirs or found.stands_for or not labels:
            return place if place.module is not None else Place("")
        paths = (
            x
            for x in self.run.invocation.state.modules
            if f".{x}".endswith(f".{labels[-1].module}")
        )
        return labels[-1]._replace(module=next(paths, labels[-1].module))

    def _escape(self, found: Break) -> Escape | None:
        """One whose value these operations use, or that comes after all that has a partner."""
        original, theirs = found.cursor.original, found.theirs
        program = original.program
        end = (
            program.positions[theirs[-1]]
            if theirs
            else program.position_of(original.base(found.pair.theirs))
        )
        if not theirs:
            needed = (program.positions[x] for x in program.upstream(program.output_names))
            end = next((at for at in needed if at > end), len(program.nodes))
        paired = (at for at in map(program.position_of, found.known) if 0 <= at < end)
        start = max((at for at in paired if program.nodes[at] not in original.idle), default=-1)
        calls = filter(None, (x.payload.call for x in theirs))
        numbers = [x for call in calls for x in call.arguments if type(x) in (int, float)]
        for escape in (x for x in reversed(escapes_of(self.run)) if x.position <= end):
            module = theirs[-1].place.module if theirs else escape.place.module
            is_inside = f"{module}.".startswith(f"{escape.place.module}.".lstrip("."))
            is_used = type(escape.value) is not bool and escape.value in numbers
            if (is_inside and escape.position > start) or (
                is_used and module == escape.place.module
            ):
                return escape
        return None


def escapes_of(run: Recording) -> list[Escape]:
    """Those that depend on an input."""
    program, inputs = Program(tuple(run.tape.nodes)), set(run.tape.inputs.values())
    varying = inputs | program.downstream(
        {x.name for name in inputs for x in program.readers[name]}
    )
    return [x for x in run.tape.escapes if not varying.isdisjoint(x.reads)]


def _script(found: Break) -> Script:
    got, onnx, theirs = found.pair.got, found.evidence(), piece_of_original(found)

    def files() -> dict[str, bytes]:
        model, feeds = {}, {}
        if isinstance(onnx, OnnxEvidence):
            model["model.onnx"] = typed_model(onnx).SerializeToString()
            feeds = {n: copied(x) for n, x in onnx.feeds.items()}
        result = None if got is None else copied(got)
        return model | {"exported.pt": saved({"feeds": feeds, "result": result})}

    return Script(
        onnx.expected,
        onnx.got,
        "export.py.jinja",
        lambda: {"inputs": as_function(theirs)},
        {},
        files,
    )
