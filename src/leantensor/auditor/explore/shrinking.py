"""Make a set that shows a fault smaller, and more like the example."""

from collections.abc import Callable

import numpy as np

from leantensor.auditor.explore.space import Space
from leantensor.program.values import Value, Values


def shrunk(space: Space, feeds: Values, fails: Callable[[Values], bool]) -> Values:
    """`fails` costs an audit, and may stop saying yes when it has had enough."""

    def keeps(other: Values) -> bool:
        nonlocal feeds
        if does_fail := fails(other):
            feeds = other
        return does_fail

    def plain(name: str) -> Value:
        return space.resized(space.example, space.sizes_of(feeds))[name]

    def changed() -> list[str]:
        arrays = (x for x in feeds.items() if isinstance(x[1], np.ndarray))
        return [name for name, x in arrays if x.tobytes() != plain(name).tobytes()]

    for dim in sorted(space.free, key=lambda x: -space.sizes_of(feeds)[x]):
        size = space.sizes_of(feeds)[dim]
        # A fault that needs a size mostly needs one just past a power of two.
        smaller = {1, 2, 3, space.free[dim], *(2**x + 1 for x in range(2, size.bit_length()))}
        any(keeps(space.resized(feeds, {dim: x})) for x in sorted(smaller) if x < size)
    for name in changed():
        if len(changed()) > 1 or space.sizes_of(feeds) != space.sizes_of(space.example):
            keeps({**feeds, name: plain(name)})
    for name in (x for x in changed() if space.uses[x] != "mask"):
        while len(places := np.flatnonzero(feeds[name] != plain(name))) > 1:
            halves = (_with(feeds[name], x, plain(name)) for x in np.array_split(places, 2)[::-1])
            if not any(keeps({**feeds, name: x}) for x in halves):
                break
    return feeds


def _with(x: Value, places: Value, other: Value) -> Value:
    made = x.copy()
    made.flat[places] = other.flat[places]
    return made
