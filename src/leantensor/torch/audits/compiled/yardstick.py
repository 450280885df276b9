"""Judge a compiled run against float64, with the eager run as the graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from leantensor.auditor.numerics.deviation import Deviation, furthest, is_half
from leantensor.auditor.numerics.envelope import THOROUGH, Leeway, Outcome, judge_outputs
from leantensor.auditor.numerics.judgement import judge
from leantensor.auditor.numerics.noise import has_nan
from leantensor.auditor.walk import Walk
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Values
from leantensor.torch.audits.eager.invocation import Invocation, Observed

_FAR_WORSE = 4  # times the compiled error; then it is eager that users will see to be off


class Yardstick:
    """What some code should give."""

    def __init__(self, invocation: Invocation) -> None:
        self.run = invocation.record()
        self.tape, self.eager = self.run.tape, self.run.results
        self.subject = self.run.subject(is_exact=True)
        self.inexact: list[tuple[Node, Deviation]] = []  # eager's own, against float64
        self._has_checked_eager = False
        self._compute()

    def judge(self, got: Observed, with_sharing: bool = True) -> dict[str, Outcome]:
        outcomes = self._judge(got)
        if not self._has_checked_eager and any(self._doubts_eager(*x) for x in outcomes.items()):
            self._has_checked_eager = True
            self.inexact = list(self._inexact_operations())
            if self.inexact and wrong_ones(outcomes):
                # Rounding an index or choosing an epsilon, float64 is another operation.
                for node, _ in self.inexact:
                    node.payload.operator.keeps_its_types = True
                self._compute()
                outcomes = self._judge(got)
        return outcomes | (self.wrongly_shared(got) if with_sharing else {})

    def wrongly_shared(self, got: Observed) -> dict[str, Outcome]:
        """Their values may be right, but a caller's change to one would do something else."""
        found = {}
        for name in got.sharing.keys() & self.eager.sharing.keys():
            ours, theirs = set(got.sharing[name]), set(self.eager.sharing[name])
            for other in sorted(ours ^ theirs)[:1]:
                how = "shares" if other in ours else "does not share"
                text = f"{how} memory with {other}, unlike in eager"
                found[name] = Outcome("differs", Deviation(math.inf, mismatch=text))
        return found

    def _compute(self) -> None:
        walk, has_halves = Walk(self.subject), False
        for step in walk:
            has_halves |= any(map(is_half, step.outputs))
        self.doubtful = walk.doubtful
        self.expected = walk.known(x for x in self.eager if x not in walk.doubtful)
        self.expected = {n: x for n, x in self.expected.items() if isinstance(x, np.ndarray)}
        self._leeway = Leeway(has_halves, any(map(has_nan, self.expected.values())))
        self.branches_by_chance = any(
            name in walk.doubtful for escape in self.tape.escapes for name in escape.reads
        )

    def _judge(self, got: Values) -> dict[str, Outcome]:
        present = {name: got.get(name) for name in self.expected}
        outcomes = judge_outputs(self.subject, present, self.expected, self._leeway, THOROUGH)
        # What eager gives too is not the compiler's doing.
        eager = {name: self.eager[name] for name in wrong_ones(outcomes)}
        for name, outcome in judge_outputs(self.subject, present, eager, Leeway(), 0).items():
            if outcome.status == "matches":
                reason = "eager is as far from float64"
                outcomes[name] = outcomes[name]._replace(status="rounding", reason=reason)
        for name in (x for x in self.eager if x not in outcomes):
            origin = self.doubtful.get(name)
            reason = f"it depends on {origin!r}, which is random or cannot be run again"
            reason = reason if origin else "it is no plain tensor"
            outcomes[name] = Outcome("unchecked", Deviation(), reason)
        for name in wrong_ones(outcomes) if self.branches_by_chance else ():
            reason = "Python reads a random value on the way to it"
            outcomes[name] = Outcome("unchecked", Deviation(), reason)
        return {name: outcomes[name] for name in self.eager}

    def _doubts_eager(self, name: str, outcome: Outcome) -> bool:
        if outcome.status == "unchecked":
            return False
        error = furthest(self.eager[name], self.expected[name]).error
        is_right = outcome.status != "differs" and not outcome.reason
        if is_right and error <= _FAR_WORSE * outcome.deviation.error:
            return False
        expected = {name: self.expected[name]}
        return bool(wrong_ones(judge_outputs(self.subject, self.eager, expected, Leeway(), 0)))

    def _inexact_operations(self) -> Iterator[tuple[Node, Deviation]]:
        for step in Walk(self.subject):
            if (
                step.node.op_type
                and not step.doubt
                and all(hasattr(x, "flat") for x in step.outputs)
            ):
                try:
                    ((got,),) = self.subject.run_apart([step])
                except BackendError:
                    continue
                if not (judgement := judge(replace(step), got)).is_right:
                    yield step.node, judgement.deviation


def wrong_ones(outcomes: Mapping[str, Outcome]) -> dict[str, Deviation]:
    return {name: x.deviation for name, x in outcomes.items() if x.status == "differs"}
