"""Terminal output in which users' text stays text."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.text import Text

from leantensor.program.plain_text import Piece, printable

Progress = Callable[[str, int, int], None]

_FIRST_LOG_SECONDS, _LOG_SECONDS = 5.0, 10.0


def say(*pieces: Piece, error: bool = False) -> None:
    """Print one line. Nothing in it is read as markup, and nothing is wrapped."""
    console = Console(stderr=error, highlight=False, soft_wrap=True)
    line = Text()
    for piece in pieces:
        text, style = (piece, "") if isinstance(piece, str) else piece
        encodable = printable(text).encode(console.encoding, "backslashreplace")
        line.append(encodable.decode(console.encoding), style)
    console.print(line)


def number(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else str(value)


@contextmanager
def progress_bar(*, logs: bool = False) -> Iterator[Progress]:
    """A function of (activity, done, total). It draws on a terminal, and elsewhere it `logs`."""
    console = Console(stderr=True)
    if not (console.is_terminal and console.is_interactive):
        with _progress_log() if logs else nullcontext(lambda *_: None) as log:
            yield log
        return
    from rich import progress

    with progress.Progress(console=console, transient=True) as bar:
        task = bar.add_task("loading", total=None)
        yield lambda activity, done, total: bar.update(
            task, description=activity, completed=done, total=total
        )


@contextmanager
def _progress_log() -> Iterator[Progress]:
    """A thread writes the lines, so they keep coming during one long step."""
    start, ended = time.monotonic(), threading.Event()
    latest = ""

    def write() -> None:
        pause = _FIRST_LOG_SECONDS
        while not ended.wait(pause):
            say(f"[{time.monotonic() - start:.0f} s] {latest}", error=True)
            pause = _LOG_SECONDS

    writer = threading.Thread(target=write, daemon=True)

    def note(activity: str, done: int, total: int) -> None:
        nonlocal latest
        latest = activity + f": {done:,} of {total:,}" * (total > 1)
        if writer.ident is None:  # not before the input is accepted, so that trouble is one line
            writer.start()

    try:
        yield note
    finally:
        ended.set()
        if writer.is_alive():
            writer.join()
