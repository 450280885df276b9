"""Narrow a long broken region down, by finding partners for the tensors inside it.

A wrong tensor looks like none of the original's. But if the original's value in its place makes
the tensors after it match again, the two stand for each other.
"""

from collections.abc import Iterator, Sequence

from leantensor.auditor.checks.conversion.matching import Matches
from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.checks.conversion.pairing import Names
from leantensor.auditor.checks.conversion.regions import Region
from leantensor.auditor.numerics.deviation import cast_like, is_float
from leantensor.auditor.subject import Step
from leantensor.auditor.walk import Walk, downstream, upstream
from leantensor.program.nodes import Node

_MOST_TENSORS = 32  # the fault is where matching stopped, so near the region's start
_MOST_CANDIDATES = 6
_LOOKAHEAD = 32


def localise(region: Region, matches: Matches, original: Original, names: Names) -> dict[str, str]:
    """New partners for tensors inside the region."""
    ours = [x for x in region.subject.nodes if region.nodes.get(x) is False]
    theirs = list(_unclaimed(original, matches, region))
    shapes = {
        name: getattr(value, "shape", ())
        for step in Walk(
            region.subject.piece(list(region.nodes), region.values, region.constants, [])
        )
        for name, value in step.written.items()
    }
    namesakes = {
        name: guess
        for node in ours[:-1]
        for name in node.writes
        for guess in names.guesses[name][:1]
        if shapes.get(name) == original.shapes.get(guess) and guess not in matches.claimed
    }
    for at, node in enumerate(ours[:-1][:_MOST_TENSORS]):
        for name in (x for x in node.writes if x in shapes and x not in matches.meanings):
            alike = [x for y in theirs for x in y.writes if original.shapes.get(x) == shapes[name]]
            kin = [x for y in theirs if y.op_type == node.op_type for x in y.writes]
            found = dict.fromkeys([*names.guesses[name], *alike[:_MOST_CANDIDATES], *kin[:2]])
            for guess in filter(original.has, found):
                if _recovers(region, ours[at : at + _LOOKAHEAD], name, guess, original):
                    # If one name has proved true, so are those that are read alike.
                    is_named = guess in names.guesses[name]
                    more = {a: b for a, b in namesakes.items() if names.is_read_alike(a, b)}
                    return (more if is_named else {}) | {name: guess}
    # With one fault after another nothing recovers. Then go by name, or else by position.
    working = [x for x in ours if not region.subject.model_of(x).converts]
    pairs = {a.outputs[0]: b.outputs[0] for a, b in zip(working, theirs, strict=False)}
    are_parallel = len(working) == len(theirs) and all(
        shapes.get(a) == original.shapes.get(b) for a, b in pairs.items()
    )
    if len(working) != len(theirs) and not region.is_quantised:
        namesakes = {a: b for a, b in namesakes.items() if names.is_read_alike(a, b)}
    return pairs if are_parallel else namesakes


def _unclaimed(original: Original, matches: Matches, region: Region) -> Iterator[Node]:
    """The original's nodes that follow the region's entries, and that nothing has matched."""
    reached = {matches.meanings.get(name) for name in region.entries}
    ends = {matches.meanings.get(name) for name in list(region.nodes)[-1].writes}
    for node in original.subject.nodes:
        is_free = matches.claimed.isdisjoint(node.writes) or not ends.isdisjoint(node.writes)
        if is_free and not reached.isdisjoint(node.reads):
            reached.update(set(node.writes) - ends)
            yield node


def _recovers(
    region: Region, nodes: Sequence[Node], name: str, guess: str, original: Original
) -> bool:
    subject, value = region.subject, original.value(guess)
    readers = {x.name for x in original.readers[guess]}
    ours, theirs = downstream(nodes, {nodes[0].name}), downstream(original.subject.nodes, readers)

    def substitute(step: Step) -> None:
        subject.compute(step)
        if name in step.written:
            step.outputs[step.node.outputs.index(name)] = cast_like(value, step.written[name])

    needed = upstream(list(region.nodes), ours)
    piece = subject.piece(needed, region.values, region.constants, [])
    return any(
        not theirs.isdisjoint(original.nearest(result, region.near / 3))
        for step in Walk(piece, substitute)
        if not step.model.converts and not step.model.reads_shape
        for later, result in step.written.items()
        if later in ours and later != name and (is_float(result) or later in subject.outputs)
    )
