"""The limits of a repair, as one number that a search can bring down."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from leantensor.auditor.findings import Metric
from leantensor.auditor.gate import Gate, having, worst_metric
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.predictions import mean_with_interval
from leantensor.auditor.report.data import OutputResult
from leantensor.auditor.tasks import (
    Tally,
    is_cache,
    mean_divergence,
    pooled,
    row_divergences,
    tally,
)
from leantensor.program.nodes import Program
from leantensor.program.values import Values

USUAL_BOUND = 0.01


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A model's figures on some sets of inputs, each for its worst output."""

    error: float = math.inf
    agreement: float | None = None
    samples: int = 0  # behind the agreement
    cosine: float | None = None
    metric: float | bool | None = None
    kl: float | None = None
    highest_kl: float | None = None  # that other text of this kind is likely to have
    loss: float = math.inf  # within `Budget.bound` just if all limits are met


@dataclass(frozen=True)
class Budget:
    gate: Gate
    must_generalise: bool = False  # to inputs that the search does not see
    logits: str | None = None  # of a language model

    @property
    def bound(self) -> float | None:
        is_limited = self.gate.limits or self.gate.metric
        return self.gate.max_error if self.is_plain else USUAL_BOUND if is_limited else None

    @property
    def is_plain(self) -> bool:
        """Whether the loss is simply the relative error."""
        return self.gate.limits.keys() <= {"max_error"} and not self.gate.metric

    def read(self, runs: Iterable[tuple[Values, Values]], program: Program) -> Reading:
        """Of each set's outputs, beside the right ones."""
        errors, metrics = list[float](), list[float | bool]()
        kls: list[float] = []
        tallies = defaultdict[str, list[Tally]](list)
        for got, right in ((x, self.gate.counted(y)) for x, y in runs):
            errors.append(output_error(got, right))
            if self.logits in right:
                kls += row_divergences(got.get(self.logits), right[self.logits])
            for x in self.gate.figures(got, right, program, ""):
                if isinstance(x, Metric):
                    metrics.append(x.value)
                else:
                    tallies[x.name].append(x)
        outputs = [OutputResult(name=n, status="", **pooled(x)) for n, x in tallies.items()]
        scored = having("agreement", outputs)
        if self.gate.min_agreement is None:
            scored = [x for x in scored if x.role]
        embedded = [
            x for x in having("cosine", outputs) if x.role == "embeddings" or self.gate.min_cosine
        ]
        agreement, samples = min(((x.agreement, x.samples) for x in scored), default=(None, 0))
        found = Reading(
            error=max(math.inf if math.isnan(x) else x for x in errors),
            agreement=agreement,
            samples=samples,
            cosine=min((x.cosine for x in embedded if x.cosine is not None), default=None),
            metric=worst_metric(metrics),
        )
        if kls:
            kl, _, highest = mean_with_interval(kls)
            found = replace(found, kl=kl, highest_kl=highest)
        return replace(found, loss=found.error if self.is_plain else self._loss(found))

    def distance(self, got: Values, right: Values, program: Program) -> float:
        """A smooth stand-in for the loss, to rank layers by. These add up in their squares."""
        counted = self.gate.counted(right)
        if self.logits in counted:
            return math.sqrt(mean_divergence(got.get(self.logits), right[self.logits]))
        if self.is_plain:
            return output_error(got, counted)
        counted = {n: x for n, x in counted.items() if not is_cache(n)} or counted
        scores = [n for n, x in counted.items() if tally(n, x, x, program).role == "scores"]
        if self.gate.min_agreement is None or not scores:
            return output_error(got, counted)
        return math.sqrt(max(mean_divergence(got.get(x), right[x]) for x in scores))

    def _loss(self, found: Reading) -> float:
        gate, shares = self.gate, [0.0]
        if isinstance(found.metric, bool):  # A search can then only tell better by the error.
            shares.append(0.0 if found.metric else 1 + min(found.error, 1e9))
        elif found.metric is not None and gate.max_error is None:
            raise ValueError("metric returns a number, so it needs max_error as its limit")
        if gate.max_error is not None:
            is_own = gate.metric and not isinstance(found.metric, bool)
            shares.append(_share(found.metric if is_own else found.error, gate.max_error))
        if gate.min_agreement is not None:
            missed = None if found.agreement is None else 1 - found.agreement
            if missed and self.must_generalise:
                missed += math.sqrt(missed * (1 - missed) / found.samples)
            shares.append(_share(missed, 1 - gate.min_agreement))
        if gate.max_kl is not None:
            shares.append(
                _share(found.highest_kl if self.must_generalise else found.kl, gate.max_kl)
            )
        if gate.min_cosine is not None:
            gap = None if found.cosine is None else 1 - found.cosine
            shares.append(_share(gap, 1 - gate.min_cosine))
        return USUAL_BOUND * max(shares) if found.error < math.inf else math.inf


def _share(used: float | None, allowed: float) -> float:
    if used is None:
        return math.inf
    return used / allowed if allowed else 1 + used if used > 0 else 0.0
