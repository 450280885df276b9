"""Check a backend on one set of inputs: the untouched model, each node, then groups of nodes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from leantensor.auditor.drift import Drift
from leantensor.auditor.findings import Findings
from leantensor.auditor.fusion import FusionSearch
from leantensor.auditor.node_check import NodeCheck
from leantensor.auditor.outputs import Effort, Outcome, compare_outputs
from leantensor.auditor.reference import Reference, Walk
from leantensor.auditor.replay import replay
from leantensor.auditor.report.data import OutputResult
from leantensor.backends.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.structure import Graph, Value

# Told what is being done, how many nodes are done, and how many there are.
Progress = Callable[[str, int, int], None]


class Checked(NamedTuple):
    got: dict[str, Value] | None  # the untouched model's outputs, if it ran
    outputs: list[OutputResult]
    unexplained: bool  # something is wrong that no finding accounts for


def check_backend(
    reference: Reference,
    runner: Runner,
    graph: Graph,
    feeds: Mapping[str, Value],
    findings: Findings,
    progress: Progress,
) -> Checked:
    total = len(graph.nodes)
    nodes = NodeCheck(reference, runner, findings)
    walk, drift, faulty = reference.walk(graph, feeds), Drift(runner, graph), False
    for done, (step, outcome) in enumerate(replay(runner, graph, drift.following(walk)), start=1):
        faulty |= nodes.add(graph, step, outcome)
        progress("replaying nodes", done, total)
    findings.add_drift(drift.errors)

    # Only now is it known how long the reference took, and so how long to wait.
    progress("running the untouched model", total, total)
    try:
        got, failure = runner.run(graph, feeds), None
    except BackendError as error:
        got, failure = None, str(error)

    progress("comparing outputs", total, total)
    if got is None:
        outputs = [
            OutputResult(name=n, status="unchecked", reason=failure) for n in graph.output_names
        ]
    else:
        known = {name: value for name, value in got.items() if name in walk.live}
        effort = Effort.NONE if faulty or walk.doubtful.keys() >= known.keys() else Effort.FULL
        outcomes = compare_outputs(reference, runner, graph, feeds, known, walk.live, effort)
        outputs = [_output_result(name, outcomes.get(name), walk) for name in got]
    if all(output.status in ("matches", "rounding") for output in outputs):
        return Checked(got, outputs, unexplained=False)
    # Where a runtime narrows types, every group is off too, and that finding says it all.
    if any(finding.culprit.kind == "precision" for finding in findings.merged()):
        return Checked(got, outputs, unexplained=False)

    set_aside = findings.set_aside()
    search = FusionSearch(reference, runner, graph, feeds, set_aside, failing_counts=got is None)
    if set_aside and search.the_rest_is_right():
        return Checked(
            got, outputs if faulty else [_in_doubt(x) for x in outputs], unexplained=False
        )
    groups = list(search.groups(lambda *counts: progress("searching for fused groups", *counts)))
    for group in groups:
        findings.add_group(group)
    return Checked(got, outputs, unexplained=not groups or not search.the_rest_is_right())


def _output_result(name: str, outcome: Outcome | None, walk: Walk) -> OutputResult:
    if outcome is None or (name in walk.doubtful and outcome.agreement != "matches"):
        reason = f"it depends on {walk.doubtful[name]!r}, which is unchecked"
        return OutputResult(name=name, status="unchecked", reason=reason)
    agreement, deviation = outcome
    detail = deviation.describe() if agreement == "differs" else None
    return OutputResult(name=name, status=agreement, error=deviation.error, reason=detail)


def _in_doubt(output: OutputResult) -> OutputResult:
    """All that could be checked is right, so a difference comes from a node that could not."""
    if output.status != "differs":
        return output
    return replace(
        output, status="unchecked", reason=f"through an unchecked node, it {output.reason}"
    )
