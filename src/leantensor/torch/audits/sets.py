"""The sets of arguments that an audit of a module runs on."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from leantensor.feeds.sets import Feeds, Inputs, given_sets
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec
from leantensor.torch.audits.values import Arguments, to_array, to_tensor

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
            (None,) * x.ndim,
        )
        for n, x in tensors.items()
    )
    sets = given_sets(Program(inputs=tuple(specs)), inputs)  # type: ignore[arg-type]
    return [(label, partial(load, feeds)) for label, feeds in sets]


def _like(example: Tensor, value: Any) -> Tensor:
    return to_tensor(value, example.device).to(example.dtype).requires_grad_(example.requires_grad)
