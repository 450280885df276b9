"""A language model's figures in words, for the terminal, the page and Markdown."""

import math
from collections.abc import Callable, Iterator

from leantensor.auditor.report.data import LanguageResult, PassageResult
from leantensor.auditor.report.phrases import number, percent
from leantensor.program.plain_text import count_of

_NEAR_TIE = 0.1  # nats, which is a tenth in probability
# The least KL of each shade on the page.
SHADES = (1e-3, 0.01, 0.1, 1.0)


def figures(found: LanguageResult) -> Iterator[tuple[str, str]]:
    """Each with its name."""
    positions = count_of(found.tokens, "position")
    if found.kl is not None and found.agreement is not None:
        mean = _likely(found.kl, found.kl_interval, number)
        yield "KL", f"{mean} over {positions}, and {number(found.worst_kl)} at worst"
        yield (
            "top token",
            f"the same at {_likely(found.agreement, found.agreement_interval, percent)}",
        )
    if found.perplexity is not None:
        text = _likely(found.perplexity, found.perplexity_interval, "{:.4g}".format)
        if (theirs := found.original_perplexity) is not None:
            text += f"; the original's is {theirs:.4g}"
        yield "perplexity", text
    if found.ways:
        fed = ", ".join(found.ways)
        yield (
            "itself",
            f"a KL of at most {number(found.self_kl)} from the tokens at once, fed {fed}",
        )


def parting(passage: PassageResult) -> str:
    if passage.original_text is None:
        return ""
    if passage.parts_at is None or passage.margin is None:
        return "the original writes the same"
    kind = "a near-tie" if passage.margin < _NEAR_TIE else "no near-tie"
    return (
        f"they part after {count_of(passage.parts_at, 'token')}, where the original prefers "
        f"its own by {number(passage.margin)} nats: {kind}"
    )


def shade(kl: float) -> int:
    return len(SHADES) if math.isnan(kl) else sum(kl >= x for x in SHADES)


def _likely(value: float, ends: list[float] | None, word: Callable[[float], str]) -> str:
    is_known = ends and math.isfinite(ends[1])
    return word(value) + (
        f" (likely {word(ends[0])} to {word(ends[1])})" if ends and is_known else ""
    )
