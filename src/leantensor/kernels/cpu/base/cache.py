"""Compiled kernels on disk, one checksummed object file each.

Numba's own cache misses edits to a helper in another file, and needs Numba imported to load.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite

from leantensor.kernels.cpu.base.host import host

_DIGEST_BYTES = hashlib.sha256().digest_size
_IMPORT = re.compile(r"from leantensor([\w.]*) import (\([^)]*|.*)")
_DAY = 24 * 60 * 60
_DAYS_KEPT_UNUSED = 30


def folder() -> Path:
    if chosen := os.environ.get("LEANTENSOR_CACHE_DIR"):
        return Path(chosen)
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(parent or Path.home() / ".cache") / "leantensor"


@cache
def _fingerprint(defining_file: str) -> bytes:
    """Covers all that a kernel's code depends on, besides its signature."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__)).encode() + _numba_version())
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(defining_file)]
    for source in sources:  # it grows by the modules of ours that each one imports
        digest.update(text := source.read_bytes())
        sources += [x for x in dict.fromkeys(_imported_files(text.decode())) if x not in sources]
    return digest.digest()


def _numba_version() -> bytes:
    """The file that states it, since importing Numba takes longer than loading every kernel."""
    spec = importlib.util.find_spec("numba")
    return Path(spec.origin).with_name("_version.py").read_bytes() if spec and spec.origin else b""


def _imported_files(source: str) -> Iterator[Path]:
    for module, names in _IMPORT.findall(source):
        place = Path(__file__).parents[3].joinpath(*module.split("."))
        files = [place / f"{name}.py" for name in re.findall(r"\w+", names)]
        yield from filter(Path.is_file, [place.with_suffix(".py"), place / "__init__.py", *files])


def path_for(defining_file: str, name: str, signature: str) -> Path | None:
    """Where this kernel belongs; None without a home folder or readable sources."""
    try:
        key = hashlib.sha256(_fingerprint(defining_file) + signature.encode()).hexdigest()
        return folder() / f"{name}-{key[:32]}.kernel"
    except (OSError, RuntimeError):
        return None


def read(path: Path) -> bytes | None:
    """The machine code, or None if the file is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if _days_unused(path) > 1:
            os.utime(path)
    checksum, code = content[_DIGEST_BYTES : 2 * _DIGEST_BYTES], content[2 * _DIGEST_BYTES :]
    return code if hashlib.sha256(code).digest() == checksum else None


def write(path: Path, code: bytes, defining_file: str, signature: str) -> None:
    """Keep the code if the folder allows it. Other processes never see half a file."""
    # Equal for all that this install has ever compiled for this kernel, whatever its sources were.
    origin = hashlib.sha256(repr((sys.prefix, host(), defining_file, signature)).encode()).digest()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(origin + hashlib.sha256(code).digest() + code)
            staged.replace(path)
        _remove_old(path, origin)


def _remove_old(new: Path, origin: bytes) -> None:
    """What `new` replaces, and what nobody uses. Other installs may share the folder."""
    for path in new.parent.glob("*.kernel"):
        with contextlib.suppress(OSError):
            is_sibling = path != new and _kernel_name(path) == _kernel_name(new)
            if _days_unused(path) > _DAYS_KEPT_UNUSED or (is_sibling and _origin(path) == origin):
                path.unlink()


def _kernel_name(path: Path) -> str:
    return path.name.rpartition("-")[0]


def _origin(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_DIGEST_BYTES)


def _days_unused(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / _DAY
