"""Pair the entries of two checkpoints, and judge each pair."""

import filecmp
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from leantensor.comparison.checkpoints.names import (
    Selection,
    select_entries,
    suggest_prefixes,
    without_lone_files,
)
from leantensor.comparison.checkpoints.report import Description, DiffReport, Finding, Status
from leantensor.comparison.checkpoints.values import (
    Blocks,
    family_of,
    summarise_by_default,
    summarise_stored,
)
from leantensor.comparison.tolerances import check_tolerances
from leantensor.files.checkpoint import open_checkpoint
from leantensor.files.entries import ArrayEntry, Entry, LoadedEntry, PlainEntry, UnreadableEntry
from leantensor.kernels.summary import Rule

Progress = Callable[[str, int, int], None]


def diff_checkpoints(
    path_a: Path,
    path_b: Path,
    selection: Selection,
    rtol: float | None,
    atol: float | None,
    progress: Progress,
    check_sources: Callable[[Iterable[Path], Iterable[Path]], None],
) -> DiffReport:
    """`check_sources` is called once the files are known, before any values are read."""
    if (rtol is None) != (atol is None):
        raise ValueError("give both --rtol and --atol, or neither")
    check_tolerances(rtol, atol)
    given = None if rtol is None or atol is None else Rule(rtol, atol, equal_nan=True)
    with open_checkpoint(path_a) as a, open_checkpoint(path_b) as b:
        check_sources(a.files, b.files)
        a, b = without_lone_files(a, b), without_lone_files(b, a)
        in_a, in_b = select_entries(a, b, selection)
        total = sum(_shared_size(entry, in_b.get(name)) for name, entry in in_a.items())
        judge = _Judge((Blocks(path_a), Blocks(path_b)), given, progress, total)
        of_a, of_b = _describe_all(in_a), _describe_all(in_b)
        findings = [
            judge.compare(name, entry, in_b[name], of_a[name], of_b[name])
            if name in in_b
            else Finding(name, "only_a", of_a[name], None)
            for name, entry in in_a.items()
        ]
    only_a, only_b = [x for x in in_a if x not in in_b], [x for x in in_b if x not in in_a]
    findings += [Finding(name, "only_b", None, of_b[name]) for name in only_b]
    return DiffReport(a, b, findings, suggest_prefixes(only_a, only_b))


class _Judge:
    def __init__(
        self,
        sides: tuple[Blocks, Blocks],
        given: Rule | None,
        progress: Progress,
        total: int,
    ) -> None:
        self._sides, self._given = sides, given
        self._progress, self._done, self._total = progress, 0, total

    def compare(
        self, name: str, a: Entry, b: Entry, of_a: Description, of_b: Description
    ) -> Finding:
        found = partial(Finding, name, a=of_a, b=of_b)
        if _are_same_file(a, b):
            return found("same")
        if isinstance(a, UnreadableEntry):
            return found("not_compared", reason=f"A holds {a.reason}")
        if isinstance(b, UnreadableEntry):
            return found("not_compared", reason=f"B holds {b.reason}")
        if isinstance(a, PlainEntry) and isinstance(b, PlainEntry):
            return found("same" if _plainly_equal(a.value, b.value) else "values")

        x, y = _as_array_entry(a), _as_array_entry(b)
        if x is None or y is None or x.shape != y.shape:
            return found("shape")
        if family_of(x.dtype) != family_of(y.dtype):
            return found("dtype", reason="their values cannot be compared")
        rule: Rule | None
        if family_of(x.dtype) == "number" and self._given is None:
            summary, rule = summarise_by_default(self._sides, x, y, self._advance)
        else:
            rule = self._given if family_of(x.dtype) == "number" else None
            summary = summarise_stored(self._sides, x, y, rule, self._advance)
        # A Python number has no dtype of its own to differ in.
        retyped = of_a.dtype and of_b.dtype and of_a.dtype != of_b.dtype
        status: Status = "values" if summary.mismatched else "dtype" if retyped else "same"
        return found(status, summary=summary, rule=rule)

    def _advance(self, elements: int) -> None:
        self._done += elements
        self._progress("comparing", self._done, self._total)


def _are_same_file(a: Entry, b: Entry) -> bool:
    """A file that cannot be read, such as `training_args.bin`, may still be equal byte for byte."""
    if not (
        isinstance(a, UnreadableEntry) and isinstance(b, UnreadableEntry) and a.file and b.file
    ):
        return False
    filecmp.clear_cache()
    try:
        return filecmp.cmp(a.file, b.file, shallow=False)
    except OSError:
        return False


def _shared_size(a: Entry, b: Entry | None) -> int:
    if isinstance(a, ArrayEntry) and isinstance(b, ArrayEntry) and a.shape == b.shape:
        return math.prod(a.shape)
    return 0


def _plainly_equal(a: object, b: object) -> bool:
    """Exactly, since no tolerance suits both a loss and an epsilon of 1e-8. NaN equals NaN."""
    return a == b or (a != a and b != b)


def _as_array_entry(entry: ArrayEntry | PlainEntry) -> ArrayEntry | None:
    """A step count may be a number in one file and a 0-d tensor in the other."""
    if not isinstance(entry, PlainEntry):
        return entry
    if not isinstance(entry.value, int | float | complex | str | bytes):
        return None
    array = np.array(entry.value)
    return None if array.dtype.hasobject else LoadedEntry(entry.name, array.dtype, (), array.view)


def _describe_all(entries: dict[str, Entry]) -> dict[str, Description]:
    return {name: _describe(x, position) for position, (name, x) in enumerate(entries.items())}


def _describe(entry: Entry, position: int) -> Description:
    if isinstance(entry, UnreadableEntry):
        return Description(entry.name, position)
    if isinstance(entry, PlainEntry):
        return Description(entry.name, position, value=repr(entry.value))
    # Neither byte order nor a string's width counts as a difference.
    dtype = "string" if family_of(entry.dtype) == "string" else entry.dtype.name
    return Description(entry.name, position, entry.storage or dtype, entry.shape)
