"""Shrink a set that fails."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def minimise(items: Sequence[Item], fails: Callable[[Sequence[Item]], object]) -> Sequence[Item]:
    """A part of `items`, which fail, that stops failing if any one item is dropped.

    Ever shorter runs are dropped, the later ones first. The empty set is never tried.
    """
    length = len(items) // 2
    while length:
        size_before = len(items)
        for stop in range(len(items), 0, -length):
            rest = [*items[: max(0, stop - length)], *items[stop:]]
            if rest and fails(rest):
                items = rest
        if length > 1 or len(items) == size_before:
            length = min(length // 2, max(1, len(items) // 2))
    return items
