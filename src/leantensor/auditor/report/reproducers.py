"""Write each culprit as a folder that shows its fault without leantensor."""

import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leantensor.auditor.numerics.deviation import distance, is_float, roundoff, tensor_pairs
from leantensor.auditor.report.data import ReportData
from leantensor.auditor.report.evidence import Evidence
from leantensor.program.errors import ModelError

_LOOSEST_TOLERANCE = 1e-3
_NARROW_ROUNDINGS = 16


class Written(NamedTuple):
    folders: list[Path]
    skipped: list[str]  # why a culprit has no folder


def check_folder(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after the audit. Nothing is created."""
    target = Path(path)
    nearest = next(x for x in (target, *target.absolute().parents) if os.path.lexists(x))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write into {str(target)!r}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write into {str(target)!r}: permission denied")


def write_reproducers(report: ReportData, path: str | os.PathLike[str]) -> Written:
    """One new folder for each culprit. What is already in `path` stays as it is."""
    written = Written([], [])
    for rank, (culprit, evidence) in enumerate(
        zip(report.culprits, report._evidence, strict=True), start=1
    ):
        if evidence is None:
            written.skipped.append(f"culprit {rank}: its values were not kept")
            continue
        name = re.sub(r"[^A-Za-z0-9_]+", "-", culprit.nodes[0])[-48:].strip("-") or "node"
        try:
            files = evidence.files(culprit, report)
            written.folders.append(_publish(Path(path), f"{rank:02}-{culprit.kind}-{name}", files))
        except ModelError as error:
            written.skipped.append(f"culprit {rank}: {error}")
    return written


def _publish(parent: Path, name: str, files: Iterator[tuple[str, bytes]]) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    staged = parent / f".leantensor-{secrets.token_hex(6)}.part"
    try:
        staged.mkdir()
        for file_name, content in files:
            (staged / file_name).write_bytes(content)
        candidates = (parent / (name if n == 1 else f"{name}.{n}") for n in count(1))
        return staged.rename(next(x for x in candidates if not os.path.lexists(x)))
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def tolerance_for(evidence: Evidence) -> float:
    """Above rounding, but below the error that was seen, in the script's own measure."""
    loosest, seen = _LOOSEST_TOLERANCE, 0.0
    for name, value in evidence.expected.items():
        for got, expected in tensor_pairs((evidence.got or {}).get(name), value):
            if not is_float(expected) or not expected.size:
                continue
            loosest = max(loosest, min(_NARROW_ROUNDINGS * roundoff(expected.dtype), 0.25))
            if not is_float(got) or got.shape != expected.shape:
                seen = math.inf
                continue
            with np.errstate(all="ignore"):
                size = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
                shares = distance(got, expected) / (size + size.mean())
            seen = max(seen, float(np.max(shares, initial=0, where=~np.isnan(shares))))
    return min(loosest, seen / 2) if seen else loosest
