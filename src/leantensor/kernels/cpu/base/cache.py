"""Compiled kernels on disk, one checksummed object file each.

Numba's own cache misses edits to a helper in another file, and needs Numba imported to load.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

import llvmlite

from leantensor.kernels.cpu.base.host import host

_DIGEST_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    if chosen := os.environ.get("LEANTENSOR_CACHE_DIR"):
        return Path(chosen)
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(parent or Path.home() / ".cache") / "leantensor"


@cache
def _fingerprint(defining_file: str) -> bytes:
    """Covers all that a kernel's code depends on, besides its signature."""
    digest = hashlib.sha256(repr((host(), llvmlite.__version__)).encode())
    for source in [*sorted(Path(__file__).parents[2].rglob("*.py")), Path(defining_file)]:
        digest.update(source.read_bytes())
    return digest.digest()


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
