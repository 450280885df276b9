"""Groups of nodes that are right one by one and wrong when run together.

Exposing a tensor inside a group stops the runtime from fusing it, so a group is cut out whole: its
outputs are only the tensors that the rest of the model reads.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leantensor.auditor.checks.groups import GroupSearch, Nodes
from leantensor.auditor.checks.nodes import Survey
from leantensor.auditor.findings import Fault, Progress, culprit_of
from leantensor.auditor.numerics.deviation import Deviation, worst_of
from leantensor.auditor.numerics.envelope import QUICK, judge_outputs
from leantensor.auditor.report.data import Cause
from leantensor.auditor.subject import Subject, describe_shapes
from leantensor.auditor.walk import Recall, Walk
from leantensor.program.errors import BackendCrashError, BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Values

_FEW_VALUES = 8


class _WrongPiece(NamedTuple):
    piece: Subject
    deviation: Deviation
    expected: Values
    got: Values | None
    cause: Cause | None = None


class FusionSearch(GroupSearch[_WrongPiece]):
    def __init__(
        self,
        subject: Subject,
        survey: Survey,
        is_usable: Callable[[str], bool],
        progress: Progress,
        *,
        failing_counts: bool = False,
        seconds: float = 0.0,
        is_hasty: bool = False,
    ) -> None:
        """With `failing_counts`, not running at all is wrong. A hasty one skips like layers."""
        self._is_hasty, self._tried = is_hasty, set[tuple[object, ...]]()
        self._subject, self._survey, self._recall = subject, survey, Recall(subject)
        self._failing_counts, self._seconds, self._progress = failing_counts, seconds, progress
        self._leeway = replace(survey.leeway, computed_in=survey.narrowed()[0])
        # Runtimes fold constants, but for quantised weights: those go with whatever reads them.
        levels = subject.program.downstream(
            {x.name for x in subject.nodes if subject.model_of(x).levels}
        )
        self._weights = levels & survey.constants
        super().__init__(
            [x for x in subject.nodes if x.reads and self._weights.isdisjoint(x.writes)], is_usable
        )

    def fault(self, nodes: Nodes, shown: _WrongPiece) -> Fault:
        piece, expected = shown.piece, shown.expected
        levels = (level for level, x in piece.levels() if self._judge(x, expected, QUICK))
        level = next(levels, None)
        sources = [self._survey.sources[node.name] for node in piece.nodes]
        fed = {name: x for name, x in piece.given.items() if name not in piece.constants}
        real = [x for x in piece.nodes if x.op_type] or list(piece.nodes)
        is_fused = len(real) > 1
        when = "when run together" if is_fused else "as the model wires it"
        when += "" if level is None else f", from optimize={level} on"
        culprit = culprit_of(
            sorted(real, key=lambda x: not piece.model_of(x).multiplies),
            "fusion" if is_fused else "op",
            shown.cause or ("fusion" if is_fused else "wiring"),
            shapes=describe_shapes(fed, expected),
            error=shown.deviation.error,
            message=f"wrong only {when}: {shown.deviation.describe()}",
            optimization_level=level,
            reference_source="onnx.reference" if "onnx.reference" in sources else sources[0],
        )
        return Fault(culprit, piece.evidence(expected, shown.got))

    def repeats(self, nodes: Nodes) -> bool:
        if not self._is_hasty or len(nodes) > self.first_window or self.found:
            return False
        kinds = list(map(self._kind, nodes))
        half = self.first_window // 2
        runs = {tuple(kinds[at : at + half]) for at in range(max(len(kinds) - half, 0) + 1)}
        is_known, self._tried = runs <= self._tried, self._tried | runs
        return is_known

    def _kind(self, node: Node) -> Hashable:
        subject = self._subject
        given = (subject.given.get(x) for x in node.reads if x in subject.constants)
        settings = [
            x.tolist() for x in given if isinstance(x, np.ndarray) and x.size <= _FEW_VALUES
        ]
        attributes = subject.start(node, [], frozenset()).call.attributes
        return node.op_type, self._survey.shapes.get(node.name), repr([attributes, settings])

    def attempt(self, nodes: Nodes, most_runs: int) -> _WrongPiece | None:
        self._progress("searching for fused groups", self.position, len(self._subject.nodes))
        outputs = self._edge(nodes)
        weights = self._weights.intersection(name for node in nodes for name in node.reads)
        makers = self._subject.program.upstream(weights)
        nodes = [*(x for x in makers if not self._weights.isdisjoint(x.writes)), *nodes]
        written = {name for node in nodes for name in node.writes}
        needed = {name for node in nodes for name in node.reads} - written
        values = self._recall.get(needed) if outputs else {}
        if not outputs or len(values) < len(needed):
            return None
        piece = self._subject.piece(nodes, values, needed & self._survey.constants, outputs)
        return self._judge(piece, Walk(piece).vouched_outputs(), most_runs)

    def _judge(self, piece: Subject, expected: Values, most_runs: int) -> _WrongPiece | None:
        try:
            runs = piece.run(expected, self._seconds)
        except BackendError as error:
            failure = Deviation(math.inf, mismatch=str(error))
            cause: Cause = "crash" if isinstance(error, BackendCrashError) else "refusal"
            return (
                _WrongPiece(piece, failure, expected, None, cause) if self._failing_counts else None
            )
        for got in runs:
            outcomes = judge_outputs(piece, got, expected, self._leeway, most_runs).values()
            if wrong := [x.deviation for x in outcomes if x.status == "differs"]:
                return _WrongPiece(piece, worst_of(wrong), expected, {n: got[n] for n in expected})
        return None

    def _edge(self, nodes: Nodes) -> list[str]:
        inside, edge = set(nodes), []
        for name in (name for node in nodes for name in node.writes):
            readers = self._subject.program.readers[name]
            outside = [reader for reader in readers if reader not in inside]
            if len(outside) < len(readers):  # a runtime folds shapes away, so they expose nothing
                outside = [x for x in outside if not self._subject.model_of(x).reads_shape]
            if outside or name in self._subject.outputs:
                edge.append(name)
        return edge
