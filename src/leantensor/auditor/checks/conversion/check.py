"""Find what a conversion broke, and rank what it costs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from leantensor.arrays.dtypes import FLOAT32
from leantensor.auditor.checks.conversion.localising import localise
from leantensor.auditor.checks.conversion.matching import Matches
from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.checks.conversion.pairing import Names, pair_outputs
from leantensor.auditor.checks.conversion.splitting import split_loss
from leantensor.auditor.checks.conversion.twin_walk import Repair, Suspect, TwinWalk
from leantensor.auditor.checks.impact import recovery
from leantensor.auditor.findings import (
    Fault,
    Figure,
    Finding,
    Matched,
    Progress,
    Remark,
)
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.numerics.limits import LARGE_ERROR
from leantensor.auditor.report.data import Culprit, Loss
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import downstream, outputs_of, upstream
from leantensor.program.dtypes import widen
from leantensor.program.values import Values, describe_value

_MOST_SUSPECTS = 10  # each costs one more run of the model
_MOST_WALKS = 32


def check_conversion(
    copy: Subject,
    source: Subject,
    inputs: Mapping[str, str],
    got: Values | None,
    own_faults: Sequence[Fault],
    progress: Progress,
) -> Iterator[Finding]:
    """`got` has the backend's outputs, and `own_faults` what is wrong with the copy on its own."""
    progress("running the original", 0, 1)
    original = Original(source)
    roomy = outputs_of(copy, Headroom(copy))
    outputs = pair_outputs(copy.outputs, roomy, original)
    walk = settled_walk(copy, original, inputs, outputs, progress)
    yield Matched(frozenset(walk.matched), walk.originals)
    yield from _dropped_outputs(original, outputs.values())
    yield from _inherited_or_not(copy, original, walk, own_faults)

    expected = {
        name: original.outputs[x]
        for name, x in outputs.items()
        if x in original.outputs and x not in original.by_chance
    }
    for name in expected.keys() & (got or {}):
        yield Figure("error_to_original", name, output_error(got or {}, {name: expected[name]}))
    written = {name: node.name for node in copy.nodes for name in node.writes}
    for name in copy.outputs:
        if name not in outputs:
            yield Remark(
                f"The original has no output for {name!r} to be compared with.", "incomplete"
            )
        elif written.get(name) not in (None, *walk.matched) and not (walk.breaks or own_faults):
            yield Remark(f"Output {name!r} could not be compared with the original.", "incomplete")

    # These come before their impacts, so that an audit that stops early has them.
    yield from (found.fault for found in walk.breaks.values() if found.fault)
    yield from (Loss(nodes=loss.nodes, error=loss.error) for loss in walk.losses)
    before = output_error(roomy, expected)
    impacts = dict(_impacts(copy, original, walk, expected, before, progress)) if expected else {}
    yield from (Figure("impact", name, impact) for name, impact in impacts.items())
    leading = [x for x in walk.losses if x.nodes[0] in impacts.keys() - walk.breaks]
    for done, loss in enumerate(leading):
        progress("splitting losses", done, len(leading))
        parts = loss.quantised and split_loss(loss.quantised, *loss.repairs[0], original)
        weights, activations = parts or (None, None)
        found = Loss(nodes=loss.nodes, error=loss.error, impact=impacts[loss.nodes[0]])
        yield replace(found, weight_error=weights, activation_error=activations)
    if before > LARGE_ERROR and not walk.breaks:
        worst = max(walk.losses, key=lambda x: (impacts.get(x.nodes[0], 0), x.error), default=None)
        where = f" The largest part comes from {worst.nodes[0]!r}." if worst else ""
        yield Remark(
            f"Rounding to the model's types alone moves its outputs by {before:.2g} "
            f"from the original's.{where}"
        )


def settled_walk(
    copy: Subject,
    original: Original,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    progress: Progress,
) -> TwinWalk:
    """Walk again for as long as a broken region can be made shorter."""
    names, pinned, banned = Names(copy, original, inputs), dict(outputs), set[str]()
    for _ in range(_MOST_WALKS):
        walk = TwinWalk(copy, original, matches := Matches(original, names, pinned, banned))
        walk.run(progress)
        if (walk.failed or walk.breaks) and not banned >= matches.premature:
            banned |= matches.premature
            continue
        found = {
            a: b for x in walk.failed for a, b in localise(x, matches, original, names).items()
        }
        if found.keys() <= pinned.keys():
            break
        pinned = found | pinned
    return walk


def _dropped_outputs(original: Original, kept: Iterable[str]) -> Iterator[Fault]:
    for name in sorted(set(original.subject.outputs).difference(kept)):
        writer = original.writers.get(name)
        culprit = Culprit(
            nodes=[writer.name if writer else name],
            kind="conversion",
            op_types=[writer.op_type if writer else "input"],
            shapes=describe_value(original.outputs.get(name)),
            error=math.inf,
            message=f"the original's output {name!r} is missing",
        )
        yield Fault(culprit, None)


def _inherited_or_not(
    copy: Subject, original: Original, walk: TwinWalk, own_faults: Sequence[Fault]
) -> Iterator[Fault]:
    """The copy's own faults are the conversion's, unless the original has them too.

    One that only follows from a break, such as a later node that no longer fits, is no culprit.
    """
    broken = downstream(copy.nodes, walk.breaks)
    nodes = {node.name: node for node in copy.nodes}
    is_sound = original.outputs.keys() == set(original.subject.outputs) and original.is_finite
    for fault in own_faults:
        name = fault.culprit.nodes[0]
        follows = name in nodes and not broken.isdisjoint(nodes[name].writes)
        if not follows or (name in walk.overflowing and name not in walk.breaks):
            kind = "conversion" if is_sound else "model"
            yield replace(fault, culprit=replace(fault.culprit, kind=kind))


def _impacts(
    copy: Subject,
    original: Original,
    walk: TwinWalk,
    expected: Values,
    before: float,
    progress: Progress,
) -> Iterator[tuple[str, float]]:
    """Where several breaks each ruin the output, repairing one shows nothing: so try it alone."""

    def error(repaired: Iterable[Suspect]) -> float:
        repairs = [repair for suspect in repaired for repair in suspect.repairs]
        return output_error(outputs_of(copy, _Repairing(copy, original, repairs)), expected)

    breaks = sorted(walk.breaks.values(), key=lambda x: -x.error)
    losses = [x for x in walk.losses if x.nodes[0] not in walk.breaks and math.isfinite(before)]
    leading = [*breaks, *sorted(losses, key=lambda x: -x.error)][:_MOST_SUSPECTS]
    base = error(breaks) if len(breaks) > 1 else math.nan
    for done, suspect in enumerate(leading):
        progress("measuring impact", done, len(leading))
        shares = [recovery(before, error([suspect]))]
        if suspect.fault and len(breaks) > 1:
            alone = error(x for x in breaks if x is not suspect) - base
            shares.append(min(1.0, alone if math.isinf(before) else alone / (before or 1)))
        if known := [x for x in shares if not math.isnan(x)]:
            yield suspect.nodes[0], max(known)


class _Repairing:
    """A rule that computes some tensors as the original does."""

    def __init__(self, copy: Subject, original: Original, repairs: Sequence[Repair]) -> None:
        self._headroom, self._original = Headroom(copy), original.subject
        self._targets = {repair.target: repair for repair in repairs}
        self._sources = {name for repair in repairs for name in repair.sources}
        self._seen = dict(copy.given)

    def __call__(self, step: Step) -> None:
        self._headroom(step)
        for at, (name, value) in enumerate(zip(step.node.outputs, step.outputs, strict=False)):
            if name in self._targets:
                like = self._headroom.declared(name, value)
                for true in self._as_in_original(self._targets[name]):
                    step.outputs[at] = self._headroom.store(name, true, like)
            if name in self._sources:
                self._seen[name] = step.outputs[at]

    def _as_in_original(self, repair: Repair) -> Iterable[object]:
        seen, original = self._seen, self._original
        given = {x: widen(seen[n], FLOAT32) for n, x in repair.sources.items() if n in seen}
        if repair.theirs in given:
            return [given[repair.theirs]]
        nodes = upstream(original.nodes, [repair.theirs], given)
        piece = original.piece(nodes, {**original.given, **given}, (), [repair.theirs])
        return outputs_of(piece).values()
