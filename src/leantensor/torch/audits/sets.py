"""The sets of arguments that an audit of a module runs on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.explore.space import Axes, Space, declared_axes, refusing
from leantensor.auditor.findings import Finding, Progress
from leantensor.feeds.sets import Feeds, Inputs, given_sets
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Values
from leantensor.torch.audits.eager.invocation import Invocation, Recording
from leantensor.torch.audits.values import Arguments, is_plain, to_array, to_tensor

ArgumentSets = Inputs | Sequence[tuple[Any, ...]]


def argument_sets(
    target: Callable[..., Any],
    example: Arguments,
    inputs: ArgumentSets | None,
    paths: Mapping[str, str] | None = None,
) -> list[tuple[str, Callable[[], Arguments]]]:
    """Each set's label, and a function that loads it.

    A mapping or a file replaces the example's tensors. It names them by their paths in the
    arguments, or as the keys of `paths` do.
    """
    if inputs is None:
        return [("the given inputs", lambda: example)]
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(x, tuple) for x in inputs):
        return [
            (f"inputs[{at}]", partial(Arguments, x, example.kwargs)) for at, x in enumerate(inputs)
        ]
    named = {n: x for n, x in example.named(target).items() if isinstance(x, Tensor)}
    tensors = {n: named[x] for n, x in paths.items() if x in named} if paths else named

    def load(feeds: Callable[[], Feeds]) -> Arguments:
        pairs = ((tensors[name], value) for name, value in feeds().items())
        return example.copied({id(x): _like(x, value) for x, value in pairs})

    specs = (
        TensorSpec(
            n,
            None if x.is_floating_point() or x.is_complex() else to_array(x).dtype,
            None if x.is_complex() else (None,) * x.ndim,
        )
        for n, x in tensors.items()
    )
    sets = given_sets(Program(inputs=tuple(specs)), inputs)  # type: ignore[arg-type]
    return [(label, partial(load, feeds)) for label, feeds in sets]


def _like(example: Tensor, value: Any) -> Tensor:
    """A complex tensor may be given as pairs of real numbers."""
    is_paired = example.is_complex() and np.isrealobj(value) and value.shape[example.ndim :] == (2,)
    tensor = to_tensor(value, example.device, is_paired)
    return tensor.to(example.dtype).requires_grad_(example.requires_grad)


def space_of(
    example: Invocation,
    check: Callable[[Checks, Arguments, Progress], Iterable[Finding]],
    axes: Callable[[Values], Axes] | None = None,
) -> Space:
    """`example` is of the code that decides what may be given. By default any size may change."""
    tensors = {n: x for n, x in example.named().items() if isinstance(x, Tensor) and is_plain(x)}
    arrays = {name: to_array(x) for name, x in tensors.items()}
    specs = (TensorSpec(n, None, (None,) * x.ndim) for n, x in tensors.items())
    return Space(
        arrays,
        axes(arrays) if axes else declared_axes(specs, arrays),
        lambda checks, feeds, progress: check(
            checks, with_feeds(example, feeds).arguments, progress
        ),
        lambda feeds: [recording_on(example, feeds).subject()],
    )


def with_feeds(example: Invocation, feeds: Values) -> Invocation:
    named = example.named()
    tensors = {id(named[path]): _like(named[path], x) for path, x in feeds.items()}
    return replace(example, arguments=example.arguments.copied(tensors))


def recording_on(example: Invocation, feeds: Values) -> Recording:
    """Raises RefusedError."""
    with refusing():
        return with_feeds(example, feeds).record()
