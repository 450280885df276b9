"""Say which file went wrong, and notice one that changes while it is read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name in front of any trouble with it."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


class Watch:
    """Files that are being read. Leaving the context is an error if one of them has changed.

    That error replaces any other, since a file that is half rewritten looks damaged.
    """

    def __init__(self) -> None:
        self.stamps: dict[Path, tuple[int, ...] | None] = {}

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self.stamps:
                self.stamps[path] = _stamp(path)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            for path, stamp in self.stamps.items():
                if _stamp(path) != stamp:
                    raise ValueError(
                        f"{path}: changed while it was being read; "
                        "try again once it is completely written"
                    ) from error


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
