"""When a faster kernel is worth compiling: once the slower way has been taken often enough.

Compiling takes about a second, which a call that is made once never wins back. Both ways must give
the same bits. Only calls are counted, never time, so a program takes the same path in every run.
"""

from collections import Counter
from collections.abc import Hashable

CALLS = 16
_MOST_KINDS = 4096
_calls: Counter[Hashable] = Counter()


def is_due(kind: Hashable, weight: float = 1) -> bool:
    """Whether calls of this kind have been made often enough. This one counts as `weight` calls."""
    if _calls[kind] >= CALLS:
        return True
    if len(_calls) >= _MOST_KINDS:
        _calls.clear()
    _calls[kind] += weight  # type: ignore[assignment]
    return False
