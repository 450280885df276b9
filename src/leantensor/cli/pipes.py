"""Standard output that outlives its reader, so that `| head` changes no exit status."""

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

_CLOSED = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _CLOSED:
                raise
            return len(data)


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    with ExitStack() as stack:
        for stream, original, redirect in (
            (sys.stdout, sys.__stdout__, redirect_stdout),
            (sys.stderr, sys.__stderr__, redirect_stderr),
        ):
            if stream is original and stream is not None and not stream.isatty():
                stream.flush()
                raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
                text = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
                stack.enter_context(redirect(text))
        yield
