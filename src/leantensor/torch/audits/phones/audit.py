"""A module on a phone's runtime: as the vendor converts it now, or as a `.pte` file holds it."""

import os
from collections import OrderedDict
from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from leantensor.arrays.torch_internals import pytree
from leantensor.auditor.checks.nodes import survey_nodes
from leantensor.auditor.checks.outputs import run_whole
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Beside,
    Fault,
    Figure,
    Finding,
    Listed,
    Progress,
    Ran,
    Remark,
)
from leantensor.auditor.numerics.deviation import is_float, output_error
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.auditor.time_limit import Helpers, has_deadline
from leantensor.backends.phone import Kernels, Phone
from leantensor.files.destinations import replacing
from leantensor.program.errors import BackendError, ModelError
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Value, Values, copy_value
from leantensor.torch.audits.eager.invocation import Invocation, Modes, Recording
from leantensor.torch.audits.exported.exporter import CalledAsGiven, break_silence
from leantensor.torch.audits.failures import blame_failure
from leantensor.torch.audits.phones.converters import ConversionError, Converted, require_converter
from leantensor.torch.audits.phones.stages import staged
from leantensor.torch.audits.phones.subject import PhoneSubject
from leantensor.torch.audits.sets import ArgumentSets, argument_sets, space_of
from leantensor.torch.audits.values import Arguments, to_array

_FEW_VALUES = 4
_UNCONVERTED = "Write that line with operations that torch.export takes."
_AS_A_FRESH_ONE = (
    "The file shows only its outputs. A fresh conversion of the module gives the same bits, so "
    "the nodes were audited on pieces that were converted in that way."
)
_OUTPUTS_ONLY = (
    "The file shows only its outputs, and a fresh conversion of the module gives others, as it "
    "does for a quantised file. So no node was checked."
)


@dataclass
class PhoneAudit(Audit):
    """What all share. `file` is the one to audit."""

    module: torch.nn.Module
    arguments: Arguments
    inputs: ArgumentSets | None
    backend: str
    file: Path | None = None

    def open(self, stack: ExitStack) -> Heading:
        if not isinstance(self.module, torch.nn.Module):
            raise TypeError(
                f"module is a {type(self.module).__name__}; it must be a torch.nn.Module"
            )
        module, name = getattr(self.module, "_orig_mod", self.module), type(self.module).__name__
        self._example = Invocation(module, self.arguments, Modes.now()._replace(grad=False))
        self._sets = argument_sets(module, self.arguments, self.inputs)
        self._phone, self._checks = stack.enter_context(Phone(self.backend)), self.new_checks()
        self._heading = Heading(
            model=os.fspath(self.file or f"{name}, converted"),
            original=name,
            backend=self._phone.engine.spec,
            backend_version=self._phone.engine.version,
            inputs=self._sets[0][1]().described(module),
            input_sets=[label for label, _ in self._sets],
        )
        return self._heading

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        return self._on(self._checks, self._call(self._sets[at][1]()), progress)

    def space(self) -> Space:
        """A converted model has fixed sizes, so only the values change."""

        def check(checks: Checks, arguments: Arguments, progress: Progress) -> Iterator[Finding]:
            return self._on(checks, self._call(arguments), progress)

        return space_of(self._call(self._sets[0][1]()), check, lambda _: {})

    def cancel(self) -> None:
        break_silence()
        self._phone.engine.discard_worker()

    def _call(self, arguments: Arguments) -> Invocation:
        return replace(self._example, arguments=arguments)

    def _on(self, checks: Checks, call: Invocation, progress: Progress) -> Iterator[Finding]:
        raise NotImplementedError


@dataclass
class ConvertedAudit(PhoneAudit):
    """Its nodes are the module's own operations, so each has its module and its line."""

    kept_at: str | os.PathLike[str] | None = None

    def open(self, stack: ExitStack) -> Heading:
        self._content = self.file.read_bytes() if self.file else None
        if self._content is not None and self._content[4:6] != b"ET":
            raise ModelError(f"{self.file}: it is not an ExecuTorch program")
        heading = super().open(stack)
        require_converter(self._phone.name)
        reached = sum(map(torch.is_tensor, pytree.tree_leaves(tuple(self.arguments))))
        if reached < len(_fed(self._example)):
            raise TypeError(
                "args holds tensors inside an object, which a converter would take for constants; "
                "pass them directly, or in tuples, lists and dicts"
            )
        self._converted: dict[Hashable, Converted] = {}
        self._pieces: OrderedDict[Hashable, Converted] = OrderedDict()
        self._kernels = self._phone.kernels
        if self._content:
            self._kernels = "xnnpack" if b"XnnpackBackend" in self._content else "plain"
            if self._phone.choice and self._kernels != self._phone.kernels:
                raise ValueError(
                    f"backend is {self.backend!r}, but {self.file} itself decides on XNNPACK"
                )
        return heading

    def program(self) -> Program:
        return Program(outputs=tuple(map(TensorSpec, self._example.run())))

    def glance(self, at: int) -> Beside:
        right = (call := self._call(self._sets[at][1]())).run()
        return Beside(
            dict(zip(right, self._shipped(call, len(right), self._kernels), strict=False)),
            right,
            ORIGINAL,
        )

    def _on(self, checks: Checks, call: Invocation, progress: Progress) -> Iterator[Finding]:
        progress("converting the module", 0, 1)
        run = call.record()
        subject = self._subject(run)
        yield Listed(subject.nodes, subject.outputs)
        with Helpers(1, self.cancel) as helpers:
            plain = replace(subject, kernels="plain")
            if not (self._content or self._phone.choice or has_deadline()):
                plain = self._started(plain, call, helpers)
            yield from self._on_both(checks, subject, plain, run, progress)

    def _started(self, plain: PhoneSubject, call: Invocation, helpers: Helpers) -> PhoneSubject:
        """Plain kernels are slow, so they hold the worker while the rest is converted."""
        with suppress(ConversionError), call.state.preserved():
            content = self._fresh(call).content("plain")
            results = helpers.start(self._phone.run, content, copy_value(_fed(call)), "plain")
            count = len(plain.outputs)
            return replace(plain, whole=lambda _: self._outputs(Helpers.wait(results), count))
        return plain

    def _on_both(
        self,
        checks: Checks,
        subject: PhoneSubject,
        plain: PhoneSubject,
        run: Recording,
        progress: Progress,
    ) -> Iterator[Finding]:
        if self._content:
            is_alike = yield from self._beside_a_fresh_one(subject, run)
            if not is_alike:
                return
        elif failure := self._failure(run):
            yield failure
            return
        elif self.kept_at is not None:
            yield Remark(
                f"Nothing was written to {os.fspath(self.kept_at)}, as the conversion fails."
            )
        is_right_without = cache(lambda: not run_whole(plain, survey_nodes(plain)).is_wrong)
        blamed: set[str] = set()
        for finding in self._as_of_the_module(checks.of(subject, None, progress), run):
            blamed.update(finding.culprit.nodes if isinstance(finding, Fault) else ())
            yield staged(finding, is_right_without) if isinstance(finding, Fault) else finding
        if self._content or self._phone.choice:
            return
        progress("running it without XNNPACK", 0, 1)
        for x in () if is_right_without() else checks.of(plain, None, progress):
            if isinstance(x, Fault) and blamed.isdisjoint(x.culprit.nodes):
                x = staged(x, is_right_without)
                yield replace(
                    x, culprit=replace(x.culprit, message=f"without XNNPACK, {x.culprit.message}")
                )
            elif isinstance(x, Remark) and x.allows == "unexplained" and not blamed:
                yield x._replace(text=f"Without XNNPACK: {x.text}")

    def _subject(self, run: Recording) -> PhoneSubject:
        eager = run.subject(is_exact=True, is_pruned=True)
        return PhoneSubject(
            eager.program,
            eager.given,
            eager.constants,
            True,
            phone=self._phone,
            kernels=self._kernels,
            whole=partial(self._shipped, run.invocation, len(run.results)),
            kept=self._pieces,
        )

    def _fresh(self, call: Invocation) -> Converted:
        """Numbers among the arguments are baked in, as sizes are."""
        if (key := str(call.arguments.described(call.target))) not in self._converted:
            # Each its own, since one tensor may be given twice.
            apart = pytree.tree_map_only(torch.Tensor, _plain_copy, tuple(call.arguments))
            module = CalledAsGiven(call.target, Arguments(*apart))
            self._converted = {key: Converted(self._phone, module, module.tensors)}
        return self._converted[key]

    def _shipped(self, call: Invocation, count: int, kernels: Kernels) -> list[Value]:
        if self._content and kernels == self._kernels:
            results = list(self._phone.run(self._content, _fed(call), kernels))
        else:
            with call.state.preserved():
                results = self._fresh(call).run(_fed(call), kernels)
        return self._outputs(results, count)

    def _outputs(self, results: list[Value], count: int) -> list[Value]:
        """ExecuTorch gives the inputs that were changed in place before the `count` outputs."""
        return results[-count:] if self._phone.name == "executorch" else results

    def _failure(self, run: Recording) -> Fault | None:
        """Of `torch.export`. An operation that only the vendor refuses shows among the pieces."""
        state, fresh = run.invocation.state, self._fresh(run.invocation)
        try:
            with state.preserved():
                try:
                    content = fresh.content(self._kernels)
                except ConversionError:
                    fresh.exported()
                    return None
        except ConversionError as error:
            fault = blame_failure(error, "export", "torch.export", run.tape, state.locator)
            return replace(
                fault, culprit=replace(fault.culprit, stage="converter", advice=_UNCONVERTED)
            )
        if self.kept_at is not None:
            with replacing(self.kept_at) as file:
                file.write(content)
            self.kept_at = None
        return None

    def _beside_a_fresh_one(
        self, subject: PhoneSubject, run: Recording
    ) -> Generator[Finding, None, bool]:
        """Its runtime shows no inner tensor. The pieces stand for a file that is just like them."""
        try:
            (got,) = subject.run()
        except BackendError as error:
            raise ModelError(
                f"{self.file} does not run on the module's arguments: {error}"
            ) from None
        with suppress(BackendError), run.invocation.state.preserved():
            fresh = self._fresh(run.invocation).run(_fed(run.invocation), self._kernels)
            pairs = zip(got.values(), fresh[-len(got) :], strict=False)
            # A few labels would be the same for many other files too.
            is_telling = any(is_float(x) and len(np.unique(x)) > _FEW_VALUES for x in got.values())
            is_same = self._content == self._fresh(run.invocation).content(self._kernels)
            if is_same or (is_telling and all(np.array_equal(*x, True) for x in pairs)):
                yield Remark(_AS_A_FRESH_ONE)
                return True
        self._heading.evidence = "outputs"
        yield from self._as_of_the_module([Ran(got)], run)
        weights = sum(subject.given[x].nbytes for x in subject.constants)
        if (
            len(self._content or "") >= 0.75 * weights
            and run_whole(subject, survey_nodes(subject)).is_wrong
        ):
            yield Remark(
                "Its outputs are not the module's. Does it hold the same weights?", "unexplained"
            )
        yield Remark(_OUTPUTS_ONLY, "incomplete")
        return False

    @staticmethod
    def _as_of_the_module(findings: Iterable[Finding], run: Recording) -> Iterator[Finding]:
        for finding in findings:
            yield finding
            if isinstance(finding, Ran):
                right: Values = {x: run.results[x] for x in finding.outputs}
                yield Beside(finding.outputs, right, ORIGINAL)
                for name, x in right.items():
                    yield Figure(
                        "error_to_original", name, output_error(finding.outputs, {name: x})
                    )


def _plain_copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _fed(call: Invocation) -> list[Value]:
    return [np.asarray(to_array(x), order="C") for x in call.named().values() if torch.is_tensor(x)]
