"""Run nodes on a backend, each on the reference's inputs, so that no error reaches another."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from leantensor.auditor.findings import Figure
from leantensor.auditor.numerics.deviation import are_alike, output_error
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.auditor.time_limit import Helpers, end_if_abandoned
from leantensor.program.errors import BackendCrashError, BackendError
from leantensor.program.interpreter import last_uses
from leantensor.program.values import Value, count_bytes

_WINDOW_BYTES = 48 * 2**20
_WINDOW_NODES = 256
_LARGER_IF_COSTLY = 10

# The results of one run or more, or why there are none. None if the backend was not asked.
Answer = list[Results] | BackendError | None


def windows(steps: Iterable[Step], is_costly: bool = False) -> Iterator[list[Step]]:
    """Runs of steps that are small enough to hold at once."""
    window: list[Step] = []
    held, scale = 0, _LARGER_IF_COSTLY if is_costly else 1
    for step in steps:
        size = count_bytes(step.operands) + 2 * count_bytes(step.results)
        if window and (held + size > scale * _WINDOW_BYTES or len(window) == scale * _WINDOW_NODES):
            yield window
            window, held = [], 0
        window.append(step)
        held += size
    if window:
        yield window


def replayed(
    subject: Subject, steps: Iterable[Step], seconds: float, *, with_drift: bool
) -> Generator[tuple[Step, Answer] | Figure, None, None]:
    """In order. The backend works on some windows while the reference computes the next."""
    drift = Drift(subject) if with_drift else None
    begun = deque[tuple[Future[Any], Future[Any]]]()

    def ask(window: list[Step]) -> list[tuple[Step, Answer]]:
        return list(replay(subject, window, set(), seconds))

    def follow(window: list[Step], *before: Future[Any]) -> list[Figure]:
        for x in before:
            Helpers.wait(x)
        return list(drift.follow(window)) if drift else []

    def finish() -> Iterator[Any]:
        return (x for future in begun.popleft() for x in _emptied(Helpers.wait(future)))

    with Helpers(2 * subject.width + 2, subject.cancel) as helpers:
        for window in windows(steps, subject.is_costly):
            if subject.width and (begun or window[-1].node is not subject.nodes[-1]):
                asked = helpers.start(ask, window)
                earlier = [x[1] for x in list(begun)[-1:]]
                begun.append((asked, helpers.start(follow, window, asked, *earlier)))
                del asked, earlier
            else:
                yield from ask(window)
                yield from follow(window)
            del window
            yield from finish() if len(begun) > subject.width else ()
        while begun:
            yield from finish()


def _emptied(items: list[Any]) -> Iterator[Any]:
    items.reverse()
    while items:
        yield items.pop()


def replay(
    subject: Subject, window: Sequence[Step], crashed: set[str], seconds: float = 0.0
) -> Iterator[tuple[Step, Answer]]:
    """Each step with its answer. A node that crashes joins `crashed`, and is not run again."""
    # A random node's results prove nothing, but a crash does. A borrowed one has been run.
    asked = [x for x in window if x.results is not None and (x.is_random or not x.doubt)]
    answers = {id(step): answer for step, answer in _ask(subject, asked, crashed, seconds)}
    for step in window:
        if id(step) in answers or step.node.name not in crashed:
            yield step, answers.pop(id(step), step.failure)


def _ask(
    subject: Subject, steps: Sequence[Step], crashed: set[str], seconds: float
) -> Iterator[tuple[Step, Answer]]:
    end_if_abandoned()
    steps = [step for step in steps if step.node.name not in crashed]
    try:
        runs = subject.run_apart(steps, seconds) if steps else []
    except BackendError as error:
        failure = type(error)(str(error))  # without frames and their tensors
    else:
        yield from ((step, [run[at] for run in runs]) for at, step in enumerate(steps))
        return
    is_crash = isinstance(failure, BackendCrashError)
    if len(steps) == 1:
        crashed.update([steps[0].node.name] if is_crash else [])
        yield steps[0], failure
        return
    # One node that the backend refuses must not cost the others their check. Halving would pay
    # for a crash or a hang at every level, so then each node runs alone.
    size = 1 if is_crash else (len(steps) + 1) // 2
    for start in range(0, len(steps), size):
        yield from _ask(subject, steps[start : start + size], crashed, seconds)


class Drift:
    """Runs the backend on its own results with every tensor exposed, as comparing dumps would."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._dead = dict(zip(subject.nodes, last_uses(subject.nodes), strict=True))
        self._theirs: dict[str, Value] = {}

    def follow(self, window: Sequence[Step]) -> Iterator[Figure]:
        steps = [x for x in window if not x.doubt and x.node.reads]
        values = {name: value for step in steps for name, value in step.values.items()}
        constants = {name for step in steps for name in step.constants}
        got = {}
        if steps and not self._subject.has_hung:  # it is not worth waiting for another hang
            piece = self._subject.piece([x.node for x in steps], values | self._theirs, constants)
            with suppress(BackendError):  # the replay says why; go on from the reference's values
                (got,) = piece.run()
        for step in steps if got else ():
            yield Figure("accumulated_error", step.node.name, output_error(got, step.written))
            for name, ours in step.written.items():
                if are_alike(got[name], ours) and got[name].dtype == ours.dtype:
                    self._theirs[name] = got[name]
        for name in (name for step in window for name in self._dead[step.node]):
            self._theirs.pop(name, None)
