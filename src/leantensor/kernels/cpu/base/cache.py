"""Compiled kernels on disk, one checksummed object file each.

Numba's own cache misses edits to a helper in another file, and needs Numba imported to load.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite

from leantensor.kernels.cpu.base.host import host

_DIGEST_BYTES = hashlib.sha256().digest_size
_IMPORT = re.compile(r"from leantensor\.kernels([\w.]*) import (\([^)]*|.*)")


def _folder() -> Path:
    if chosen := os.environ.get("LEANTENSOR_CACHE_DIR"):
        return Path(chosen)
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(parent or Path.home() / ".cache") / "leantensor"


@cache
def _fingerprint(defining_file: str) -> bytes:
    """Covers all that a kernel's code depends on, besides its signature."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__)).encode())
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(defining_file)]
    for source in sources:  # it grows by the kernel modules that each one imports
        digest.update(text := source.read_bytes())
        sources += [x for x in dict.fromkeys(_imported_files(text.decode())) if x not in sources]
    return digest.digest()


def _imported_files(source: str) -> Iterator[Path]:
    for module, names in _IMPORT.findall(source):
        place = Path(__file__).parents[2].joinpath(*module.split("."))
        files = [place / f"{name}.py" for name in re.findall(r"\w+", names)]
        yield from filter(Path.is_file, files if place.is_dir() else [place.with_suffix(".py")])


def path_for(defining_file: str, name: str, signature: str) -> Path | None:
    """Where this kernel belongs; None without a home folder or readable sources."""
    try:
        key = hashlib.sha256(_fingerprint(defining_file) + signature.encode()).hexdigest()
        return _folder() / f"{name}-{key[:32]}.kernel"
    except (OSError, RuntimeError):
        return None


def read(path: Path) -> bytes | None:
    """The machine code, or None if the file is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def write(path: Path, code: bytes) -> None:
    """Keep the code if the folder allows it. Other processes never see half a file."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(hashlib.sha256(code).digest() + code)
            staged.replace(path)
