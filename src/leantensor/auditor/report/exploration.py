"""What the search for inputs covered, in words, and the sets that it found, as files."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from leantensor.auditor.report.data import Culprit, Exploration, FailingSet, ReportData
from leantensor.auditor.report.evidence import FoundInputs
from leantensor.files.destinations import write_text
from leantensor.files.numpy_writer import write_npz
from leantensor.files.safetensors_writer import writing_safetensors
from leantensor.program.errors import list_names
from leantensor.program.plain_text import count_of

Report = TypeVar("Report", bound=ReportData)
Replay = Callable[[str, Path], str]  # words an audit with this file as that argument


def coverage(found: Exploration) -> Iterator[str]:
    skipped = f"; {found.skipped:,} skipped, which the model itself cannot take" * bool(
        found.skipped
    )
    yield count_of(len(found.sets), "more set") + " of inputs" + skipped
    for name, sizes in list(found.sizes.items())[:4]:
        yield f"{name} had {count_of(len(sizes), 'size')}, from {sizes[0]:,} to {sizes[-1]:,}"
    if total := len(found.reached) + len(found.unreached):
        missed = f", and not {list_names(found.unreached)}" if found.unreached else ""
        yield f"they reached {len(found.reached)} of its operators' {total} hard cases{missed}"


def origin(culprit: Culprit, report: ReportData) -> str:
    """Whether it took the search to show it."""
    own = "the generated inputs" if report.generated_inputs else "your own inputs"
    if culprit.found_on is None:
        return f"It shows on {own}." * (report.exploration is not None)
    if report.exploration and report.exploration.replaces_first:
        return f"The search found it, on {culprit.found_on}."
    own = "the sets that --deep chose" if report.deep_sets else own
    return f"The search found it, on {culprit.found_on}. It does not show on {own}."


def with_saved_inputs(report: Report, folder: str | os.PathLike[str], replay: Replay) -> Report:
    if not (report.exploration and report.exploration.failing):
        return report
    Path(folder).mkdir(parents=True, exist_ok=True)
    pairs = zip(report.exploration.failing, report._found_inputs, strict=True)
    failing = [x if x.file else _saved(x, found, Path(folder), replay) for x, found in pairs]
    saved = replace(report, exploration=replace(report.exploration, failing=failing))
    new = [x.found_on for x in report.culprits if not x.is_accepted] or [failing[0].label]
    command = next((x.replay for x in failing if x.label == new[0]), None)
    if None in new or report.ok:
        return saved
    if not command:
        return replace(
            saved, next_step="No file can replay these inputs. The same search finds them again."
        )
    text = "This replays the fault, and then says how to mend it. It has not been run."
    return replace(saved, next_step=text, command=command)


def _saved(known: FailingSet, found: FoundInputs, folder: Path, replay: Replay) -> FailingSet:
    content = found.content
    if isinstance(content, str):
        write_text(path := _free_name(folder, ".txt"), content)
    elif not all(isinstance(x, np.ndarray) for x in content.values()):
        return known  # No file of inputs holds a sequence.
    elif any(x.dtype.isbuiltin == 2 for x in content.values()):  # such as bfloat16
        with writing_safetensors(path := _free_name(folder, ".safetensors")) as writer:
            for name, x in content.items():
                writer.add(name, x)
    else:
        write_npz(path := _free_name(folder, ".npz"), content)
    return replace(
        known, file=os.fspath(path), replay=found.argument and replay(found.argument, path)
    )


def _free_name(folder: Path, suffix: str) -> Path:
    paths = (folder / f"failing-inputs-{at}{suffix}" for at in itertools.count(1))
    return next(x for x in paths if not os.path.lexists(x))
