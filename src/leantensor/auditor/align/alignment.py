"""`align`: what a copy has in common with its original, what it loses, and where it breaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from leantensor.auditor.align.breaks import Break
from leantensor.auditor.align.cursor import Cursor
from leantensor.auditor.align.original import Original
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.align.regions import Trait
from leantensor.auditor.align.search import SwapSearch
from leantensor.auditor.align.weights import changed_unseen
from leantensor.auditor.findings import Progress
from leantensor.auditor.subject import Subject
from leantensor.program.nodes import Node


class Restoration(NamedTuple):
    """Compute one of the copy's tensors as the original does, from the copy's own values."""

    sources: Mapping[str, str]  # the copy's tensors, and the original's name for each
    target: str
    theirs: str


@dataclass
class Difference:
    """A region that differs from the original: a loss, unless it is `broken`."""

    nodes: list[str]  # the main one first
    pair: Pair
    restorations: list[Restoration]
    broken: Break | None = None


@dataclass
class Alignment:
    cursor: Cursor  # at the end of the copy's run
    meanings: dict[str, str]  # the original's name for each tensor that has a partner
    doubts: list[str]  # why a part could not be compared
    matched: dict[Node, float] = field(default_factory=dict)  # with its region's error
    originals: dict[str, list[Node]] = field(default_factory=dict)  # what each node stands for
    losses: list[Difference] = field(default_factory=list)
    breaks: dict[str, Difference] = field(default_factory=dict)  # by the node that leads


def align(
    copy: Subject,
    original: Original,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    progress: Progress,
) -> Alignment:
    """`inputs` and `outputs` have the original's name for each of the copy's."""
    doubts = [f"the original cannot compute {x!r}" for x in outputs.values() if not original.has(x)]
    outputs = {name: x for name, x in outputs.items() if original.has(x)}
    cursor, is_finished = SwapSearch(Cursor(copy, original, inputs, outputs), progress).run()
    found = Alignment(cursor, dict(inputs), doubts + ["too many parts differ"] * (not is_finished))
    known, hidden = set(inputs.values()), list[Node]()
    for pair in cursor.pairs:
        region = pair.region
        if not pair.diagnosis and not pair.origin:
            pair.diagnosis = changed_unseen(cursor, pair)
        is_compared = _add_break(found, pair, known) if pair.diagnosis or pair.origin else True
        is_narrow = Trait.NARROW in region.traits and bool(region.working)
        if not pair.diagnosis and is_narrow and pair.deviation.error:
            names = dict.fromkeys(x.name for x in (region.working[0], *region.nodes))
            found.losses.append(Difference(list(names), pair, _restorations(cursor, pair)))
        for node in region.nodes if is_compared else ():
            rounds = node in cursor.rounding and node in region.varying
            if rounds and not (pair.vouches or pair.diagnosis or node is region.nodes[-1]):
                hidden.append(node)
            else:
                found.matched.setdefault(node, pair.deviation.error)
        _name_originals(found, pair)
        found.meanings.setdefault(pair.name, pair.theirs)
        known.add(original.base(pair.theirs))
    for node in [x for x in hidden if x not in found.matched][:1]:
        found.doubts.append(f"{node.name!r} is seen only through a choice, which hides its errors")
    return found


def _add_break(found: Alignment, pair: Pair, known: set[str]) -> bool:
    """False if the region cannot be compared."""
    cursor, start = found.cursor, pair.origin or pair
    broken = Break(cursor, start, frozenset(found.matched), frozenset(known))
    if broken.doubt:
        found.doubts.append(broken.doubt)
        return False
    is_repeat = not broken.skipped and any(
        x.pair.theirs == pair.theirs for x in found.breaks.values()
    )
    if not is_repeat or pair.origin:
        names = [x.name for x in broken.nodes] or [pair.name]
        entry = found.breaks.setdefault(names[0], Difference(names, start, [], broken))
        # The harm shows at this pair, so a repair has to reach from the cause to there.
        earlier = _sound_entries(cursor, start)
        for each in _restorations(cursor, pair):
            entry.restorations.append(each._replace(sources={**earlier, **each.sources}))
    return True


def _restorations(cursor: Cursor, pair: Pair) -> list[Restoration]:
    """Where a node is lacking, the regions that read its result are the ones to compute anew."""
    if not pair.replaces:
        return [Restoration(_sound_entries(cursor, pair), pair.name, pair.theirs)]
    at, name = cursor.pairs.index(pair), pair.name
    later = [x for x in cursor.pairs[at:] if name in x.region.entries]
    found = [
        Restoration({**_sound_entries(cursor, x), name: pair.replaces}, x.name, x.theirs)
        for x in later
        if pair.reader in (None, *x.region.nodes)
    ]
    earlier = [x for x in cursor.pairs[:at] if x.name == name and name in cursor.outputs]
    return [Restoration(_sound_entries(cursor, x), name, pair.theirs) for x in earlier] or found


def _sound_entries(cursor: Cursor, pair: Pair) -> dict[str, str]:
    entries = pair.region.entries.items()
    return {a: b for a, b in entries if a not in cursor.strained and a not in cursor.constants}


def _name_originals(found: Alignment, pair: Pair) -> None:
    """In running order, but with a node's namesake, or else those that multiply, in front."""
    original, constants = found.cursor.original, found.cursor.constants

    def rank(node: Node) -> tuple[bool, bool]:
        multiplies = original.subject.model_of(node).multiplies
        return not multiplies, original.constants.isdisjoint(node.reads) and multiplies

    real = [x for x in pair.skipped if x.op_type]
    varying = [x for x in real if original.constants.isdisjoint(x.writes)] or real[-1:]
    theirs = sorted([x for x in varying if x not in original.idle] or varying, key=rank)
    named = {(x.name, x.op_type): x for x in real} if original.subject.has_names else {}
    is_kept = len(pair.region.varying) >= len(theirs)
    for node in pair.region.nodes if theirs else ():
        if namesake := named.get((node.name, node.op_type)):
            others = [x for x in theirs if x is not namesake and namesake in theirs and not is_kept]
            found.originals.setdefault(node.name, [namesake, *others])
        elif node.reads or not pair.region.varying or constants.isdisjoint(node.writes):
            found.originals.setdefault(node.name, theirs)
