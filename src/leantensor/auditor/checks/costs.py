"""What each difference from the original costs at the outputs, and where a loss comes from."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT32
from leantensor.auditor.align.alignment import Alignment, Difference, Restoration
from leantensor.auditor.align.cursor import Cursor
from leantensor.auditor.align.original import Original
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.align.regions import without_levels
from leantensor.auditor.checks.impact import recovery
from leantensor.auditor.findings import Progress
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.program.dtypes import widen
from leantensor.program.values import Value, Values

_MOST_SUSPECTS = 10  # each costs one more run of the model


def impacts(
    found: Alignment, distance: Callable[[Values], float], before: float, progress: Progress
) -> Iterator[tuple[str, float]]:
    """Where several breaks each ruin the output, restoring one shows nothing: so try it alone."""
    copy, original = found.cursor.subject, found.cursor.original

    def error(restored: Iterable[Difference]) -> float:
        rule = _Restoring(copy, original, [x for each in restored for x in each.restorations])
        return distance(outputs_of(copy, rule))

    breaks = [x for x in found.breaks.values() if x.restorations]
    losses = [x for x in found.losses if x.nodes[0] not in found.breaks and math.isfinite(before)]
    ranked = (sorted(each, key=lambda x: -x.pair.deviation.error) for each in (breaks, losses))
    leading = [x for each in ranked for x in each][:_MOST_SUSPECTS]
    base = error(breaks) if len(breaks) > 1 else math.nan
    for done, suspect in enumerate(leading):
        progress("measuring impact", done, len(leading))
        shares = [recovery(before, error([suspect]))]
        if suspect.broken and len(breaks) > 1:
            alone = error(x for x in breaks if x is not suspect) - base
            shares.append(min(1.0, alone if math.isinf(before) else alone / (before or 1)))
        if known := [x for x in shares if not math.isnan(x)]:
            yield suspect.nodes[0], max(known)


class _Restoring:
    """A rule that computes some tensors as the original does."""

    def __init__(self, copy: Subject, original: Original, parts: Sequence[Restoration]) -> None:
        self._headroom, self._original = Headroom(copy), original
        self._targets = {part.target: part for part in parts}
        self._sources = {name for part in parts for name in part.sources}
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

    def _as_in_original(self, part: Restoration) -> list[Value]:
        original, base = self._original, self._original.base(part.theirs)
        given = dict(original.subject.given)
        for ours, theirs in (x for x in part.sources.items() if x[0] in self._seen):
            value = widen(self._seen[ours], FLOAT32)
            if np.shape(value) == original.shapes.get(theirs):
                value = original.laid_out(theirs, value, back=True)
            given[original.base(theirs)] = value
        if base not in given:
            given = outputs_of(
                original.subject.piece(original.behind(base, given), given, (), [base])
            )
        fits = base in given and (base == part.theirs or given[base].shape == original.shapes[base])
        return [original.laid_out(part.theirs, given[base])] if fits else []


def split_loss(cursor: Cursor, pair: Pair) -> tuple[float, float] | None:
    """The error that is left when no activation is rounded or clipped, and what doing so adds."""
    name, piece = pair.name, cursor.piece(pair.region, pair.name)
    smooth, got = without_levels(piece, name), outputs_of(piece).get(name)
    expected = furthest(smooth, cursor.original.value(pair.theirs))
    if smooth is None or not 0 < expected.size < np.inf or expected.error == np.inf:
        return None
    return expected.error, furthest(got, smooth).gap / expected.size
