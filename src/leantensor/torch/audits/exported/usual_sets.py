"""The part of the search that every export gets: sets that show what a tracer has baked in."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from leantensor.auditor.explore.space import RefusedError, Space
from leantensor.auditor.explore.variations import VALUES
from leantensor.auditor.findings import Remark
from leantensor.auditor.numerics.noise import has_nan
from leantensor.program.values import Values
from leantensor.torch.audits.eager.invocation import Recording
from leantensor.torch.audits.exported.blame import escapes_of
from leantensor.torch.audits.sets import recording_on

Labelled = tuple[str, Recording]
Resize = Callable[[int], int]

_MOST_OTHER_VALUES = 3
_GROWING: tuple[Resize, ...] = (lambda n: 2 * n + 1, lambda n: 2 * n, lambda n: n + 1)
_SHRINKING: tuple[Resize, ...] = (lambda n: max(n // 2, min(n, 2)),)
_MOVING = ("negated", "scaled by", "made positive", "made negative", "without its")


def other_sizes(space: Space, run: Recording) -> Iterator[Labelled | Remark]:
    """The open axes, once longer and once shorter; one at a time if the module insists."""
    free, refusals = space.free, list[str]()

    def first(dims: list[Hashable], ways: tuple[Resize, ...]) -> Labelled | None:
        for resize in ways:
            feeds = space.resized(space.example, {x: resize(free[x]) for x in dims})
            if (label := space.label_of(feeds)) and (other := _rerun(run, feeds, refusals)):
                return label, other
        return None

    untried = set(free)
    for ways in (_GROWING, _SHRINKING):
        if together := first(list(free), ways):
            untried.clear()
            yield together
        for dim in free if not together and len(free) > 1 else ():
            if alone := first([dim], ways):
                untried.discard(dim)
                yield alone
    for path, axis in (space.axes[dim][0] for dim in free if dim in untried):
        yield Remark(
            f"The file leaves axis {axis} of {path} open, but the module refused the other sizes "
            f"that were tried ({refusals[-1]})."
        )


def other_values(space: Space, run: Recording) -> Iterator[Labelled | Remark]:
    """Inputs on which Python reads other values from the tensors, if it reads any."""
    escapes = escapes_of(run)
    reads = {name for x in escapes for name in x.reads}
    sources = reads.union(*(x.reads for x in run.subject().program.upstream(reads)))
    known = {(x.place, repr(x.value)) for x in escapes}
    unmoved, found = dict.fromkeys(x.place for x in escapes), 0
    for path, use in (x for x in space.uses.items() if run.tape.inputs.get(x[0]) in sources):
        for change in (x for x in VALUES if use in x.uses and x.label.startswith(_MOVING)):
            values = change.of(space.example[path], use, np.random.default_rng(0))
            other = _rerun(run, {path: values}, [])
            seen = {(x.place, repr(x.value)) for x in escapes_of(other)} - known if other else set()
            is_news = found < _MOST_OTHER_VALUES or any(place in unmoved for place, _ in seen)
            if other and seen and is_news:
                known, found = known | seen, found + 1
                unmoved = {x: None for x in unmoved if x not in dict(seen)}
                yield f"{path} {change.label}", other
    for place in list(unmoved)[:_MOST_OTHER_VALUES]:
        yield Remark(
            f"Python reads a tensor's value at {place.source}, which a tracer would bake in. No "
            "input that was tried changes that value."
        )


def _rerun(run: Recording, feeds: Values, refusals: list[str]) -> Recording | None:
    try:
        other = recording_on(run.invocation, feeds)
    except RefusedError as error:
        refusals.append(str(error))
        return None
    if other.results.keys() != run.results.keys():
        refusals.append("it gives other outputs")
    elif any(has_nan(x) and not has_nan(run.results[n]) for n, x in other.results.items()):
        refusals.append("it gives NaN")
    else:
        return other
    return None
