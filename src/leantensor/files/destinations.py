"""Write files that appear whole or not at all, and never over something that is being read."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from leantensor.files.termination import unwinding_on_termination


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after the work whose result was to go there."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {str(target)!r}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(target)!r}: its folder does not exist")
    needed = [target] if target.exists() else []
    needed += [] if is_stream(target) else [target.resolve().parent]
    if not all(os.access(x, os.W_OK) for x in needed):
        raise PermissionError(f"cannot write {str(target)!r}: permission denied")


def check_destinations(
    written: Mapping[str, Path | None], read: Mapping[str, Callable[[], Iterable[Path]]]
) -> None:
    """Both go by the argument's name. What is read is listed only if a destination exists."""
    options: dict[object, str] = {}
    targets = {option: path for option, path in written.items() if path}
    for option, path in targets.items():
        check_writable(path)
        if not is_stream(path) and (other := options.setdefault(_identity(path), option)) != option:
            raise ValueError(f"cannot write {str(path)!r}: {option} would overwrite {other}")
    if any(path.is_file() for path in targets.values()):
        for role, list_files in read.items():
            for option in filter(None, (options.get(_identity(x)) for x in list_files())):
                raise ValueError(
                    f"cannot write {str(targets[option])!r}: "
                    f"{option} would overwrite a file that is read as {role}"
                )


def _identity(path: Path) -> object:
    """The same through links, and on a file system that ignores case."""
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return status.st_dev, status.st_ino


def is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe, or a device such as /dev/stdout."""
    return _descriptor_of(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def _descriptor_of(path: str | os.PathLike[str]) -> int | None:
    """After `>> log`, /dev/stdout is a link to a file that must be neither replaced nor emptied."""
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(os.path.abspath(path))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once the block has ended well."""
    check_writable(path)
    if is_stream(path):
        descriptor = _descriptor_of(path)
        # A reader that has seen enough, as `head` does, is no failure.
        with (
            suppress(BrokenPipeError),
            open(descriptor or path, "wb", closefd=not descriptor) as stream,
        ):
            yield stream
        return
    target = Path(path).resolve()
    nameless = _open_nameless(target.parent)
    if nameless is None:
        with _staging(target) as staged, staged.open("x+b") as stream:
            yield stream
        return
    with nameless:
        yield nameless
        nameless.flush()
        with _staging(target) as staged:
            _give_name(nameless, staged)


def _give_name(nameless: BinaryIO, path: Path) -> None:
    try:
        # With a descriptor given, Python calls linkat, which can follow this link.
        os.link(f"/proc/self/fd/{nameless.fileno()}", path, src_dir_fd=nameless.fileno())
    except OSError:  # Some sandboxes forbid it.
        nameless.seek(0)
        with path.open("xb") as copy:
            shutil.copyfileobj(nameless, copy)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes with the process, even after SIGKILL. Linux has them on most disks."""
    if not (hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")):
        return None
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    except OSError:
        return None


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    staged = target.with_name(f".leantensor-{secrets.token_hex(6)}.part")
    with unwinding_on_termination():
        try:
            yield staged
            put_in_place(staged, target)
        finally:
            staged.unlink(missing_ok=True)


def put_in_place(staged: Path, target: Path, like: Path | None = None) -> None:
    """A private file stays private. A new one takes the permissions of `like`, if that exists."""
    with suppress(OSError):
        shutil.copymode(target if target.exists() else like or target, staged)
    staged.replace(target)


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
