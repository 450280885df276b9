"""Find the smallest groups of nodes that are right one by one and wrong when run together.

Exposing a tensor inside a group stops the runtime from fusing it, so a group is cut out whole: its
outputs are only the tensors that the rest of the model reads.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from leantensor.auditor.checks.nodes import Survey
from leantensor.auditor.findings import Fault, Finding, Progress, Remark, culprit_of
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.deviation import Deviation, worst_of
from leantensor.auditor.numerics.envelope import QUICK, THOROUGH, judge_outputs
from leantensor.auditor.subject import Subject, describe_shapes
from leantensor.auditor.walk import Recall, Walk, downstream, upstream
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Values

Nodes = Sequence[Node]

_FIRST_WINDOW = 16  # nodes; each later round's are four times as long
_MOST_GROUPS = 32


class _Group(NamedTuple):
    piece: Subject
    deviation: Deviation
    expected: Values
    got: Values | None


class GroupSearch:
    def __init__(
        self,
        subject: Subject,
        survey: Survey,
        is_usable: Callable[[str], bool],
        progress: Progress,
        *,
        failing_counts: bool,
        seconds: float,
    ) -> None:
        """With `failing_counts`, not running at all is wrong.

        `is_usable` is asked of each node's name, and must turn down those of the groups found.
        """
        self._subject, self._survey, self._recall = subject, survey, Recall(subject)
        self._failing_counts, self._seconds = failing_counts, seconds
        self._leeway = replace(survey.leeway, computed_in=survey.narrowed()[0])
        self._is_usable = is_usable
        self._verdicts: dict[tuple[Node, ...], bool] = {}
        # Runtimes fold constants, but for quantised weights: those go with whatever reads them.
        folded = [x for x in subject.nodes if survey.constants.issuperset(x.writes)]
        self._weights = downstream(folded, {x.name for x in folded if subject.model_of(x).levels})
        self._progress, self._position = progress, 0
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in subject.nodes:
            for name in node.reads:
                self._readers[name].append(node)

    def the_rest_is_right(self) -> bool:
        """Whether the model is right but for the nodes left out and the groups found."""
        rest = tuple(self._usable(self._subject.nodes))
        if rest not in self._verdicts:
            self._verdicts[rest] = self._try(rest, THOROUGH) is None
        return self._verdicts[rest]

    def groups(self, most_nodes: float = math.inf) -> Iterator[Finding]:
        nodes, size, found = self._usable(self._subject.nodes), _FIRST_WINDOW, 0
        while True:
            found_before = found
            for self._position in range(0, max(1, len(nodes) - size // 2), size // 2):
                window = nodes[self._position : self._position + size]
                while group := self._search(self._usable(window)):
                    yield self._fault(group)
                    found += 1
                    if found == _MOST_GROUPS:
                        yield Remark(f"The search for fused groups stopped at {_MOST_GROUPS}.")
                        return
            is_last = size >= min(len(nodes), most_nodes)
            if is_last or (found > found_before and self.the_rest_is_right()):
                return
            size *= 4

    def _usable(self, nodes: Nodes) -> Nodes:
        varying = (x for x in nodes if x.reads and self._weights.isdisjoint(x.writes))
        return [x for x in varying if self._is_usable(x.name)]

    def _search(self, nodes: Nodes) -> _Group | None:
        # A quick look can take a near-tie for the fault, so its result is checked in full.
        for most_runs in (QUICK, THOROUGH):
            if not self._try(nodes, most_runs):
                return None
            smallest = minimise(nodes, lambda rest: self._try(rest, most_runs))  # noqa: B023
            if group := self._try(smallest, THOROUGH):
                return group
        return None

    def _fault(self, group: _Group) -> Fault:
        piece, expected = group.piece, group.expected
        levels = (level for level, x in piece.levels() if self._judge(x, expected, QUICK))
        level = next(levels, None)
        sources = [self._survey.sources[node.name] for node in piece.nodes]
        fed = {name: x for name, x in piece.given.items() if name not in piece.constants}
        is_fused = len(piece.nodes) > 1
        when = "when run together" if is_fused else "as the model wires it"
        when += "" if level is None else f", from optimize={level} on"
        culprit = culprit_of(
            sorted(piece.nodes, key=lambda x: not piece.model_of(x).multiplies),
            "fusion" if is_fused else "op",
            shapes=describe_shapes(fed, expected),
            error=group.deviation.error,
            message=f"wrong only {when}: {group.deviation.describe()}",
            optimization_level=level,
            reference_source="onnx.reference" if "onnx.reference" in sources else sources[0],
        )
        return Fault(culprit, piece.evidence(expected, group.got))

    def _try(self, nodes: Nodes, most_runs: int) -> _Group | None:
        """These nodes as a group, if they go wrong on the reference's inputs."""
        self._progress("searching for fused groups", self._position, len(self._subject.nodes))
        outputs = self._edge(nodes)
        weights = self._weights.intersection(name for node in nodes for name in node.reads)
        if weights:
            makers = [x for x in self._subject.nodes if not self._weights.isdisjoint(x.writes)]
            nodes = [*upstream(makers, weights), *nodes]
        written = {name for node in nodes for name in node.writes}
        needed = {name for node in nodes for name in node.reads} - written
        values = self._recall.get(needed) if outputs else {}
        if not outputs or len(values) < len(needed):
            return None
        piece = self._subject.piece(nodes, values, needed & self._survey.constants, outputs)
        walk = Walk(piece)
        for _ in walk:
            pass
        expected = walk.known(name for name in outputs if name not in walk.doubtful)
        return self._judge(piece, expected, most_runs)

    def _judge(self, piece: Subject, expected: Values, most_runs: int) -> _Group | None:
        try:
            runs = piece.run(expected, self._seconds)
        except BackendError as error:
            failure = Deviation(math.inf, mismatch=str(error))
            return _Group(piece, failure, expected, None) if self._failing_counts else None
        for got in runs:
            outcomes = judge_outputs(piece, got, expected, self._leeway, most_runs).values()
            if wrong := [x.deviation for x in outcomes if x.status == "differs"]:
                return _Group(piece, worst_of(wrong), expected, {n: got[n] for n in expected})
        return None

    def _edge(self, nodes: Nodes) -> list[str]:
        inside, edge = set(nodes), []
        for name in (name for node in nodes for name in node.writes):
            readers = self._readers[name]
            outside = [reader for reader in readers if reader not in inside]
            if len(outside) < len(readers):  # a runtime folds shapes away, so they expose nothing
                outside = [x for x in outside if not self._subject.model_of(x).reads_shape]
            if outside or name in self._subject.outputs:
                edge.append(name)
        return edge
