"""Other inputs, on which what a tracer has baked in would show."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from leantensor.auditor.findings import Remark
from leantensor.auditor.numerics.noise import has_nan
from leantensor.graph.structure import Graph
from leantensor.program.errors import one_line
from leantensor.torch.audits.eager.invocation import Recording
from leantensor.torch.audits.exported.blame import escapes_of

Variant = tuple[str, Recording]

_FEW_VALUES = 3  # then it is a mask or a flag, which other values would make meaningless
_MOST_OTHER_VALUES = 3
_GROWING: tuple[Callable[[int], int], ...] = (lambda n: 2 * n + 1, lambda n: 2 * n, lambda n: n + 1)
_SHRINKING: tuple[Callable[[int], int], ...] = (lambda n: max(n // 2, min(n, 2)),)
_OTHER_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "negated": lambda x: -x,
    "scaled by 1/16": lambda x: x / 16,
    "scaled by 16": lambda x: x * 16,
    "made positive": lambda x: x.abs() + 1,
    "made negative": lambda x: -x.abs() - 1,
}
_OTHER_INTEGERS: dict[str, Callable[[Tensor], Tensor]] = {
    "without its largest value": lambda x: x.clamp(max=x.unique()[-2]),
    "without its smallest value": lambda x: x.clamp(min=x.unique()[1]),
}


def other_sizes(
    graph: Graph, pairs: Mapping[str, str], run: Recording
) -> Iterator[Variant | Remark]:
    """The open axes, once longer and once shorter; one at a time if the module insists."""
    named = run.invocation.named()
    axes: dict[Any, list[tuple[str, int]]] = {}
    for spec in (x for x in graph.inputs if pairs[x.name] in run.tape.inputs):
        for axis, dim in enumerate(spec.shape or ()):
            if not isinstance(dim, int) and (size := named[pairs[spec.name]].shape[axis]):
                axes.setdefault(dim or size, []).append((pairs[spec.name], axis))
    refusals: list[str] = []

    def attempt(dims: list[Any], resize: Callable[[int], int]) -> Variant | None:
        changed: dict[str, Tensor] = {}
        for path, axis in (x for dim in dims for x in axes[dim]):
            if (size := resize(named[path].shape[axis])) != named[path].shape[axis]:
                changed[path] = _resized(changed.get(path, named[path]), axis, size)
        other = _rerun(run, changed, refusals) if changed else None
        label = ", ".join(f"{path} as {list(x.shape)}" for path, x in changed.items())
        return (label, other) if other else None

    def first(dims: list[Any], ways: tuple[Callable[[int], int], ...]) -> Variant | None:
        return next(filter(None, (attempt(dims, way) for way in ways)), None)

    untried = set(axes)
    for ways in (_GROWING, _SHRINKING):
        if together := first(list(axes), ways):
            untried.clear()
            yield together
        for dim in axes if not together and len(axes) > 1 else ():
            if alone := first([dim], ways):
                untried.discard(dim)
                yield alone
    for path, axis in (axes[dim][0] for dim in axes if dim in untried):
        yield Remark(
            f"The file leaves axis {axis} of {path} open, but the module refused the other sizes "
            f"that were tried ({refusals[-1]})."
        )


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """It repeats its own values, so that indices and masks stay valid."""
    places = torch.arange(size, device=tensor.device)
    old = tensor.shape[axis]
    longer = tensor.detach().index_select(axis, places % old)
    if tensor.is_floating_point() and _is_data(tensor):  # or a mean over the axis would not change
        longer.movedim(axis, -1).mul_(0.75 ** (places // old))
    return longer


def other_values(run: Recording) -> Iterator[Variant | Remark]:
    """Inputs on which Python reads other values from the tensors, if it reads any."""
    escapes = escapes_of(run)
    reads = {name for x in escapes for name in x.reads}
    sources = reads.union(*(x.reads for x in run.subject().program.upstream(reads)))
    known = {(x.place, repr(x.value)) for x in escapes}
    unmoved, found = dict.fromkeys(x.place for x in escapes), 0
    named = run.invocation.named()
    for path, name in run.tape.inputs.items():
        if name not in sources or named[path].is_complex() or not _is_data(named[path]):
            continue
        changes = _OTHER_FLOATS if named[path].is_floating_point() else _OTHER_INTEGERS
        for how, change in changes.items():
            other = _rerun(run, {path: change(named[path].detach())}, [])
            seen = {(x.place, repr(x.value)) for x in escapes_of(other)} - known if other else set()
            is_news = found < _MOST_OTHER_VALUES or any(place in unmoved for place, _ in seen)
            if other and seen and is_news:
                known, found = known | seen, found + 1
                unmoved = {x: None for x in unmoved if x not in dict(seen)}
                yield f"{path} {how}", other
    for place in list(unmoved)[:_MOST_OTHER_VALUES]:
        yield Remark(
            f"Python reads a tensor's value at {place.source}, which a tracer would bake in. No "
            "input that was tried changes that value."
        )


def _is_data(tensor: Tensor) -> bool:
    count = len(tensor.detach().unique())
    return count >= _FEW_VALUES or (
        count == tensor.numel() and (count > 1 or tensor.is_floating_point())
    )


def _rerun(run: Recording, changed: Mapping[str, Tensor], refusals: list[str]) -> Recording | None:
    named = run.invocation.named()
    arguments = run.invocation.arguments.copied({id(named[path]): x for path, x in changed.items()})
    try:
        other = replace(run.invocation, arguments=arguments).record()
    except Exception as error:  # the module need not accept what was made up for it
        refusals.append(one_line(error))
        return None
    if other.results.keys() != run.results.keys():
        refusals.append("it gives other outputs")
    elif any(has_nan(x) and not has_nan(run.results[n]) for n, x in other.results.items()):
        refusals.append("it gives NaN")
    else:
        return other
    return None
