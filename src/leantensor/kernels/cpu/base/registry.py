"""Marks the functions that kernels may call. Numba learns of them only if something compiles."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

pending_primitives: list[Callable[..., Any]] = []
pending_helpers: list[Callable[..., Any]] = []


def primitive(function: Function) -> Function:
    """Run `function` at compile time, on `Vector`s and `Pointer`s that stand for runtime values."""
    pending_primitives.append(function)
    return function


def inline(function: Function) -> Function:
    """Have Numba compile `function` into its callers."""
    pending_helpers.append(function)
    return function
