"""A language model's figures, over all its passages."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from leantensor.auditor.findings import Consistent, Predicted
from leantensor.auditor.report.data import LanguageResult
from leantensor.auditor.tasks import CONFIDENCE, interval


def language_result(found: Sequence[Predicted], ways: Sequence[Consistent]) -> LanguageResult:
    passages = [x.passage for x in found]
    perplexity, likely = _perplexity([x for each in found for x in each.surprises])
    original, theirs = _perplexity([x for each in found for x in each.original_surprises])
    result = LanguageResult(
        tokens=sum(len(x.pieces) for x in passages),
        perplexity=perplexity,
        perplexity_interval=likely,
        original_perplexity=original,
        original_perplexity_interval=theirs,
        ways=list(dict.fromkeys(x.way for x in ways)),
        self_kl=max((x.kl for x in ways), default=None),
        passages=passages,
    )
    for x in [x for x in passages if x.text is not None][:1]:
        result = replace(
            result, text=x.text, original_text=x.original_text, parts_at=x.parts_at, margin=x.margin
        )
    if not (kls := [x for each in passages for x in each.kls]):
        return result
    agreeing, (kl, *ends) = sum(sum(x.agreeing) for x in found), mean_with_interval(kls)
    return replace(
        result,
        kl=kl,
        kl_interval=ends,
        worst_kl=max(kls),
        agreement=agreeing / len(kls),
        agreement_interval=interval(agreeing, len(kls)),
    )


def mean_with_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Of values that are not negative, and are taken to be independent."""
    mean = statistics.fmean(values)
    if len(values) < 2 or not math.isfinite(mean):
        return mean, 0.0, math.inf
    reach = CONFIDENCE * statistics.stdev(values) / math.sqrt(len(values))
    return mean, max(mean - reach, 0.0), mean + reach


def _perplexity(surprises: Sequence[float]) -> tuple[float | None, list[float] | None]:
    if not surprises:
        return None, None
    mean, *ends = (math.exp(x) if x < 700 else math.inf for x in mean_with_interval(surprises))
    return mean, ends
