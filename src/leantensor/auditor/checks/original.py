"""Hold a copy to its original: find what broke, and rank what the rest costs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from leantensor.auditor.align.alignment import Alignment, align
from leantensor.auditor.align.breaks import Break
from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.align.original import Original
from leantensor.auditor.align.regions import Trait
from leantensor.auditor.checks.costs import impacts, split_loss
from leantensor.auditor.findings import (
    Beside,
    Fault,
    Figure,
    Finding,
    Matched,
    Progress,
    Remark,
    culprit_of,
)
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.numerics.limits import LARGE_ERROR, NEGLIGIBLE_ERROR
from leantensor.auditor.report.data import Loss, OutputResult
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.auditor.subject import Subject
from leantensor.auditor.tasks import is_cache
from leantensor.auditor.walk import outputs_of
from leantensor.program.errors import list_names
from leantensor.program.nodes import Node
from leantensor.program.values import Values, describe_value


@dataclass
class Counterpart:
    """The original of one subject. A kind of audit overrides what it knows better."""

    subject: Subject
    inputs: Mapping[str, str]  # its name for each of the copy's
    outputs: Mapping[str, str] | None = None  # the same, once they are paired
    kind: str = "conversion"
    has_caches: bool = True  # or else the copy's are judged by what later calls make of them
    distance: Callable[[Values, Values], float] = output_error  # that impacts are shares of

    def findings(self, found: Alignment) -> Iterator[Finding]:
        for doubt in found.doubts:
            yield Remark(f"A part was not compared with the original: {doubt}.", "incomplete")
        yield from filter(None, (self.fault(x.broken) for x in found.breaks.values() if x.broken))
        yield from self.remaining(found)

    def fault(self, found: Break) -> Fault | None:
        return Fault(found.culprit(self.kind), found.evidence())

    def remaining(self, found: Alignment) -> Iterable[Finding]:
        return ()


@dataclass
class Behaviour:
    """What the check of the backend has shown of the copy."""

    outputs: Values = field(default_factory=dict)
    own_faults: list[Fault] = field(default_factory=list)  # what is wrong with it on any runtime
    has_culprits: bool = False  # of the runtime
    over_nan: list[Fault] = field(default_factory=list)
    ranked: set[str] = field(default_factory=set)  # on earlier sets of inputs
    ranks_losses: bool = True


def align_with(copy: Subject, counterpart: Counterpart, progress: Progress) -> Alignment:
    progress("running the original", 0, 1)
    original = Original(counterpart.subject)
    if counterpart.outputs is None:
        counterpart.outputs = pair_outputs(
            copy.outputs,
            original.subject.outputs,
            lambda: (outputs_of(copy, Headroom(copy)), original.outputs),
            has_names=copy.has_names and original.subject.has_names,
        )
    return align(copy, original, counterpart.inputs, counterpart.outputs, progress)


def check_original(
    found: Alignment, counterpart: Counterpart, seen: Behaviour, progress: Progress
) -> Iterator[Finding]:
    copy, got, own_faults = found.cursor.subject, seen.outputs, seen.own_faults
    original, outputs, kind = found.cursor.original, counterpart.outputs or {}, counterpart.kind
    yield Matched({x.name: error for x, error in found.matched.items()}, found.originals)
    yield from _missing_outputs(original, outputs.values(), kind)
    yield from _inherited_or_not(found, own_faults, kind if original.is_sound else "model")

    steady = original.outputs.keys() - original.by_chance
    expected = {name: original.outputs[x] for name, x in outputs.items() if x in steady}
    for name in expected.keys() & got:
        yield Figure("error_to_original", name, output_error(got, {name: expected[name]}))
    yield Beside(got, expected, ORIGINAL)
    left = (x for x in copy.outputs if x not in outputs)
    if extra := [x for x in left if counterpart.has_caches or not is_cache(x)]:
        text = f"The original has no output for {list_names(extra)} to be compared with."
        yield Remark(text, "incomplete" if outputs else "vacuous")

    # These come before their impacts, so that an audit that stops early has them.
    yield from counterpart.findings(found)
    yield from (Loss(nodes=x.nodes, error=x.pair.deviation.error) for x in found.losses)
    is_near = got and output_error(got, expected) <= NEGLIGIBLE_ERROR
    if expected and (found.breaks or found.losses or not is_near):
        own = outputs_of(copy, Headroom(copy))
        if not (found.breaks or found.doubts or own_faults):
            yield from _too_far(found, own, seen, {x: outputs[x] for x in expected})
        # Ranking runs the model ten times, and other inputs rank it much alike.
        if found.breaks.keys() - seen.ranked or (
            found.losses and seen.ranks_losses and not seen.ranked
        ):
            seen.ranked.update(found.breaks, (x.nodes[0] for x in found.losses))
            chief = {
                n: x for n, x in expected.items() if found.breaks or not is_cache(n)
            } or expected
            yield from _costs(found, own, chief, counterpart, progress)


def _too_far(
    found: Alignment, own: Values, seen: Behaviour, outputs: Mapping[str, str]
) -> Iterator[Finding]:
    """Every region may pass on the original's values, and the whole still be wrong on its own."""
    for name, theirs in (x for x in outputs.items() if x[0] in own):
        whole = found.cursor.whole(name, theirs, own[name])
        if found.cursor.is_explained(whole):
            # A format may leave open what becomes of NaN. The original does not.
            ran = replace(whole, got=seen.outputs.get(name, whole.got))
            if ran.deviation.error < math.inf or whole.deviation.error == math.inf:
                continue
            names = {x.name for x in whole.region.nodes}
            yield from (faults := [x for x in seen.over_nan if x.culprit.nodes[0] in names])
            if faults or seen.has_culprits or ran.deviation.mismatch:
                continue
            whole = ran
        reason = f"against the original, it {whole.deviation.describe()}"
        yield OutputResult(name=name, status="differs", reason=reason)
        yield Remark(f"No culprit accounts for output {name!r}: {reason}.", "unexplained")


def _costs(
    found: Alignment, own: Values, expected: Values, counterpart: Counterpart, progress: Progress
) -> Iterator[Finding]:
    before = counterpart.distance(own, expected)
    shares = dict(impacts(found, lambda got: counterpart.distance(got, expected), before, progress))
    yield from (Figure("impact", name, share) for name, share in shares.items())
    leading = [x for x in found.losses if x.nodes[0] in shares.keys() - found.breaks]
    for done, x in enumerate(leading):
        progress("splitting losses", done, len(leading))
        parts = (
            split_loss(found.cursor, x.pair) if Trait.QUANTISED in x.pair.region.traits else None
        )
        weights, activations = parts or (None, None)
        loss = Loss(nodes=x.nodes, error=x.pair.deviation.error, impact=shares[x.nodes[0]])
        yield replace(loss, weight_error=weights, activation_error=activations)
    if before > LARGE_ERROR and not found.breaks and counterpart.distance is output_error:
        worst = max(found.losses, key=lambda x: (shares.get(x.nodes[0], 0), x.pair.deviation.error))
        yield Remark(
            f"Rounding to the model's types alone moves its outputs by {before:.2g} "
            f"from the original's. The largest part comes from {worst.nodes[0]!r}."
        )


def _missing_outputs(original: Original, kept: Iterable[str], kind: str) -> Iterator[Fault]:
    program, left = original.program, set(original.subject.outputs).difference(kept)
    if names := [x for x in dict.fromkeys(original.subject.outputs) if x in left]:
        real = ([y for y in program.upstream([x]) if y.op_type] for x in names)
        nodes = [x[-1] if x else Node(n, "input", (), ()) for n, x in zip(names, real, strict=True)]
        missing = "outputs {} are" if len(names) > 1 else "output {} is"
        culprit = culprit_of(
            nodes,
            kind,
            "missing_output",
            shapes=describe_value(original.outputs.get(names[0])),
            error=math.inf,
            message=f"the original's {missing.format(list_names(names))} missing",
            module=None,
            source=None,
            original_module=nodes[0].place.module,
            original_source=nodes[0].place.source,
        )
        yield Fault(culprit, None, is_ours=False)


def _inherited_or_not(found: Alignment, own_faults: Sequence[Fault], kind: str) -> Iterator[Fault]:
    """The copy's own faults came with the copying, unless the original has them too.

    One that only follows from a break, such as a later node that no longer fits, is no culprit.
    """
    program = found.cursor.subject.program
    broken = {program.writers[x].name for x in program.downstream(found.breaks)}
    for fault in own_faults:
        name = fault.culprit.nodes[0]
        if name not in broken or (name in found.cursor.overflowing and name not in found.breaks):
            yield replace(fault, culprit=replace(fault.culprit, kind=kind), is_provisional=False)
