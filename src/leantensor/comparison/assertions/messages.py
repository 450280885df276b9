"""The wording of failures. The fields are those of `torch.testing.assert_close`."""

from collections.abc import Sequence
from typing import Any

from leantensor.comparison.assertions.options import Failure, Options
from leantensor.comparison.summary import Summary

Path = tuple[Any, ...]
Tolerances = tuple[Any, Any]  # (rtol, atol), as the user wrote them

_MOST_FAILURES = 10
_MOST_KEYS = 20


def array_failure(
    subject: str, summary: Summary, tolerances: Tolerances, options: Options, name_first: bool
) -> Failure:
    rtol, atol = tolerances
    share = _percentage(summary.mismatched, summary.size)
    lines = [f"Mismatched elements: {summary.mismatched} / {summary.size} ({share})"]
    limits = [options.max_mismatched, options.max_mismatched_fraction]
    if limits != [None, None]:
        names = ("max_mismatched", "max_mismatched_fraction")
        given = (f"{name}={x}" for name, x in zip(names, limits, strict=True) if x is not None)
        lines.append(f"Finite outliers allowed: {', '.join(given)}")
    for kind, count, ours, theirs in (
        ("NaN", summary.nan_mismatched, summary.actual_nan, summary.expected_nan),
        ("Inf", summary.inf_mismatched, summary.actual_inf, summary.expected_inf),
    ):
        if count:
            lines.append(f"{kind} mismatches: {count} (actual holds {ours}, expected {theirs})")
    for kind, peak, bound in (
        ("absolute", summary.max_abs, atol),
        ("relative", summary.max_rel, rtol),
    ):
        if peak:
            allowed = _allowed(bound, tolerances)
            lines.append(f"Greatest {kind} difference: {peak.value} at index {peak.at}{allowed}")
    non_finite = summary.mismatched > summary.finite_mismatched
    if name_first or non_finite:
        lines.append(f"The first mismatched element is at index {summary.first_mismatch}.")
    largest = summary.max_abs.value if summary.max_abs else 0
    return Failure(_headed(subject, tolerances, lines), (non_finite, largest))


def scalar_failure(
    subject: str, actual: Any, expected: Any, gaps: tuple[Any, Any], tolerances: Tolerances
) -> Failure:
    (absolute, relative), (rtol, atol) = gaps, tolerances
    lines = [
        f"Expected {expected} but got {actual}.",
        f"Absolute difference: {absolute}{_allowed(atol, tolerances)}",
        f"Relative difference: {relative}{_allowed(rtol, tolerances)}",
    ]
    rank = (0, absolute) if absolute < float("inf") else (1, 0)
    return Failure(_headed(subject, tolerances, lines), rank)


def attribute_failure(name: str, actual: Any, expected: Any) -> Failure:
    return Failure(f"The values for attribute '{name}' do not match: {actual} != {expected}.")


def keys_failure(missing: Sequence[Any], additional: Sequence[Any]) -> Failure:
    def listed(keys: Sequence[Any]) -> str:
        hidden = len(keys) - _MOST_KEYS
        return str(list(keys[:_MOST_KEYS])) + (f" and {hidden} more" if hidden > 0 else "")

    return Failure(
        "The keys of the mappings do not match:\n"
        f"Missing keys in the actual mapping: {listed(missing)}\n"
        f"Additional keys in the actual mapping: {listed(additional)}"
    )


def located(text: str, path: Path) -> str:
    return f"{text}\n\nThe failure occurred for item {_item(path)}" if path else text


def report(failures: list[tuple[Path, Failure]]) -> str:
    ranked = sorted(failures, key=lambda pair: pair[1].rank, reverse=True)
    texts = [located(failure.text, path) for path, failure in ranked[:_MOST_FAILURES]]
    if len(ranked) == 1:
        return texts[0]
    if len(ranked) > _MOST_FAILURES:
        texts.append(f"... and {len(ranked) - _MOST_FAILURES} more.")
    return f"{len(ranked)} items do not match, worst first.\n\n" + f"\n\n{'-' * 40}\n".join(texts)


def _item(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _headed(subject: str, tolerances: Tolerances, lines: list[str]) -> str:
    return f"{subject} are not {'close' if any(tolerances) else 'equal'}!\n\n" + "\n".join(lines)


def _allowed(bound: Any, tolerances: Tolerances) -> str:
    return f" (up to {bound} allowed)" if any(tolerances) else ""


def _percentage(count: int, size: int) -> str:
    """With as many digits as it takes not to read as none or as all."""
    digits = 1
    while 0 < count < size and min(count, size - count) * 10 ** (digits + 2) < size:
        digits += 1
    return f"{count / size:.{digits}%}"
