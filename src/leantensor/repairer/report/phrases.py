"""What the terminal and the page both say."""

from collections.abc import Iterator

from leantensor.auditor.report.phrases import near_one, number, percent
from leantensor.repairer.report.data import RepairData, Trade


def verdict(report: RepairData) -> str:
    if not report.ok:
        return "not mended"
    return "converted" if report.to else "mended" if report.changes else "unchanged"


def headline(report: RepairData) -> str:
    if not report.ok:
        return "the best model found was written, and it does not pass"
    if report.changes or report.to:
        return "the new model passes a fresh audit"
    return "the model passes its audit as it is"


def size(count: int, decimals: int = 1) -> str:
    unit, name = next(
        x for x in ((2**20, "MiB"), (2**10, "KiB"), (1, "bytes")) if count >= x[0] or x[0] == 1
    )
    return f"{count / unit:,.{decimals * (unit > 1)}f} {name}"


def seconds(value: float | None) -> str:
    if value is None:
        return "no run"
    return f"{value * 1e3:,.3g} ms" if value < 0.9995 else f"{value:.1f} s"


def costs(report: RepairData) -> Iterator[tuple[str, str, str, str]]:
    """Each measure's name, its value before and after, and its limit or the original's value."""
    before, after, first = report.before, report.after, report.unconverted
    first = None if report.to else first
    for name, word, limit in (
        ("error", number, report.max_error),
        ("kl", number, report.max_kl),
        ("agreement", percent, report.min_agreement),
        ("cosine", near_one, report.min_cosine),
    ):
        aside = "" if limit is None else f"at {'most' if word is number else 'least'} {limit:g}"
        for label, field in ((name.replace("kl", "KL"), name), ("held out", f"held_out_{name}")):
            old, new = getattr(before, field), getattr(after, field)
            if new is not None:
                yield label, "–" if old is None else word(old), word(new), aside * (field == name)
    new = f"{size(after.size)} ({after.size / before.size:.0%})"
    yield "size", size(before.size), new, f"the original: {size(first.size)}" if first else ""
    if before.seconds or after.seconds:
        aside = f"the original: {seconds(first.seconds)}" if first and first.seconds else ""
        yield "time", seconds(before.seconds), seconds(after.seconds), aside


def figures(trade: Trade) -> dict[str, str]:
    """Those that it has, beside its size."""
    found = {"error": number(trade.error)}
    found |= {} if trade.kl is None else {"KL": number(trade.kl)}
    found |= {} if trade.agreement is None else {"agreement": percent(trade.agreement)}
    return found | ({} if trade.cosine is None else {"cosine": near_one(trade.cosine)})


def slowness(report: RepairData) -> list[str]:
    if not (report.unconverted and is_slower(report)):
        return []
    times = f"{seconds(report.after.seconds)} for {seconds(report.unconverted.seconds)}"
    text = f"The result is slower than the original on {report.backend}: {times}."
    if report.prefer == "speed":
        return [f"{text} If only speed counts, ship the original."]
    return [text + " For a quantised model, --prefer speed weighs time." * (not report.to)]


def is_slower(report: RepairData) -> bool:
    """Than the original, by more than timing varies."""
    before, after = report.unconverted and report.unconverted.seconds, report.after.seconds
    return bool(before and after and after > 1.05 * before + 2e-4)


def next_step(report: RepairData) -> str:
    if report.ok:
        return f"Test {report.output} on your own task, and ship it."
    if report.audit.partial:
        return "Give it more time, or smaller inputs."
    if report.audit.culprits:
        return report.audit.culprits[0].advice
    if report.original is None and not report.to:
        return "Give --original, so that layers can be taken from it."
    return "Widen the limits, or ship the original."
