"""Audit the planned sets, and keep only what is new."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, tee

from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.explore.plan import Attempt, SetPlanner
from leantensor.auditor.explore.shrinking import shrunk
from leantensor.auditor.explore.space import RefusedError, Space
from leantensor.auditor.findings import Explored, Fault, Finding, Progress, Remark, SafeLevels
from leantensor.auditor.report.data import Exploration, FailingSet
from leantensor.auditor.report.evidence import FoundInputs
from leantensor.program.values import Values

_SHRINKS, _SHRINKS_IF_HEAVY, _MOST_SHRUNK_SETS = 24, 5, 4
_SHORT = 64
# A quantised model is calibrated on real inputs, and cannot take others of another size.
_OUT_OF_RANGE = ("saturation", "wiped_out")


class InputSearch:
    def __init__(self, space: Space, count: int, seed: int, progress: Progress) -> None:
        self._space, self._count, self._progress = space, count, progress
        progress("planning the search for inputs", 0, 1)
        self._planner = SetPlanner(space, seed)
        self._blamed: set[object] = set()
        self._labels: list[str] = []
        self._sizes = {dim: {size} for dim, size in space.free.items()}
        self._failing: list[tuple[FailingSet, FoundInputs]] = []
        self._has_unexplained = False

    @property
    def has_other_start(self) -> bool:
        """Whether the model cannot take the generated set, for which another then stands."""
        return self._planner.start is not None

    def findings(self, earlier: Sequence[Finding]) -> Iterator[Finding]:
        space, planner = self._space, self._planner
        self._note(earlier)
        if start := planner.start:
            found = list(space.check(self._checks(), start.feeds, self._progress))
            yield from (x for x in found if not (isinstance(x, Fault) or _is_unexplained(x)))
            yield from self._of_one(start, found)
        attempts, ahead = tee(islice(planner.attempts(), self._count - bool(start)))
        sets = (x.feeds for x in ahead)
        checks = (
            space.check_all(self._checks, sets)
            if space.check_all
            else (space.check(self._checks(), x, self._quiet) for x in sets)
        )
        yield self._so_far()
        for attempt, findings in zip(attempts, checks, strict=True):
            self._quiet()
            yield from self._of_one(attempt, list(findings))
        yield self._so_far()

    def _checks(self) -> Checks:
        return Checks.brief(x for x in self._blamed if isinstance(x, str))

    def _quiet(self, *_: object) -> None:
        self._progress("searching for inputs", len(self._labels), self._count)

    def _of_one(self, attempt: Attempt, found: list[Finding]) -> Iterator[Finding]:
        space, faults = self._space, [x for x in found if isinstance(x, Fault)]
        fresh = (x for x in faults if self._blamed.isdisjoint(x.culprit.nodes))
        sizes = space.sizes_of(attempt.feeds)
        # Runtimes rightly refuse much that is too short, such as to be padded by reflection.
        is_short = any(sizes[dim] < min(size, _SHORT) for dim, size in space.free.items())
        refused = (x for x in fresh if _is_unfit(x) or (is_short and x.culprit.cause == "refusal"))
        if unfit := next(refused, None):
            self._planner.refusals[f"{unfit.culprit.nodes[0]!r} cannot take them"] += 1
            return
        self._labels.append(space.label_of(*attempt) or attempt.how)
        for dim, seen in self._sizes.items():
            seen.add(sizes[dim])
        if news := self._news(found):
            feeds = attempt.feeds
            is_steady = all(x.culprit.cause != "race" for x in news if isinstance(x, Fault))
            if is_steady and len(self._failing) < _MOST_SHRUNK_SETS:
                feeds, found = self._shrunk(feeds, found, _marks(news))
            yield from self._reported(Attempt(feeds, attempt.how), found)
        yield self._so_far()

    def _shrunk(
        self, feeds: Values, found: list[Finding], marks: set[object]
    ) -> tuple[Values, list[Finding]]:
        left = _SHRINKS if self._planner.is_light else _SHRINKS_IF_HEAVY

        def fails(other: Values) -> bool:
            nonlocal left, found
            if (left := left - 1) < 0:
                return False
            self._progress("shrinking an input that shows a fault", 0, 1)
            try:
                self._planner.look_at(other)
            except RefusedError:
                return False
            again = list(self._space.check(self._checks(), other, lambda *_: None))
            is_same = _marks(self._news(again)) == marks
            found = again if is_same else found
            return is_same

        return shrunk(self._space, feeds, fails), found

    def _reported(self, attempt: Attempt, found: list[Finding]) -> Iterator[Finding]:
        label = self._space.label_of(*attempt) or attempt.how or "the first set"
        label += f" ({len(self._failing) + 1})" * any(x.label == label for x, _ in self._failing)
        self._failing.append((FailingSet(label=label), self._space.kept(attempt.feeds)))
        for x in (news := self._news(found)):
            if isinstance(x, Fault):
                yield replace(x, culprit=replace(x.culprit, found_on=label), input_set=label)
            else:
                yield x._replace(text=f"On {label}, which the search made up: {x.text}")
        yield from (x for x in found if isinstance(x, SafeLevels))
        self._note(news)

    def _news(self, found: Iterable[Finding]) -> Sequence[Fault | Remark]:
        found = list(found)
        faults = [x for x in found if isinstance(x, Fault) and not x.is_provisional]
        news = [x for x in faults if self._blamed.isdisjoint(_places(x)) and not _is_unfit(x)]
        if news or self._has_unexplained:
            return news
        return [x for x in found if isinstance(x, Remark) and _is_unexplained(x)][:1]

    def _note(self, found: Iterable[Finding]) -> None:
        for x in found:
            self._has_unexplained |= _is_unexplained(x)
            self._blamed.update([*_places(x), *x.culprit.span] if isinstance(x, Fault) else ())

    def _so_far(self) -> Explored:
        cases = sorted((f"{op}: {case.name}", x) for (op, case), x in self._planner.cases.items())
        axes = self._space.axes
        names = (
            x if isinstance(x, str) else "axis {1} of {0}".format(*axes[x][0]) for x in self._sizes
        )
        result = Exploration(
            sets=list(self._labels),
            replaces_first=self.has_other_start,
            skipped=self._planner.refusals.total(),
            reasons=[reason for reason, _ in self._planner.refusals.most_common(3)],
            sizes=dict(zip(names, map(sorted, self._sizes.values()), strict=True)),
            reached=[name for name, x in cases if x],
            unreached=[name for name, x in cases if not x],
            failing=[x for x, _ in self._failing],
        )
        return Explored(result, [x for _, x in self._failing])


def _is_unexplained(finding: Finding) -> bool:
    return isinstance(finding, Remark) and finding.allows == "unexplained"


def _is_unfit(fault: Fault) -> bool:
    kind, cause = fault.culprit.kind, fault.culprit.cause
    return not fault.is_provisional and (
        cause in _OUT_OF_RANGE or (kind, cause) == ("model", "cannot_run")
    )


def _places(fault: Fault) -> list[object]:
    """One line of an export may break at other nodes on other inputs."""
    x = fault.culprit
    return [*x.nodes, *[(x.module, x.source)] * bool(x.kind == "export" and x.source)]


def _marks(news: Iterable[Fault | Remark]) -> set[object]:
    return {(x.culprit.cause, x.culprit.nodes[0]) if isinstance(x, Fault) else None for x in news}
