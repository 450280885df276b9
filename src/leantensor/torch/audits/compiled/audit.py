"""The course of `audit_compile`: one compilation of the whole, and a search only if it is wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from leantensor.auditor.checks.outputs import Trial, describe_far_off
from leantensor.auditor.findings import Checked, Fault, Finding, Progress, Remark
from leantensor.auditor.numerics.envelope import Outcome
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import NodeResult, OutputResult
from leantensor.auditor.verdict import decide
from leantensor.program.values import Values
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import DYNAMO, Captured, Compiler, compiling_afresh
from leantensor.torch.audits.compiled.judging import Standard, wrong_ones
from leantensor.torch.audits.compiled.running import Modes, Program
from leantensor.torch.audits.compiled.search import GraphSearch
from leantensor.torch.audits.compiled.tracing import blame_tracing
from leantensor.torch.audits.failures import blame_failure, explain
from leantensor.torch.audits.values import Arguments, to_array

_UNEXPLAINED = "The compiled results are wrong, but each graph is right when compiled on its own."


def run_compile_audit(
    target: Callable[..., Any],
    arguments: Arguments,
    backward: bool,
    options: dict[str, Any],
    progress: Progress,
) -> AuditReport:
    target = getattr(target, "_orig_mod", target)
    if not isinstance(target, torch.nn.Module):
        target = getattr(target, "_torchdynamo_orig_callable", target)
    modes = Modes.now()._replace(grad=True, inference=False) if backward else Modes.now()
    audit = _Audit(Program(target, arguments, modes, backward), Compiler(options), progress)
    findings = list(audit.findings())
    nodes = [node for graph in audit.graphs for node in graphs.as_nodes(graph)]
    return decide(
        findings,
        nodes,
        model=getattr(target, "__name__", type(target).__name__),
        original=None,
        backend=f"torch.compile ({audit.compiler.name})",
        backend_version=str(torch.__version__),
        reference="exact",
        inputs=arguments.described(target),
        generated_inputs=False,
        seed=0,
        input_sets=["given"],
    )


class _Audit:
    def __init__(self, program: Program, compiler: Compiler, progress: Progress) -> None:
        self._program, self.compiler, self._progress = program, compiler, progress
        self._locator = program.state.locator
        self._standard = Standard(program)
        self.graphs: list[Captured] = []

    def findings(self) -> Iterator[Finding]:
        self._progress("compiling", 0, 1)
        got = self._run(self.compiler, keeps=False)
        if isinstance(got, Exception):
            yield from self._failure(got)
            return
        outcomes = self._standard.judge(got)
        wrong = wrong_ones(outcomes)
        if wrong and not self._is_repeatable():
            reason = "two eager runs differ, so it depends on state that the audit cannot restore"
            outcomes |= {x: outcomes[x]._replace(status="unchecked", reason=reason) for x in wrong}
            wrong = {}
        yield from self._describe(got, outcomes)
        has_draws = any(x.is_random for x in self._standard.tape.operations)
        found = list(self._search(bool(wrong), failure=None)) if wrong or has_draws else []
        yield from found
        if wrong and not any(isinstance(x, Fault) for x in found):
            yield Remark(_UNEXPLAINED, "unexplained")
        yield from self._nodes("ok")

    def _run(self, compiler: Compiler, keeps: bool) -> Values | Exception:
        self.graphs = []
        try:
            with compiling_afresh():
                compiled = compiler.compile(self._program.target, self.graphs, self._locator, keeps)
                return self._program.run(compiled)
        except Exception as error:  # the same code has just run eagerly
            return error

    def _failure(self, error: Exception) -> Iterator[Finding]:
        for name in (x for x in self._standard.eager if x.startswith("output")):
            yield OutputResult(name=name, status="unchecked", reason=explain(error))
        found = list(self._search(True, failure=error))
        yield from found
        if any(isinstance(x, Fault) for x in found):
            yield from self._nodes("ok")
        else:
            yield blame_failure(error, "compile", "compiling", self._standard.tape, self._locator)
            yield from self._nodes("unchecked", "compiling failed")

    def _search(self, is_wrong: bool, failure: Exception | None) -> Iterator[Finding]:
        stages, standard = self.compiler.stages(), self._standard
        traced = self._run(stages.pop(DYNAMO), keeps=True)
        if isinstance(traced, Exception):
            yield blame_failure(
                traced, "compile", f"tracing by {DYNAMO}", standard.tape, self._locator
            )
            return
        if is_wrong and (wrong := wrong_ones(standard.judge(traced))):
            yield blame_tracing(standard, self.graphs, wrong, self._locator)
            is_wrong = False
        is_alone = sum(len(x.calls) for x in self.graphs) == 1
        for graph in self.graphs:
            for call in range(len(graph.calls)):
                search = GraphSearch(
                    graph,
                    call,
                    self._locator,
                    self._progress,
                    backward=self._program.backward,
                    failing_counts=failure is not None,
                )
                yield from search.groups(stages, is_known_wrong=is_wrong and is_alone)

    def _is_repeatable(self) -> bool:
        with torch.compiler.set_stance("force_eager"):
            again = self._program.run(self._program.target)
        return not wrong_ones(self._standard.judge(again))

    def _describe(self, got: Values, outcomes: dict[str, Outcome]) -> Iterator[Finding]:
        program, standard = self._program, self._standard
        before = {f"input {n}": x for n, x in program.arguments.named(program.target).items()}
        before |= {f"buffer {n}": x for n, x in program.state.buffers().items()}
        for name, (status, deviation, reason, *_) in outcomes.items():
            if status == "matches" and name in before and _is_same(got[name], before[name]):
                continue
            reason = deviation.describe() if status == "differs" else reason
            error = None if status == "unchecked" else deviation.error
            yield OutputResult(name=name, status=status, error=error, reason=reason)
        accounted = {name: x for name, x in outcomes.items() if x.account}
        yield from describe_far_off(standard.subject, Trial(got, None, accounted), set())
        for operation, deviation in standard.inexact[:1]:
            yield Remark(
                f"Eager PyTorch itself parts from float64 at {operation.node.op_type} "
                f"({operation.place.source}), which {deviation.describe()}."
            )
        if not self.graphs:
            yield Remark("Dynamo captured no graph, so nothing was compiled.", "vacuous")
        if program.backward and not any(x.startswith("gradient") for x in outcomes):
            yield Remark("No output depends on anything that has a gradient.", "incomplete")

    def _nodes(self, status: str, reason: str | None = None) -> Iterator[Checked]:
        for graph in self.graphs:
            for node in graphs.working_nodes(graph):
                result = NodeResult(
                    name=graphs.name_of(graph, node),
                    op_type=graphs.plain_type(node),
                    status=status,
                    shapes=graphs.shapes_of(node),
                    reason=reason,
                )
                yield Checked(result)


def _is_same(array: Any, tensor: Any) -> bool:
    return torch.is_tensor(tensor) and np.array_equal(array, to_array(tensor))
