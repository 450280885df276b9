"""A `.tflite` file held to its kernels, and to the module that it was converted from."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from leantensor.auditor.align.breaks import Break
from leantensor.auditor.align.ends import pair_inputs, pair_outputs
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Heading
from leantensor.auditor.findings import Beside, Checked, Fault, Finding, Progress
from leantensor.auditor.numerics.deviation import cast_like, furthest
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.auditor.walk import outputs_of
from leantensor.formats.tflite.file import TfliteFile
from leantensor.formats.tflite.runs import TfliteRuns
from leantensor.formats.tflite.subject import LiteRtOperator
from leantensor.program.errors import BackendError, ModelError
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Values, format_shape
from leantensor.torch.audits.eager.invocation import Invocation
from leantensor.torch.audits.exported.blame import ExportedModule
from leantensor.torch.audits.phones.audit import PhoneAudit
from leantensor.torch.audits.phones.stages import with_stage
from leantensor.torch.audits.phones.subject import script_of
from leantensor.torch.audits.reproducers import piece_of_original
from leantensor.torch.audits.values import to_array


@dataclass
class TfliteAudit(PhoneAudit):
    def open(self, stack: ExitStack) -> Heading:
        assert self.file
        file, heading = TfliteFile(self.file), super().open(stack)
        self._runs, self._blamed = TfliteRuns(file, self._phone), set[object]()
        for _, load in self._sets:
            self._feeds(self._call(load()))
        heading.evidence, heading.reference = "taps", "LiteRT's plain kernels"
        return heading

    def program(self) -> Program:
        return self._runs.program

    def glance(self, at: int) -> Beside:
        call = self._call(self._sets[at][1]())
        got, right = self._runs.outputs(self._feeds(call)[0]), call.run()
        pairs = pair_outputs(list(got), list(right), lambda: (got, right), has_names=False)
        return Beside(got, {a: right[b] for a, b in pairs.items()}, ORIGINAL)

    def _on(self, checks: Checks, call: Invocation, progress: Progress) -> Iterator[Finding]:
        progress("refereeing the operators", 0, 1)
        (feeds, paths), run = self._feeds(call), call.record()
        try:
            refereed = list(self._runs.refereed(feeds, self._phone.kernels))
        except BackendError as error:
            raise ModelError(f"{self.file} does not run: {error}") from None
        again = (
            self._runs.refereed(feeds, "plain")
            if any(isinstance(x, Fault) for x in refereed)
            else ()
        )
        without = {x.culprit.nodes[0] for x in again if isinstance(x, Fault)}
        for x in refereed:
            if isinstance(x, Fault):
                yield with_stage(x, "kernel" if x.culprit.nodes[0] in without else "delegate")
            elif isinstance(x, Checked) and x.result.status != "ok":
                yield x  # To be right, it must match the module too.
        inputs = {name: run.tape.inputs[x] for name, x in paths.items() if x in run.tape.inputs}
        blamed = self._blamed if checks is self._checks else set(self._blamed)
        original = _ConvertedModule(run.subject(), inputs, run=run, blamed=blamed)
        yield from checks.of(self._runs.subject(feeds), original, progress)

    def _feeds(self, call: Invocation) -> tuple[Values, dict[str, str]]:
        arrays = {path: to_array(x) for path, x in call.named().items() if torch.is_tensor(x)}
        ours, theirs = (
            self.program().inputs,
            [TensorSpec(n, x.dtype, x.shape) for n, x in arrays.items()],
        )
        paths = pair_inputs(ours, theirs)
        for spec in ours:
            x, sizes = arrays.get(paths.get(spec.name, "")), spec.shape or ()
            if x is None or any(a not in (None, b) for a, b in zip(sizes, x.shape, strict=True)):
                raise ValueError(
                    f"the file's input {spec.name!r} ({spec.dtype} {format_shape(sizes)}) fits "
                    f"no argument of the module: {call.arguments.described(call.target)}"
                )
        return {x.name: arrays[paths[x.name]].astype(x.dtype) for x in ours}, paths


class _ConvertedModule(ExportedModule):
    def fault(self, found: Break) -> Fault | None:
        if not (fault := super().fault(found)) or fault.culprit.cause not in ("code", "not_finite"):
            return fault and replace(fault, evidence=found.evidence())
        seen = found.evidence()
        script = script_of(piece_of_original(found), seen.expected, seen.got, "litert", "plain")
        return with_stage(
            replace(fault, evidence=script),
            "kernel" if _is_right_by_the_book(found) else "converter",
        )


def _is_right_by_the_book(found: Break) -> bool:
    """Whether LiteRT's slow reference kernels give what the module does."""
    operators = [
        x.payload for x in found.pair.region.nodes if isinstance(x.payload, LiteRtOperator)
    ]
    try:
        for x in operators:
            x.kernels = "reference"
        got = outputs_of(found.piece).get(found.pair.name) if operators else None
    finally:
        for x in operators:
            x.kernels = "plain"
    return (
        got is not None
        and furthest(cast_like(got, found.expected), found.expected).error
        < found.pair.deviation.error / 100
    )
