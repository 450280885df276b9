"""Write files that appear whole or not at all."""

import json
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after the work whose result was to go there."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {str(target)!r}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(target)!r}: its folder does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"cannot write {str(target)!r}: permission denied")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once the block has ended well."""
    check_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe, or /dev/stdout
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    staged = target.with_name(f".leantensor-{secrets.token_hex(6)}.part")
    try:
        with staged.open("x+b") as stream:
            yield stream
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def to_strict_json(data: Any) -> str:
    """JSON has no infinity or NaN, so they become the strings "inf", "-inf" and "nan"."""
    return json.dumps(_strict(data), indent=1, allow_nan=False) + "\n"


def _strict(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
