"""Whether a repair has succeeded, and its report."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

from leantensor.auditor.gate import Gate
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.formats.onnx.audit import label_of
from leantensor.repairer.job import Job
from leantensor.repairer.report.data import Log, Measures
from leantensor.repairer.report.phrases import slowness
from leantensor.repairer.report.repair_report import RepairReport
from leantensor.repairer.trials import Clock

_MOST_LISTED = 5


def outcome(
    job: Job,
    gate: Gate,
    clock: Clock,
    log: Log,
    audit: AuditReport,
    before: Measures,
    after: Measures,
    unconverted: Measures | None,
    held_out: str | None,
    problem: str | None = None,
) -> RepairReport:
    """`gate` has the job's limits with their defaults, and `problem` is the checker's."""
    remaining, given = _remaining(audit, after, gate, problem), job.given
    if clock.cut_short:
        how = "; more may have changed than needed" if log.changes else " before any change"
        log.notes.append(f"The time limit cut the search short{how}.")
    report = RepairReport(
        ok=not remaining,
        model=label_of(given.model),
        output=os.fspath(job.output),
        original=None if given.original is None else label_of(given.original),
        to=job.to,
        max_error=gate.max_error,
        min_agreement=gate.min_agreement,
        min_cosine=gate.min_cosine,
        max_kl=gate.max_kl,
        prefer=job.prefer,
        unconverted=unconverted,
        backend=audit.backend,
        changes=log.changes,
        block_list=log.block_list,
        before=before,
        after=after,
        trade=sorted(log.trade, key=lambda x: (x.size, -x.error)),
        remaining=remaining and [*log.remaining, *remaining],
        advice=log.advice,
        notes=log.notes,
        assumptions=log.assumptions,
        held_out=held_out,
        audit=replace(audit, model=os.fspath(job.output)),
    )
    return replace(report, notes=[*report.notes, *slowness(report)])


def _remaining(report: AuditReport, after: Measures, gate: Gate, problem: str | None) -> list[str]:
    """Empty if the model passes."""
    found = [
        f"{x.nodes[0]} ({x.op_types[0]}), {x.kind}: {x.message}"
        for x in report.culprits[:_MOST_LISTED]
    ]
    if more := len(report.culprits[_MOST_LISTED:]):
        found.append(f"The audit names {more} more culprits.")
    errors = {"": after.error, " on the inputs kept out of the search": after.held_out_error}
    bound = None if gate.metric and not isinstance(after.metric, bool) else gate.max_error
    for where, error in errors.items():
        if bound is not None and error is not None and not error <= bound:
            found.append(f"The error{where} is {error:.3g}, above the bound of {bound:g}.")
    found += _missed_in_own_types(after, gate) if report.ok else ()
    if report.partial:
        found.append("The time ran out before the audit could prove the result.")
    elif not (report.ok or found):
        reasons = [f"output {x.name!r}: {x.reason}" for x in report.outputs if x.reason]
        reasons += [f"node {x.name!r}: {x.reason}" for x in report.unchecked[:1]]
        found += report.failures or [f"The audit is {report.verdict}.", *reasons[:_MOST_LISTED]]
    return found + ([f"onnx.checker refuses the model: {problem}"] if problem else [])


def _missed_in_own_types(after: Measures, gate: Gate) -> Iterator[str]:
    """The audit has the backend's figures, and a CPU computes half precision in float32."""
    floors = (
        (after.agreement, gate.min_agreement, "agreement"),
        (after.cosine, gate.min_cosine, "cosine"),
    )
    for value, least, name in floors:
        if value is not None and least is not None and value < least:
            yield f"The {name} is {value:.4g}, below the least allowed, {least:g}."
    is_over = isinstance(after.metric, float) and after.metric > (gate.max_error or math.inf)
    if is_over or after.metric is False:
        yield f"The metric is {after.metric}, which does not pass."
