"""From findings to a verdict. Nothing here runs a model, and no finding silences another."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from leantensor.auditor.baseline import Baseline
from leantensor.auditor.findings import (
    Checked,
    Compared,
    Consistent,
    Explored,
    Fault,
    Figure,
    Finding,
    Listed,
    Matched,
    Metric,
    Predicted,
    RanOn,
    Remark,
    SafeLevels,
    Sampled,
    Stopped,
)
from leantensor.auditor.gate import Gate, worst_metric
from leantensor.auditor.numerics.precision import common_format
from leantensor.auditor.predictions import language_result
from leantensor.auditor.report.advice import RepairCall, for_culprit, next_step
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import (
    ConversionResult,
    Culprit,
    Loss,
    NodeResult,
    OutputResult,
    Verdict,
)
from leantensor.auditor.tasks import Tally, is_cache, pooled
from leantensor.program.nodes import Node, Place

Item = TypeVar("Item")
Figures = dict[tuple[str, str], float]
Originals = dict[str, list[Node]]

_WORSE = ("ok", "matches", "rounding", "unchecked", "faulty", "differs")
_MOST_EVIDENCE_BYTES = 512 * 2**20


def decide(
    findings: Sequence[Finding],
    gate: Gate,
    baseline: Baseline | None = None,
    repair_call: RepairCall | None = None,
    **settings: Any,
) -> AuditReport:
    """Of all that was found on any set of inputs, the worst counts."""

    def all_of(kind: type[Item]) -> list[Item]:
        return [x for x in findings if isinstance(x, kind)]

    measured = [x for x in all_of(Figure) if not math.isnan(x.value)]
    figures: Figures = {(x.field, x.name): x.value for x in sorted(measured, key=lambda x: x.value)}
    faults = _merge_faults(all_of(Fault), figures, len(settings["input_sets"]) > 1)
    originals = {name: x for each in all_of(Matched) for name, x in each.originals.items()}
    graph = list({x.name: x for each in all_of(Listed) for x in each.nodes if x.op_type}.values())
    checked, described = _with_the_unchecked(
        all_of(Checked), all_of(OutputResult), graph, all_of(Listed), bool(all_of(Stopped))
    )
    nodes = [
        replace(x, original_nodes=_names(originals, x.name))
        for x in _merge_nodes(checked, graph, faults, figures)
    ]
    nodes, samples = _with_samples(_with_providers(nodes, all_of(RanOn)), all_of(Sampled))
    outputs = _merge_outputs(described, all_of(Compared), all_of(Tally), figures)
    stops = [Remark(f"The audit is partial: {x.why}.", "incomplete") for x in all_of(Stopped)]
    remarks = stops + all_of(Remark) + samples
    if stops and not faults and any(x.status == "differs" for x in outputs):
        remarks.append(Remark("", "unexplained"))
    allowed = {x.allows for x in remarks}
    verdict: Verdict = "clean"
    if faults or "unexplained" in allowed:
        verdict = "faulty" if faults else "unexplained"
    elif allowed - {"clean"} or "unchecked" in [x.status for x in nodes] + [
        x.status for x in outputs
    ]:
        verdict = "incomplete"
    levels, audited = all_of(SafeLevels), settings.get("deep_sets") or settings["input_sets"]
    safe = SafeLevels(
        min((x.levels for x in levels), key=len, default=()), all(x.is_right for x in levels)
    )
    predicted = all_of(Predicted)
    for explored in all_of(Explored)[-1:]:
        settings.update(exploration=explored.result, _found_inputs=list(explored.inputs))
    settings.update(gate.limits)
    report = AuditReport(
        verdict=verdict,
        culprits=[_explained(x.culprit, safe, originals if x.is_ours else {}) for x in faults],
        nodes=nodes,
        outputs=outputs,
        notes=[x.text for x in _worst(remarks, lambda x: x.topic or x.text, lambda _: 0) if x.text],
        conversion=_conversion(all_of(Matched), all_of(Loss), originals, graph),
        metric=worst_metric([*{x.input_set: x.value for x in all_of(Metric)}.values()]),
        language=language_result(predicted, all_of(Consistent)) if predicted else None,
        gate_on=None if gate.gate_on is None else list(gate.gate_on),
        strict=bool(gate.strict),
        partial=bool(stops),
        _evidence=[x.evidence for x in faults],
        _is_vacuous=sum(x.allows == "vacuous" for x in remarks) >= len(audited),
        **settings,
    )
    compared = _worst(all_of(Compared), lambda x: x.name, lambda x: (math.isnan(x.error), x.error))
    report = replace(report, failures=list(gate.failures(report, compared)))
    report = baseline.applied(report, remarks) if baseline else report
    text, command = next_step(report, gate.limits, repair_call)
    return replace(report, next_step=text, command=command)


def collect(findings: Iterable[Finding], into: list[Finding]) -> None:
    """Keep them as they come, but only as much evidence as fits, of the worst faults first."""
    held = 0
    for finding in findings:
        into.append(finding)
        held += _evidence_bytes(finding)
        if held > _MOST_EVIDENCE_BYTES:
            faults = [(at, x) for at, x in enumerate(into) if isinstance(x, Fault)]
            held = 0
            for at, fault in sorted(faults, key=lambda pair: -pair[1].culprit.error):
                if held and held + _evidence_bytes(fault) > _MOST_EVIDENCE_BYTES:
                    into[at] = replace(fault, evidence=None)
                held += _evidence_bytes(into[at])


def _evidence_bytes(finding: Finding) -> int:
    return finding.evidence.size if isinstance(finding, Fault) and finding.evidence else 0


def _worst(
    items: Iterable[Item], name: Callable[[Item], Hashable], badness: Callable[[Item], Any]
) -> list[Item]:
    """One for each name, in the order in which the names came."""
    worst: dict[Hashable, Item] = {}
    for item in items:
        worst[name(item)] = max(worst.get(name(item), item), item, key=badness)
    return list(worst.values())


def _badness(result: NodeResult | OutputResult) -> tuple[float, ...]:
    return _WORSE.index(result.status), getattr(result, "score", 0) or 0, result.error or 0


def _with_the_unchecked(
    checked: list[Checked],
    described: list[OutputResult],
    graph: Sequence[Node],
    listed: list[Listed],
    has_stopped: bool,
) -> tuple[list[Checked], list[OutputResult]]:
    """What no check has spoken of is never taken to be right."""
    reason = (
        "the audit stopped before it" if has_stopped else "it was seen only through the outputs"
    )
    missed: dict[str, Any] = {"status": "unchecked", "reason": reason}
    nodes, outputs = {x.result.name for x in checked}, {x.name for x in described}
    left = (
        NodeResult(name=x.name, op_type=x.op_type, **missed) for x in graph if x.name not in nodes
    )
    unseen = (x for each in listed for x in each.outputs if x not in outputs)
    return [*checked, *map(Checked, left)], described + [
        OutputResult(name=x, **missed) for x in unseen
    ]


def _with_providers(nodes: list[NodeResult], placed: list[RanOn]) -> list[NodeResult]:
    """A node that is right on the CPU says nothing about the device that was asked for."""
    providers = {name: x for each in placed for name, x in each.providers.items()}
    fallen_back = {name for each in placed for name in each.fallen_back}
    missed: dict[str, Any] = {"status": "unchecked", "reason": "it fell back to the CPU"}
    nodes = [replace(x, provider=providers[x.name]) if x.name in providers else x for x in nodes]
    return [
        replace(x, **missed) if x.status == "ok" and x.name in fallen_back else x for x in nodes
    ]


def _with_samples(
    nodes: list[NodeResult], sampled: list[Sampled]
) -> tuple[list[NodeResult], list[Remark]]:
    """A node that is right in some iterations is not said to be right in all."""
    widest = _worst(sampled, lambda x: (*x.nodes, x.taken), lambda x: x.checked)
    partial = sorted((x for x in widest if x.checked < x.taken), key=lambda x: x.taken)
    texts = {name: f"{x.checked} of {x.taken:,} iterations" for x in partial for name in x.nodes}
    nodes = [
        replace(x, reason=f"checked in {texts[x.name]}")
        if x.status == "ok" and x.name in texts
        else x
        for x in nodes
    ]
    return nodes, [
        Remark(
            f"The nodes inside {x.container!r} were checked in {texts[x.nodes[0]]}. The other "
            "iterations were seen only through its results."
        )
        for x in partial[-1:]
        if x.nodes
    ]


def _names(originals: Originals, name: str) -> list[str]:
    return [x.name for x in originals.get(name, ())]


def _merge_faults(faults: list[Fault], figures: Figures, names_sets: bool) -> list[Fault]:
    """Worst first, with all nodes that were computed in a narrower type as one finding."""
    merged = []
    for fault in _worst(
        faults, lambda x: (x.culprit.kind, *x.culprit.nodes), lambda x: x.culprit.error
    ):
        culprit = fault.culprit
        impact = culprit.impact
        if fault.narrowing or (impact is None and culprit.kind not in ("op", "fusion", "model")):
            impact = figures.get(("impact", culprit.nodes[0]))
        message = culprit.message + f" (on {fault.input_set})" * (
            names_sets and not culprit.found_on
        )
        merged.append(replace(fault, culprit=replace(culprit, impact=impact, message=message)))
    merged = _ranked(merged)
    proofs, flags = common_format([x.narrowing for x in merged])
    narrowed = [x for x, flag in zip(merged, flags, strict=True) if flag]
    if not narrowed:
        return merged
    # A scalar such as √2 rounds alike in several formats, so name only the commonest.
    ((name, _),) = proofs.most_common(1)
    advice = next(x.advice for x in narrowed if x.narrowing and x.narrowing.proven == name)
    how = f"computed {'mostly ' * (len(proofs) > 1)}in {name}; " + f"{advice}; " * bool(advice)
    culprit = replace(
        narrowed[0].culprit,
        kind="precision",
        cause="precision",
        nodes=[x.culprit.nodes[0] for x in narrowed],
        op_types=[x.culprit.op_types[0] for x in narrowed],
        message=f"{how}the worst node {narrowed[0].culprit.message}",
    )
    others = [x for x, flag in zip(merged, flags, strict=True) if not flag]
    return _ranked([*others, replace(narrowed[0], culprit=culprit)])


def _ranked(faults: list[Fault]) -> list[Fault]:
    """By error; those whose impact is known then share out their places by that."""
    faults = sorted(faults, key=lambda x: -x.culprit.error)
    measured = [x for x in faults if x.culprit.impact is not None]
    by_impact = iter(sorted(measured, key=lambda x: -(x.culprit.impact or 0)))
    return [x if x.culprit.impact is None else next(by_impact) for x in faults]


def _explained(culprit: Culprit, safe: SafeLevels, originals: Originals) -> Culprit:
    """A converter drops what the exporter recorded, so the original may know the place better."""
    if safe.levels and culprit.optimization_level:
        culprit = replace(culprit, safe_optimization_level=safe.levels[-1])
    names = dict.fromkeys(x for name in culprit.nodes for x in _names(originals, name))
    ours, theirs = (
        Place(culprit.module, culprit.source),
        Place(culprit.original_module, culprit.original_source),
    )
    for node in originals.get(culprit.nodes[0], [])[:1] if theirs == Place() else ():
        theirs = node.place
    place = ours if ours.source or theirs == Place() else theirs
    return replace(
        culprit,
        original_nodes=list(names),
        module=place.module,
        source=place.source,
        original_module=theirs.module,
        original_source=theirs.source,
        advice=for_culprit(culprit, safe.is_right),
    )


def _merge_outputs(
    results: list[OutputResult], compared: list[Compared], tallies: list[Tally], figures: Figures
) -> list[OutputResult]:
    """The worst status and the largest error may come from different sets."""

    def largest(found: Sequence[OutputResult | Compared]) -> dict[str, float]:
        known = ((x.error, x.name) for x in found if x.error is not None and x.error >= 0)
        return {name: error for error, name in sorted(known)}

    errors, to_expected = largest(results), largest(compared)
    latest = defaultdict[str, dict[str, Tally]](dict)  # a deep look at a set replaces a glance
    for each in tallies:
        latest[each.name][each.input_set] = each
    return [
        replace(
            x,
            error=None if x.error is None else errors.get(x.name),
            error_to_original=figures.get(("error_to_original", x.name)),
            error_to_expected=to_expected.get(x.name),
            **pooled(
                [*latest[x.name].values()] or [Tally(x.name, "cache" if is_cache(x.name) else None)]
            ),
        )
        for x in _worst(results, lambda x: x.name, _badness)
    ]


def _merge_nodes(
    checked: list[Checked], graph: Sequence[Node], faults: list[Fault], figures: Figures
) -> list[NodeResult]:
    positions = {node.name: position for position, node in enumerate(graph)}
    writers, sources = dict[str, str](), dict[str, list[str]]()
    for node in graph:  # The files of one model may use the same names for their tensors.
        sources[node.name] = [writers[name] for name in node.reads if name in writers]
        writers.update(dict.fromkeys(node.writes, node.name))
    blamed = {name: x.culprit for x in reversed(faults) if x.is_ours for name in x.culprit.nodes}
    checked = _worst(checked, lambda x: x.result.name, lambda x: _badness(x.result))
    checked.sort(key=lambda x: (positions[x.inside or x.result.name], x.inside is not None))
    # A culprit's impact may be its own kind of measurement, and its row must say the same.
    own = {x.culprit.nodes[0]: x.culprit.impact for x in reversed(faults) if x.culprit.impact}
    modules, nodes = {x.name: x.place.module or None for x in graph}, []
    for result, _ in checked:
        if result.name in blamed and result.status != "faulty":
            result = replace(result, status="faulty", reason=blamed[result.name].message)
        nodes.append(
            replace(
                result,
                sources=list(dict.fromkeys(sources.get(result.name, ()))),
                accumulated_error=figures.get(("accumulated_error", result.name)),
                impact=own.get(result.name, figures.get(("impact", result.name))),
                module=modules.get(result.name),
            )
        )
    return nodes


def _conversion(
    matched: list[Matched], losses: list[Loss], originals: Originals, graph: Sequence[Node]
) -> ConversionResult | None:
    if not matched:
        return None
    ranked = sorted((x for x in losses if x.impact is not None), key=lambda x: x.impact or 0)
    impacts = {tuple(x.nodes): x.impact for x in ranked}
    worst = _worst(
        losses, lambda x: tuple(x.nodes), lambda x: (x.error, x.weight_error is not None)
    )
    worst = [
        replace(x, impact=impacts.get(tuple(x.nodes)), original_nodes=_names(originals, x.nodes[0]))
        for x in worst
    ]
    worst.sort(key=lambda x: (x.impact is None, -(x.impact or 0), -x.error))
    worst = _worst(worst, lambda x: x.nodes[0], lambda _: 0)  # One product may feed several pairs.
    count = sum(any(x.name in each.errors for each in matched) for x in graph)
    return ConversionResult(matched=count, total=len(graph), losses=worst)
