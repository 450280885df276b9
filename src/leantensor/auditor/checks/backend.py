"""Check a backend on one set of inputs: each node, the untouched model, then groups of nodes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from leantensor.arrays.heap import give_back_freed_memory
from leantensor.auditor.checks import outputs
from leantensor.auditor.checks.chains import chains_of
from leantensor.auditor.checks.fusions import FusionSearch
from leantensor.auditor.checks.impact import backend_impacts
from leantensor.auditor.checks.nodes import Survey, check_nodes, survey_nodes
from leantensor.auditor.checks.outputs import Trial, run_whole
from leantensor.auditor.checks.overflow import check_overflow
from leantensor.auditor.findings import Beside, Checked, Fault, Finding, Progress, Ran, Remark
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.envelope import judge_outputs
from leantensor.auditor.report.phrases import REFERENCE
from leantensor.auditor.subject import Subject

_MOST_NARROWED_SUSPECTS = 6  # each costs the backend one more compilation
_FEW_NODES = 64
_OUTSIDE = "The untouched model does not give what its recorded run does."
_UNEXPLAINED = "No culprit accounts for all that is wrong with the outputs."


class Effort(NamedTuple):
    repeat_seconds: float = outputs.REPEAT_SECONDS
    known: frozenset[str] = frozenset()  # culprits, for which no search is made again
    with_drift: bool = True  # The accumulated errors cost one more run of each node.
    ranks_losses: bool = True  # That costs ten more runs of the model.


def check_backend(subject: Subject, progress: Progress, effort: Effort) -> Iterator[Finding]:
    """With the strongest evidence that the runtime offers."""
    has_pieces, known = subject.offers == "pieces", effort.known
    if has_pieces:
        with_drift = effort.with_drift and not subject.converts_pieces
        search_body = partial(_search_body, progress)
        survey = yield from check_nodes(subject, progress, search_body, with_drift=with_drift)
    else:
        survey = survey_nodes(subject)
    # Only now is it known how long the reference took, and so how long to wait.
    progress("running the untouched model", 0, 1)
    give_back_freed_memory()  # for the runtime's copy of the model
    trial = run_whole(subject, survey, effort.repeat_seconds)
    yield from outputs.describe_outputs(subject, survey, trial)
    yield Ran(trial.got or {})
    yield Beside(trial.got or {}, {x: survey.expected[x] for x in trial.outcomes}, REFERENCE)
    yield from survey.over_nan

    blamed = {*survey.faulty, *known}
    if survey.has_infinite_halves:
        yield from _noting(blamed, check_overflow(subject, survey.expected, trial.got, progress))
    if not has_pieces:
        yield from [Remark(_OUTSIDE, "unexplained")] * trial.is_wrong
        yield from outputs.describe_far_off(subject, trial.far_off, set())
        return
    if trial.got is None:
        yield from _noting(blamed, survey.refusals)
    yield from _noting(blamed, outputs.blame_floors(subject, survey, trial))
    if narrowed := survey.narrowed()[1]:
        progress("measuring impact", 0, 1)
        expected = {name: survey.expected[name] for name in trial.outcomes}
        yield from backend_impacts(subject, expected, narrowed[:_MOST_NARROWED_SUSPECTS])

    if trial.got is None and any(x.culprit.kind == "model" for x in survey.refusals):
        return  # No runtime can run it, so there is no fused run to examine.
    if trial.is_wrong and survey.contradictions:
        undeclared = subject.undeclaring(survey.contradictions)
        if not (again := run_whole(undeclared, survey)).is_wrong:
            yield from _blame_declarations(subject, survey)
            subject, trial = undeclared, again
    if known and subject.program.downstream(known) >= trial.wrong:
        trial = trial._replace(varies=False)  # If that is a race, it has been named.
    if trial.is_wrong or trial.far_off or _differs_in_doubt(subject, survey, trial):
        yield from _search(subject, survey, trial, blamed, progress)
    if survey.is_coarse and trial.got is not None:
        left_out = blamed | survey.unjudged
        search = FusionSearch(subject, survey, lambda x: x not in left_out, progress)
        yield from search.groups_within(chains_of(subject, survey))


def _search_body(
    progress: Progress, samples: Sequence[Subject], outer: Survey, is_wrong: bool
) -> Iterator[Finding]:
    blamed = set(outer.unjudged)
    for at, body in enumerate(samples if is_wrong else samples[-1:]):
        survey = replace(survey_nodes(body), loose=outer.loose, faulty=outer.faulty)
        survey.errors = outer.errors
        search = FusionSearch(body, survey, lambda x: x not in blamed, progress)
        if is_wrong and not search.the_rest_is_right():
            yield from _noting(blamed, search.groups())
        if not at:
            yield from _noting(blamed, search.groups_within(chains_of(body, survey)))


def _noting(blamed: set[str], findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        if isinstance(finding, Fault):
            blamed.update(finding.culprit.nodes, finding.culprit.span)
        yield finding


def _blame_declarations(subject: Subject, survey: Survey) -> Iterator[Fault]:
    """Those that the model is right without, and wrong with."""

    def spoil(kept: Iterable[str]) -> bool:
        return run_whole(subject.undeclaring(survey.contradictions.keys() - kept), survey).is_wrong

    return (survey.contradictions[x] for x in minimise(list(survey.contradictions), spoil))


def _differs_in_doubt(subject: Subject, survey: Survey, trial: Trial) -> bool:
    """Whether an output behind an unchecked node leaves the nodes around it to be cleared."""
    doubted = {name: x for name, x in survey.expected.items() if name not in trial.outcomes}
    outcomes = judge_outputs(
        subject, trial.got or {}, doubted, replace(survey.leeway, loose=frozenset()), 0
    )
    missing = set(subject.outputs) - survey.expected.keys()
    return bool(missing) or any(x.status == "differs" for x in outcomes.values())


def _search(
    subject: Subject, survey: Survey, trial: Trial, blamed: set[str], progress: Progress
) -> Iterator[Finding]:
    """Look for what the faults so far do not account for."""
    has_failed, seconds = trial.got is None, outputs.REPEAT_SECONDS * trial.varies
    # A narrower type only widens what a group may be off by, unless a node overflows it.
    tolerable = {name for name in survey.narrowed()[1] if survey.errors[name] < math.inf}
    left_out = survey.unjudged | (survey.unrunnable if has_failed else set())

    def is_usable(name: str) -> bool:
        return name not in left_out and (name not in blamed or name in tolerable)

    def noting(findings: Iterable[Finding]) -> Iterator[Finding]:
        for finding in _noting(blamed, findings):
            nodes = finding.culprit.nodes if isinstance(finding, Fault) else []
            tolerable.difference_update(nodes)
            # A node that goes wrong only under a false declaration is not the runtime's fault.
            declared = (x for x in survey.contradictions.values() if x.culprit.nodes == nodes)
            yield next(declared, finding)

    is_rest_right = True
    for is_declared in (False, True) if trial.is_wrong else (False,):
        if (variant := subject.as_declared() if is_declared else subject) is None:
            continue
        was_explained = bool(trial.far_off) and not trial.is_wrong
        search = FusionSearch(
            variant,
            survey,
            is_usable,
            progress,
            failing_counts=has_failed,
            seconds=seconds,
            is_hasty=was_explained and len(subject.nodes) > 4 * _FEW_NODES,
        )
        is_racing = trial.varies and bool(trial.wrong) and not is_declared
        if is_racing or (is_declared and not search.the_rest_is_right()):
            yield from noting(_look_again(variant, blamed, is_declared, seconds, progress))
        # Over a whole model, rounding may explain what it does not over a few nodes.
        if (trial.far_off and not is_declared) or not search.the_rest_is_right():
            yield from noting(search.groups(_FEW_NODES if was_explained else math.inf))
            is_rest_right &= was_explained or search.the_rest_is_right()

    behind_faults = subject.program.downstream(blamed)
    is_excused = bool(blamed or survey.unrunnable) if has_failed else behind_faults >= trial.wrong
    if not (is_rest_right and is_excused):
        yield Remark(_UNEXPLAINED, "unexplained")
    yield from outputs.describe_far_off(subject, trial.far_off, behind_faults)


def _look_again(
    subject: Subject, blamed: set[str], is_declared: bool, seconds: float, progress: Progress
) -> Iterator[Finding]:
    """The nodes that go wrong only in some runs, or only with the model's own shapes."""
    for finding in check_nodes(subject, progress, None, 2 * seconds):
        if isinstance(finding, Fault) and finding.culprit.nodes[0] not in blamed:
            when = "only with the shapes that the model declares, " * is_declared
            culprit = replace(finding.culprit, message=when + finding.culprit.message)
            if is_declared and culprit.cause == "wrong_result":
                culprit = replace(culprit, cause="wiring")
            yield replace(finding, culprit=culprit)
        elif isinstance(finding, Checked) and finding.result.status == "faulty":
            yield finding
