"""A limit on the iterations of Loop nodes, so that an endless one is refused."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from leantensor.program.errors import LimitError

_VARIABLE = "LEANTENSOR_MOST_ITERATIONS"
_MOST = 200_000  # a few seconds' worth


class IterationLimit:
    """Shared by a loop and all loops inside it."""

    def __init__(self) -> None:
        text = os.environ.get(_VARIABLE) or str(_MOST)
        if not (text.isdecimal() and int(text) > 0):
            raise LimitError(f"{_VARIABLE} must be a positive whole number, not {text!r}")
        self._most = self._left = int(text)

    def spend(self, node: str, certain_to_follow: float) -> None:
        self._left -= 1
        if self._left < certain_to_follow:
            raise LimitError(
                f"the Loop {node!r} takes more than {self._most:,} iterations; "
                f"if it does end, raise {_VARIABLE}"
            )


ITERATION_LIMIT: ContextVar[IterationLimit | None] = ContextVar("iterations", default=None)


@contextmanager
def limiting_iterations() -> Iterator[None]:
    token = ITERATION_LIMIT.set(ITERATION_LIMIT.get() or IterationLimit())
    try:
        yield
    finally:
        ITERATION_LIMIT.reset(token)
