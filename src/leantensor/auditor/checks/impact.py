"""How much of the outputs' error is due to one part of a model.

The largest local error need not matter, and a small one may be amplified.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from leantensor.auditor.findings import Figure
from leantensor.auditor.numerics.deviation import is_float, output_error
from leantensor.auditor.subject import Subject
from leantensor.auditor.walk import outputs_of
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values, count_bytes


def recovery(before: float, after: float) -> float:
    """The share of the error that is gone: negative if it had cancelled another, NaN if unknown."""
    if math.isinf(before):
        return 1.0 if math.isfinite(after) else math.nan
    return max(1 - after / before, -1.0) if before else 0.0


def backend_impacts(subject: Subject, expected: Values, names: Collection[str]) -> Iterator[Figure]:
    """Each named node's impact: the backend runs all before and after it, the reference it."""
    nodes, live, start = subject.nodes, dict(subject.given), 0
    errors = {}
    with suppress(BackendError):  # a backend that refuses a piece leaves the impacts unmeasured
        for at, node in enumerate(nodes):
            if node.name in names:
                live, start = _run_part(subject, nodes[start:at], nodes[at:], live), at
                repaired = live | outputs_of(subject.piece([node], live, ()))
                if repaired.keys() >= set(node.writes):
                    got = _run_part(subject, nodes[at + 1 :], (), repaired)
                    errors[node.name] = output_error(got, expected)
        before = output_error(_run_part(subject, nodes[start:], (), live), expected)
        yield from (Figure("impact", name, recovery(before, x)) for name, x in errors.items())


def _run_part(
    subject: Subject, nodes: Sequence[Node], later: Sequence[Node], live: Values
) -> dict[str, Value]:
    """What the `later` nodes and the outputs need, once `nodes` have run."""
    needed = {name for node in later for name in node.reads}.union(subject.outputs)
    outputs = [name for node in nodes for name in node.writes if name in needed]
    kept = {name: value for name, value in live.items() if name in needed}
    if not outputs:
        return kept
    # Runtimes want shapes and axes as constants, as they would be after folding.
    settings = (n for n, x in live.items() if count_bytes(x) <= 64 and not is_float(x))
    return kept | subject.piece(nodes, live, subject.constants.union(settings), outputs).run()[0]
