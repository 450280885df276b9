"""`torch.compile` held to the eager code: the whole, groups of nodes, and each node."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from leantensor.auditor.checks.outputs import describe_far_off, far_off
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Beside,
    Fault,
    Finding,
    Listed,
    Progress,
    Ran,
    Remark,
    culprit_of,
)
from leantensor.auditor.numerics.envelope import Outcome
from leantensor.auditor.report.data import OutputResult
from leantensor.auditor.report.phrases import REFERENCE
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Values
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.calls import given_calls, stay_as_near, with_usual_calls
from leantensor.torch.audits.compiled.compiler import DYNAMO, Captured, Compiler, compiling_afresh
from leantensor.torch.audits.compiled.dynamo import blame_dynamo
from leantensor.torch.audits.compiled.search import GraphCall
from leantensor.torch.audits.compiled.stale import blame_earlier_call
from leantensor.torch.audits.compiled.yardstick import Yardstick, wrong_ones
from leantensor.torch.audits.eager.invocation import Invocation, Modes, Observed, of_call, stem_of
from leantensor.torch.audits.failures import blame_failure, explain
from leantensor.torch.audits.sets import ArgumentSets, argument_sets, space_of
from leantensor.torch.audits.values import Arguments, to_array

_UNEXPLAINED = "The compiled results are wrong, but each graph is right when compiled on its own."


@dataclass
class CompileAudit(Audit):
    target: Callable[..., Any]
    arguments: Arguments
    inputs: ArgumentSets | None
    backward: bool
    options: dict[str, Any]
    calls: Sequence[Any] | None = None

    def open(self, stack: ExitStack) -> Heading:
        target = getattr(self.target, "_orig_mod", self.target)
        if not isinstance(target, torch.nn.Module):
            target = getattr(target, "_torchdynamo_orig_callable", target)
        modes = Modes.now()._replace(grad=True, inference=False) if self.backward else Modes.now()
        self._example = Invocation(target, self.arguments, modes, self.backward, with_state=True)
        self._compiler = Compiler(self.options, self.backward)
        self._later = given_calls(self.calls, self.arguments)
        self._sets = argument_sets(target, self.arguments, self.inputs)
        return Heading(
            model=getattr(target, "__name__", type(target).__name__),
            original=None,
            backend=f"torch.compile ({self._compiler.name})",
            backend_version=str(torch.__version__),
            inputs=self._sets[0][1]().described(target),
            input_sets=[label for label, _ in self._sets],
        )

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        arguments = self._sets[at][1]()
        invocation = replace(self._example, arguments=arguments, later=self._later or ())
        return _Compilation(invocation, self._compiler, progress).findings(self._later is None)

    def space(self) -> Space:
        def check(_: object, arguments: Arguments, progress: Progress) -> Iterator[Finding]:
            invocation = replace(self._example, arguments=arguments)
            return _Compilation(invocation, self._compiler, progress).findings(False)

        return space_of(replace(self._example, arguments=self._sets[0][1]()), check)

    def program(self) -> Program:
        return Program(outputs=tuple(map(TensorSpec, self._example.run())))


class _Compilation:
    def __init__(self, invocation: Invocation, compiler: Compiler, progress: Progress) -> None:
        self._invocation, self._compiler, self._progress = invocation, compiler, progress
        self._locator, self._yardstick = invocation.state.locator, Yardstick(invocation)
        self._graphs: list[Captured] = []

    def findings(self, adds_calls: bool) -> Iterator[Finding]:
        yield Listed((), names := [x for x in self._yardstick.eager if x.startswith("output")])
        self._progress("compiling", 0, 1)
        got = self._run_several_times() if adds_calls else self._run(self._compiler)
        yardstick = self._yardstick
        if isinstance(got, Exception):
            yield from (
                OutputResult(name=x, status="unchecked", reason=explain(got)) for x in names
            )
            yield from (found := list(self._search(True, has_failed=True, is_shared=False)))
            if not any(isinstance(x, Fault) for x in found):
                yield blame_failure(got, "compile", "compiling", yardstick.tape, self._locator)
            return
        yield Ran(got)
        yield Beside(got, {x: yardstick.eager[x] for x in names}, REFERENCE)
        outcomes = yardstick.judge(got)
        wrong = wrong_ones(outcomes)
        if wrong and not self._is_repeatable():
            reason = "two eager runs differ, so it depends on state that the audit cannot restore"
            outcomes |= {x: outcomes[x]._replace(status="unchecked", reason=reason) for x in wrong}
            wrong = {}
        yield from self._describe(got, outcomes)
        is_explained = not wrong
        for finding in self._search(bool(wrong), False, bool(yardstick.wrongly_shared(got))):
            is_explained |= isinstance(finding, Fault)
            yield finding
        for name in list(wrong)[:1] if not is_explained else ():
            text = f"{name} {wrong[name].describe()}"
            is_later = name != stem_of(name)
            stale = is_later and blame_earlier_call(self._invocation, self._compiler, text)
            yield stale or self._blame_sharing(got) or Remark(_UNEXPLAINED, "unexplained")

    def _blame_sharing(self, got: Observed) -> Fault | None:
        """No piece shows it where a result has the memory of an earlier call's."""
        for name, outcome in sorted(self._yardstick.wrongly_shared(got).items()):
            nodes = [x for x in self._yardstick.subject.program.upstream([name]) if x.op_type]
            for node in nodes[-1:]:
                text = f"{name} {outcome.deviation.describe()}"
                fields = {"shapes": "", "error": math.inf, "message": text}
                return Fault(culprit_of([node], "compile", "shared_memory", **fields), None)
        return None

    def _run_several_times(self) -> Observed | Exception:
        """The later calls are audited only if they are further from eager than the first."""
        single, first = self._invocation, self._yardstick.eager
        if any(x.payload.operator.random for x in self._yardstick.tape.nodes):
            return self._run(self._compiler)
        self._invocation, eager = with_usual_calls(single)
        got = self._run(self._compiler)
        if isinstance(got, Observed) and self._invocation.later:
            outcomes = self._yardstick.judge(got)
            if wrong_ones(outcomes) or stay_as_near(got, eager, first, len(self._invocation.later)):
                self._invocation, self._graphs = single, self._first_graphs
                for name in eager.keys() - first.keys():
                    got.pop(name, None)
                return got
        self._yardstick = Yardstick(self._invocation)
        return got

    def _run(self, compiler: Compiler) -> Observed | Exception:
        self._graphs, self._first_graphs = [], list[Captured]()

        def call(*args: Any, **kwargs: Any) -> Any:
            result = compiled(*args, **kwargs)
            if not self._first_graphs:
                self._first_graphs = [replace(x, calls=list(x.calls)) for x in self._graphs]
            return result

        try:
            with compiling_afresh():
                compiled = compiler.compile(self._invocation.target, self._graphs, self._locator)
                return self._invocation.run(call)
        except Exception as error:  # the same code has just run eagerly
            return error

    def _search(self, is_wrong: bool, has_failed: bool, is_shared: bool) -> Iterator[Finding]:
        stages, yardstick = self._compiler.stages(), self._yardstick
        dynamo = stages.pop(DYNAMO)
        traced = self._run(dynamo) if is_wrong else Observed()
        if isinstance(traced, Exception):
            yield blame_failure(
                traced, "compile", f"tracing by {DYNAMO}", yardstick.tape, self._locator
            )
            return
        if is_wrong and (wrong := wrong_ones(yardstick.judge(traced))):
            yield blame_dynamo(yardstick.run, dynamo, wrong, self._progress)
            is_wrong = False
        options = (
            stages or {DYNAMO: dynamo},
            self._progress,
            bool(self._invocation.backward),
            has_failed,
            is_shared,
        )
        calls = [
            GraphCall(graph, at, graphs.nodes_of(graph, at, self._locator), *options)
            for graph in self._graphs
            for at in range(len(graph.calls))
        ]
        yield from (Listed(x.nodes) for x in calls)
        has_draws = any(x.payload.operator.random for x in yardstick.tape.nodes)
        is_single = len(calls) == 1 and not self._invocation.later
        for call in calls:
            yield from call.unchecked() if has_draws else ()
            if is_wrong or has_draws:
                yield from call.groups(call.nodes, False, is_wrong and is_single and not has_draws)
        for call in calls if not has_failed else ():
            yield from call.each_node()

    def _is_repeatable(self) -> bool:
        with torch.compiler.set_stance("force_eager"):
            return not wrong_ones(self._yardstick.judge(self._invocation.run()))

    def _describe(self, got: Values, outcomes: dict[str, Outcome]) -> Iterator[Finding]:
        invocation, yardstick = self._invocation, self._yardstick
        calls = enumerate((invocation.arguments, *invocation.later))
        before = {of_call(at, n): x for at, each in calls for n, x in invocation.held(each).items()}
        for name, (status, deviation, reason, *_) in outcomes.items():
            if status == "matches" and name in before and _is_same(got[name], before[name]):
                continue
            reason = deviation.describe() if status == "differs" else reason
            error = None if status == "unchecked" else deviation.error
            yield OutputResult(name=name, status=status, error=error, reason=reason)
        accounted = {name: x for name, x in outcomes.items() if x.account}
        yield from describe_far_off(yardstick.subject, far_off(accounted), set())
        for node, deviation in yardstick.inexact[:1]:
            yield Remark(
                f"Eager PyTorch itself parts from float64 at {node.op_type} "
                f"({node.place.source}), which {deviation.describe()}."
            )
        if not self._graphs:
            yield Remark("Dynamo captured no graph, so nothing was compiled.", "vacuous")
        if invocation.backward and not any(x.startswith("gradient") for x in outcomes):
            yield Remark("No output depends on anything that has a gradient.", "incomplete")


def _is_same(array: Any, tensor: Any) -> bool:
    return torch.is_tensor(tensor) and np.array_equal(array, to_array(tensor))
