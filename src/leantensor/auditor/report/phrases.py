"""The words and numbers that the terminal and the page share, so that each figure has one name."""

import math
from collections import Counter
from collections.abc import Sequence

from leantensor.auditor.report.data import Cause, Culprit, Loss, OutputResult, ReportData
from leantensor.program.plain_text import count_of

SOURCES = EXPECTED, ORIGINAL, REFERENCE = "the expected outputs", "the original", "the reference"
OUTPUT_STATUS = {"rounding": "rounding", "differs": "beyond rounding", "unchecked": "unchecked"}
EVIDENCE = {
    "outputs": "the outputs alone",
    "taps": "the inner tensors of a real run",
    "pieces": "parts of the model, run on inputs of the audit's choice",
}
FAR = 0.01  # an output's error from here on is in the headline
_FAR_KL = 1e-3
_ANY_OPERATOR: set[Cause] = {
    "overflow",
    "infinite_constant",
    "not_finite",
    "saturation",
    "training_mode",
}


def distances(output: OutputResult) -> dict[str, float]:
    """Its error against each thing that it was compared with."""
    errors = output.error_to_expected, output.error_to_original, output.error
    named = zip(SOURCES, errors, strict=True)
    return {name: x for name, x in named if x is not None and not math.isnan(x)}


def worst_first(report: ReportData) -> list[OutputResult]:
    """But those that count come before the others, and caches last."""

    def badness(x: OutputResult) -> tuple[float, ...]:
        counts = x.name in report.gate_on if report.gate_on else x.role != "cache"
        return counts, x.status == "differs", max(distances(x).values(), default=math.inf)

    return sorted(report.outputs, key=badness, reverse=True)


def task_source(report: ReportData) -> str:
    """What agreement and cosine were taken against."""
    has_saved = any(x.error_to_expected is not None for x in report.outputs)
    return ORIGINAL if report.original else EXPECTED if has_saved else REFERENCE


def agreement(output: OutputResult) -> str:
    if output.agreement is None or not output.agreement_interval:
        return ""
    low, high = map(percent, output.agreement_interval)
    samples = count_of(output.samples, "sample")
    return f"{percent(output.agreement)} of {samples} (likely {low} to {high})"


def cosine(output: OutputResult) -> str:
    if output.cosine is None or output.cosine_tail is None:
        return ""
    tail = f"up to {percent(output.cosine_tail)} of others may be worse"
    return f"{near_one(output.cosine)} of {count_of(output.samples, 'sample')} ({tail})"


def status(report: ReportData) -> str:
    """The verdict, unless it would hide what became of the gate, or that the audit stopped."""
    is_new = any(not x.is_accepted for x in report.culprits)
    word: str = "failed" if report.failures and not is_new else report.verdict
    word = "accepted" if report.culprits and report.ok else word
    return f"{word}, partial" if report.partial else word


def tone(report: ReportData) -> str:
    if not report.ok and (report.failures or report.verdict in ("faulty", "unexplained")):
        return "red"
    return "green" if report.verdict == "clean" and not far_output(report) else "yellow"


def headline(report: ReportData) -> str:
    far = far_output(report)
    if report.verdict == "faulty":
        found, kinds = count_of(len(report.culprits), "culprit"), len(groups(report.culprits))
        found += f" with {count_of(kinds, 'cause')}" * (kinds < len(report.culprits))
        if report.accepted:
            found += f", {sum(not x.is_accepted for x in report.culprits) or 'none'} of them new"
        return f"{found}; {far}" if far else found
    if report.partial:
        found = "no culprit so far"
    elif report.verdict == "unexplained":
        found = "the whole model goes wrong, though each node is right on its own"
    elif report.verdict == "incomplete" and report._is_empty:
        found = "nothing could be checked"
    elif report.verdict == "incomplete":
        found = "no culprit, but not everything could be checked"
    elif far or report.failures:
        found = "no single node is at fault"
    else:
        found = "every node is right to within rounding"
    return f"{far}; {found}" if far else found


def chief_outputs(report: ReportData) -> list[OutputResult]:
    counted = report._counted
    return [x for x in counted if report.gate_on or x.role != "cache"] or counted


def far_output(report: ReportData) -> str | None:
    """What the user would notice most: another answer, or else the largest error."""
    found = report.language
    if found and found.kl is not None and found.agreement is not None and not found.kl < _FAR_KL:
        same = f"the same top token at {percent(found.agreement)} of {found.tokens:,} positions"
        return f"its KL to the original is {number(found.kl)}, with {same}"
    outputs = [
        x for x in chief_outputs(report) if not (found and x.role == "scores" and report.original)
    ]
    scored = [(x.agreement, x) for x in outputs if x.role == "scores" and x.agreement is not None]
    agreeing, output = min(scored, key=lambda x: x[0], default=(1.0, None))
    if output and 1 - agreeing >= FAR:
        samples = f"{percent(1 - agreeing)} of {output.samples:,} samples"
        name, samples = tail(output.name, 40), samples if output.samples > 1 else "its one sample"
        return f"output {name} picks another class than {task_source(report)} on {samples}"
    errors = [(x, each, to) for each in outputs for to, x in _telling(each, report).items()]
    error, output, source = max(errors, key=lambda x: x[0], default=(0.0, None, ""))
    if output is None or error < FAR:
        return None
    name = tail(output.name, 40)
    if source == REFERENCE and _overflows(report):
        return f"output {name} is spoilt on a device that computes in the model's own types"
    return f"output {name} is {f'{percent(error)} off' if error < 10 else 'nowhere near'} {source}"


def _telling(output: OutputResult, report: ReportData) -> dict[str, float]:
    """A reference that overflows with the model is no measure of what the backend gave."""
    errors = distances(output)
    is_moot = (
        _overflows(report)
        and max((x for to, x in errors.items() if to != REFERENCE), default=0) >= FAR
    )
    return {to: x for to, x in errors.items() if not (is_moot and to == REFERENCE)}


def _overflows(report: ReportData) -> bool:
    causes = ("overflow", "infinite_constant", "not_finite")
    return any(x.cause in causes for x in report.culprits)


def groups(culprits: Sequence[Culprit]) -> list[list[tuple[int, Culprit]]]:
    """Those with one cause, each with its rank. New ones come before accepted ones."""
    found: dict[object, list[tuple[int, Culprit]]] = {}
    for rank, x in enumerate(culprits, start=1):
        operators = frozenset(() if x.cause in _ANY_OPERATOR else x.op_types)
        found.setdefault((x.kind, x.cause, x.advice, operators, x.is_accepted), []).append(
            (rank, x)
        )
    return sorted(found.values(), key=lambda group: group[0][1].is_accepted)


def operators(names: Sequence[str]) -> str:
    common = Counter(names).most_common(4)
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in common)


def start(report: ReportData) -> str:
    """Where to look first, as the rest of a sentence."""
    culprits = [x for x in report.culprits if not x.is_accepted]
    positions = {x.name: at for at, x in enumerate(report.nodes)}
    if culprits:
        x = min(culprits, key=lambda x: positions.get(x.nodes[0], len(positions)))
        place = f" in module {x.module}" * bool(x.module) + f", at {x.source}" * bool(x.source)
        place += f", from position {x.position}" * (x.position is not None)
        return f"{x.nodes[0]} ({x.op_types[0]}){place}"
    losses = report.conversion.losses if report.conversion else []
    if losses and not report.culprits and (far_output(report) or report.failures):
        impact = (
            f", {share(losses[0].impact)} of the {'KL' if report.language else 'error'}"
            * bool(losses[0].impact)
        )
        layers = count_of(len(losses), "narrowed layer")
        measured = sum(x.impact is not None for x in losses)
        layers += f" as far as {measured} were tried" * (0 < measured < len(losses))
        return f"{losses[0].nodes[0]}, the costliest of {layers}{impact}"
    for node in report.unchecked[:1] if report.verdict == "incomplete" else ():
        return f"{node.name} ({node.op_type}), the first unchecked node: {node.reason}"
    return ""


def error_name(culprit: Culprit, report: ReportData) -> str:
    """A group's error is not that of any of its nodes."""
    is_local = any(x.name == culprit.nodes[0] and x.error == culprit.error for x in report.nodes)
    return "local error" if is_local else "error"


def other_names(found: Culprit | Loss) -> list[str]:
    """The original's names, unless they say nothing new."""
    return [] if set(found.original_nodes) <= set(found.nodes[:1]) else found.original_nodes


def original_place(culprit: Culprit) -> str:
    """The original's module and line, unless they are the culprit's own."""
    module, source = culprit.original_module, culprit.original_source
    if (module, source) == (culprit.module, culprit.source) and culprit.kind != "port":
        return ""
    return ", ".join(filter(None, (module and f"module {module}", source and f"at {source}")))


def weight_share(loss: Loss) -> float | None:
    """Errors that are independent add up in their squares."""
    if loss.weight_error is None or loss.activation_error is None:
        return None
    both = math.hypot(loss.weight_error, loss.activation_error)
    return round((loss.weight_error / both) ** 2, 2) if both else None


def number(value: float | None) -> str:
    """As `formatNumber` in the page's script."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "inf"
    digits, _, exponent = f"{value:.1e}".partition("e")
    if -3 <= int(exponent) < 3:
        return f"{float(f'{value:.1e}'):g}"
    return f"{float(digits):g}e{int(exponent)}"


def share(value: float | None) -> str:
    return "–" if value is None else f"{round(100 * value)}%"


def percent(value: float) -> str:
    """It never rounds to none or to all."""
    texts = (f"{value:.{digits}%}" for digits in range(value < 0.1 and value > 0, 8))
    return next((x for x in texts if float(x[:-1]) not in (0, 100)), f"{value:.0%}")


def near_one(value: float) -> str:
    """With two digits of its distance from 1."""
    digits = 1 - math.floor(math.log10(1 - value)) if value < 1 else 0
    return f"{value:.{min(max(digits, 2), 7)}f}" if value < 1 - 1e-7 else "1"


def tail(name: str, length: int) -> str:
    """Exporters put the telling part of a name last."""
    return name if len(name) <= length else "…" + name[1 - length :]
