"""What can go wrong with a model or a backend. Every message is one line."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable

_LONGEST_MESSAGE = 500
_MOST_NAMES_LISTED = 12


class ModelError(ValueError):
    """The model is unreadable or malformed."""


class LimitError(ValueError):
    """The model, or what is asked of it, is past a limit that `docs/limits.md` states."""


class BackendError(RuntimeError):
    """A backend could not load or run a graph."""


class BackendCrashError(BackendError):
    """The backend killed its process, or hung."""


class UnsupportedError(BackendError):
    """The backend lacks an operator, a type or attribute value for one, or the model's version."""


class MissingBackendError(ImportError):
    """The package behind a backend is not installed."""


def release_frames(error: BaseException) -> None:
    """Drop the frames below the handler, whose variables would keep a run's tensors alive."""
    if not isinstance(error, BackendError):  # It may be a bug of ours, so keep the line numbers.
        traceback.clear_frames(error.__traceback__)
        return
    # Clearing is not enough for a frame of a closure. The message names the node anyway.
    link: BaseException | None = error
    while link is not None:
        link.__traceback__ = None
        link = link.__cause__


def one_line(problem: BaseException | str) -> str:
    """Someone else's message, squeezed into one line of bounded length."""
    text = " ".join(str(problem).split()) or type(problem).__name__
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."


def list_names(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    hidden = len(quoted) - _MOST_NAMES_LISTED
    listed = ", ".join(quoted[:_MOST_NAMES_LISTED]) or "none"
    return f"{listed} and {hidden} more" if hidden > 0 else listed


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A parenthesis naming the closest known name, or nothing if none is close."""
    closest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" (did you mean {closest[0]!r}?)" if closest else ""
