"""Run a model and its original on one passage, with the same tokens, and score the predictions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.findings import Beside, Figure, Finding, Predicted
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.report.data import PassageResult
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.auditor.tasks import agree, divergences, log_softmax
from leantensor.language.decoders import Decoder
from leantensor.language.passages import Material, Passage
from leantensor.language.ways import Logits, Way, at_once, continued, logits_of, ways_for
from leantensor.program.errors import BackendError

_FEWEST = 8  # tokens, for the checks


@dataclass
class Prediction:
    passage: Passage
    tokens: list[int]  # all that were fed
    prompt: int | None  # how many of them were given, if the rest were generated
    way: Way | None = None  # that of `stepwise`
    stepwise: Logits = field(default_factory=dict)
    whole: Logits = field(default_factory=dict)  # the model's, for the tokens at once
    got: Logits = field(default_factory=dict)  # at the positions that are scored
    right: Logits = field(default_factory=dict)
    predicted: Predicted | None = None
    failure: str | None = None

    def figures(self, output: str) -> Iterator[Finding]:
        yield from filter(None, [self.predicted])
        if places := [x for x in self.got if x in self.right]:
            got, right = (
                {output: np.stack([x[at] for at in places])} for x in (self.got, self.right)
            )
            yield Beside(got, right, ORIGINAL)
            yield Figure("error_to_original", output, output_error(got, right))


def read(
    model: Decoder, original: Decoder | None, material: Material, passage: Passage
) -> Prediction:
    """Both are fed the original's continuation, so that a near-tie does not end the comparison."""
    passage = material.completed(passage, original or model)
    given, source = passage.tokens, passage.source
    if not given:
        raise ValueError(f"{passage.label} gives no tokens; --processor chooses the tokenizer")
    largest = max([*given, *(int(x.max()) for name, x in source.items() if name == "input_ids")])
    if model.vocabulary and largest >= model.vocabulary:
        raise ValueError(
            f"the tokenizer gives the token {largest:,}, and the model has only "
            f"{model.vocabulary:,}; --processor chooses another"
        )
    seen = Prediction(passage, list(given), len(given) if passage.is_prompt else None)
    result, later = PassageResult(label=passage.label, prompt=passage.prompt), list[int]()
    steps = min(material.steps, (material.context or math.inf) - len(given) + 1)
    if original and passage.is_prompt:
        later, _ = continued(original, source, given, int(steps), material.stops)
        seen.tokens += later[:-1]
        result = replace(result, original_text=material.text_of(later))
    if original:
        seen.right = _whole(original, seen)
    scored = len(seen.tokens)
    try:
        if passage.is_prompt:
            own, seen.stepwise = continued(model, source, given, int(steps), material.stops)
            result = replace(result, text=material.text_of(own), **_parting(own, later, seen))
            seen.tokens, later = (seen.tokens, later) if original else (seen.tokens + own[:-1], own)
        scored = len(seen.tokens)
        if scored < _FEWEST:  # or no call would have a cache
            seen.tokens, seen.stepwise = (seen.tokens * _FEWEST)[:_FEWEST], {}
        seen.way = next(ways_for(model, len(seen.tokens), seen.prompt, bool(source)))
        if not seen.stepwise or result.parts_at is not None:
            seen.stepwise = {}
            seen.stepwise = logits_of(model, source, seen.tokens, seen.way)[0]
    except BackendError as error:
        seen.failure = f"it does not run one token after another: {error}"
    try:
        seen.whole = _whole(model, seen)
    except BackendError as error:
        seen.failure = f"it does not run: {error}"
    found = seen.whole | seen.stepwise
    seen.got = {at: found[at] for at in sorted(found) if (seen.prompt or 1) - 1 <= at < scored}
    for ours, theirs in zip(seen.got.values(), seen.right.values(), strict=False):
        if len(ours) != len(theirs):
            raise ValueError(
                f"the model has {len(ours):,} tokens, and the original has {len(theirs):,}"
            )
    if seen.got and (later or not passage.is_prompt):
        seen.predicted = _scored(seen, [*given, *later], result, material)
    return seen


def divergence(got: Array, right: Array) -> float:
    return float(divergences(got, right)) if got.shape == right.shape else math.inf


def _whole(model: Decoder, seen: Prediction) -> Logits:
    """A model that gives only the last token's logits has to be fed one by one for the others."""
    source, tokens = seen.passage.source, seen.tokens
    logits = logits_of(model, source, tokens, at_once(len(tokens)))[0]
    if len(logits) < len(tokens):
        each = Way("", tuple(range(seen.prompt or 1, len(tokens) + 1)))
        return logits_of(model, source, tokens, each)[0] | logits
    return logits


def _parting(own: Sequence[int], theirs: Sequence[int], seen: Prediction) -> dict[str, Any]:
    for at, (ours, right) in enumerate(zip(own, theirs, strict=False)):
        if ours != right:
            logits = seen.right[(seen.prompt or 0) - 1 + at].astype(FLOAT64)
            margin = logits[right] - logits[ours] if ours < len(logits) else math.inf
            return {"parts_at": at, "margin": max(float(margin), 0.0)}
    return {}


def _scored(
    seen: Prediction, tokens: Sequence[int], result: PassageResult, material: Material
) -> Predicted:
    def surprises(logits: Logits) -> list[float]:
        known = (
            (logits[at], tokens[at + 1]) for at in seen.got if at in logits and at + 1 < len(tokens)
        )
        found = (
            -float(log_softmax(x)[token]) if token < len(x) else math.inf for x, token in known
        )
        return [math.inf if math.isnan(x) else max(x, 0.0) for x in found]

    pairs = [(x, seen.right[at]) for at, x in seen.got.items() if seen.right]
    result = replace(
        result,
        pieces=[material.piece_of(tokens, at + 1) for at in seen.got],
        kls=[divergence(*x) for x in pairs],
    )
    agreeing = [a.shape == b.shape and bool(agree(a, b)) for a, b in pairs]
    return Predicted(result, agreeing, surprises(seen.got), surprises(seen.right))
