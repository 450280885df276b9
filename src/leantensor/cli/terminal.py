"""Terminal output in which users' text stays text."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

Piece = str | tuple[str, str]  # text, or text with its style


def printable(text: str) -> str:
    """Escape what a terminal would obey: control sequences, line breaks, direction marks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*pieces: Piece, error: bool = False) -> None:
    """Print one line. Nothing in it is read as markup, and nothing is wrapped."""
    console = Console(stderr=error, highlight=False, soft_wrap=True)
    line = Text()
    for piece in pieces:
        text, style = (piece, "") if isinstance(piece, str) else piece
        encodable = printable(text).encode(console.encoding, "backslashreplace")
        line.append(encodable.decode(console.encoding), style)
    console.print(line)


def shorten(text: str, width: int) -> str:
    """Drop the middle: names differ most at their ends."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else str(value)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A function of (activity, done, total), which draws only on a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda *_: None
        return
    from rich.progress import Progress

    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("loading", total=None)
        yield lambda activity, done, total: bar.update(
            task, description=activity, completed=done, total=total
        )
