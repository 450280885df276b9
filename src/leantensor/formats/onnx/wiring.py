"""What the inputs and outputs of a decoder or of an encoder are for, going by their names."""

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.auditor.tasks import is_cache
from leantensor.feeds.checks import check_values
from leantensor.graph.free_axes import derived_axes, derived_sizes
from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names
from leantensor.program.values import TensorSpec, Values, format_shape

SWITCH = "use_cache_branch"
# The names that exporters use, by the one that transformers has.
_ALIASES = {
    "input_ids": ("decoder_input_ids", "tokens", "input"),
    "attention_mask": ("decoder_attention_mask",),
    "position_ids": ("positions",),
    "input_features": ("audio_features",),
    "encoder_hidden_states": ("encoder_outputs",),
}
_NO_CACHE = ("cache_position", SWITCH, "past_sequence_length", "past_seq_len")
_PREFIX = re.compile(
    r"past_key_values|present_key_values|past|presents?|_?(in|out)(put)?$|^(in|out|new)_"
)


class Wiring:
    """Of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.specs = graph, {x.name: x for x in graph.inputs}
        self.caches = [x for x in self.specs if is_cache(x) and x not in _NO_CACHE]

    @property
    def logits(self) -> str:
        others = [x for x in self.graph.output_names if not is_cache(x)]
        return next((x for x in others if "logit" in x.lower()), (others or [""])[0])

    def name_of(self, role: str) -> str | None:
        return next((x for x in (role, *_ALIASES.get(role, ())) if x in self.specs), None)

    def fed(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Those that it has an input for, by its names and in its types."""
        named = {name: x for role, x in arrays.items() if (name := self.name_of(role))}
        if len(self.specs) == 1 and not named:  # whatever it calls its one input
            (only,) = self.specs.values()
            fitting = (
                x for x in arrays.values() if only.shape is None or x.ndim == len(only.shape)
            )
            named = dict(zip([only.name], fitting, strict=False))
        return {name: self._typed(name, x) for name, x in named.items()}

    def checked(self, feeds: Values, model: str) -> Values:
        """Each on its own, since an empty cache shares the names of its axes with full ones."""
        if missing := [x for x in self.specs if x not in feeds]:
            raise ValueError(
                f"{model} takes {list_names(missing)}, which prompts, text, images and audio do "
                "not give; audit it with --inputs"
            )
        return {name: check_values(self.specs, {name: x})[name] for name, x in feeds.items()}

    def empty_cache(self, name: str, rows: int, room: int) -> Array:
        spec = self.specs[name]
        if spec.shape is None or spec.dtype is None:
            raise ValueError(
                f"the cache {name!r} has no declared shape, so no empty one can be made"
            )
        sizes = [self._size(spec, axis) for axis in range(len(spec.shape))]
        free = [axis for axis, x in enumerate(sizes) if x is None]
        named = [x for x in free if "batch" in str(spec.shape[x]).lower()]
        batch = next(iter(named or [x for x in free if x < 2 and (len(free) > 1 or not x)]), None)
        if len([x for x in free if x != batch]) > 1:
            raise ValueError(
                f"the cache {name!r} is {format_shape(spec.shape)}, which leaves more open than "
                "its batch and its length; audit it with --inputs"
            )
        shape = [
            rows if axis == batch else room if x is None else x for axis, x in enumerate(sizes)
        ]
        return np.zeros(shape, spec.dtype)

    def _size(self, spec: TensorSpec, axis: int) -> int | None:
        dim = (spec.shape or ())[axis]
        by_axis, by_name = self._derived
        return (
            dim if isinstance(dim, int) else by_axis.get((spec.name, axis), by_name.get(dim or ""))
        )

    @cached_property
    def _derived(self) -> tuple[dict[tuple[str, int], int], dict[str, int]]:
        return derived_axes(self.graph), derived_sizes(self.graph)

    def _typed(self, name: str, value: Array) -> Array:
        spec = self.specs[name]
        rank = value.ndim if spec.shape is None else len(spec.shape)
        if rank > value.ndim:  # a scalar as a vector, or positions for each of several axes
            front = [
                x if isinstance(x, int) else 1 for x in (spec.shape or ())[: rank - value.ndim]
            ]
            value = np.broadcast_to(value, (*front, *value.shape))
        return np.asarray(value, value.dtype if spec.dtype is None else spec.dtype, order="C")


def cache_key(name: str) -> tuple[str, ...]:
    """The same for the output that gives a cache, and the input that takes it back."""
    return tuple(sorted(re.findall(r"[a-z]+|\d+", _PREFIX.sub("", name.lower()))))


def is_of_the_source(name: str) -> bool:
    """Such a cache is computed once, and later calls give only a placeholder for it."""
    return bool({"encoder", "cross"}.intersection(cache_key(name)))
