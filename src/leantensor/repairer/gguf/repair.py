"""From a GGUF file and its original to a mended file, and a fresh audit of it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leantensor.auditor.driver import run_audit
from leantensor.auditor.findings import Progress
from leantensor.entry.gguf import gguf_audit
from leantensor.formats.gguf.audit import GgufAudit
from leantensor.formats.gguf.costs import Sensitivities
from leantensor.formats.gguf.file import GgmlType
from leantensor.formats.gguf.inspection import Inspection
from leantensor.formats.gguf.weights import IMPORTANCE
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Program
from leantensor.program.plain_text import count_of
from leantensor.repairer import storage
from leantensor.repairer.budget import Budget, Reading
from leantensor.repairer.gguf.types import Quantiser
from leantensor.repairer.job import Job
from leantensor.repairer.measures import measures_of, trade_of
from leantensor.repairer.outcome import outcome
from leantensor.repairer.report.data import Log, Measures
from leantensor.repairer.report.repair_report import RepairReport
from leantensor.repairer.trials import Clock

_MOST_TOKENS, _CALIBRATED_TOKENS = 640, 128
_MOST_TRIALS = 6
_ROOM = 0.9  # The final audit also has the tokens that were held out, and they tend to cost more.
_CLOSE = 0.93  # A file that uses this share of the budget is as small as is worth seeking.
_ASSUMED = "The types, and the rounding within them, suit text like this. Other text may cost more."


def repair_gguf(job: Job, progress: Progress) -> RepairReport:
    given, clock, log = job.given, Clock(job.gate.time_limit), Log()
    if job.to or job.prefer != "size" or given.original is None:
        raise ValueError(
            "the repair of a GGUF file needs its original, and takes neither to nor prefer"
        )
    audit = gguf_audit(given, job.gate, False)
    with storage.staging(job.output) as staged:
        with ExitStack() as stack:
            audit.open(stack)
            tokens = max((x.tokens for x in audit.material.passages), key=len)[:_MOST_TOKENS]
            found, _ = audit.inspect(tokens, progress)
            mender = _GgufMender(
                audit, found, Budget(job.gate, True, "logits"), tokens, staged, clock, progress
            )
            before = mender.measure(audit.file.paths[0], audit.file.size)
            mender.write(mender.choose(before, log), log)
            after = mender.measure(staged, staged.stat().st_size)
        gate = replace(job.gate, time_limit=clock.left, start=time.monotonic())
        written = gguf_audit(replace(given, model=staged), gate, False, audit)
        written.repair_call = None
        report = run_audit(
            written, gate, progress=lambda what, *counts: progress(f"audit: {what}", *counts)
        )
        storage.publish(staged, job.output)
    held_out = "the last fifth of the tokens" if mender.seen < len(tokens) else None
    return outcome(job, job.gate, clock, log, report, before, after, None, held_out)


@dataclass
class _GgufMender:
    audit: GgufAudit
    found: Inspection
    budget: Budget
    tokens: Sequence[int]
    staged: Path
    clock: Clock
    progress: Progress

    def __post_init__(self) -> None:
        original, weights = self.found.original, self.found.weights
        self._right = original.outputs(self.tokens)
        self._is_search = self.budget.bound is not None and not self.audit.model.is_encoder
        self.seen = len(self.tokens) - len(self.tokens) // 5 * self._is_search
        self.progress("ranking the tensors", 0, 1)
        some = self.tokens[: min(self.seen, _CALIBRATED_TOKENS)]
        known = Sensitivities(weights, original, some) if self._is_search else None
        self._quantiser = Quantiser(weights, self.found.runnable(), self.audit.folder, known)

    def choose(self, before: Measures, log: Log) -> dict[str, GgmlType]:
        """Each trial corrects the estimates by one factor, and so comes nearer to the budget."""
        if not self._is_search:
            return {}
        self.progress("trying each type on each tensor", 0, 1)
        start, total, upgrades = self._quantiser.plan()
        expected = np.maximum(total - np.cumsum([0, *(x.gain for x in upgrades)]), 1e-12)
        bound = _ROOM * (self.budget.bound or 0.0)
        tried: dict[int, tuple[float, dict[str, GgmlType], int]] = {}
        limit = self.budget.gate.max_kl
        aim, low, high = total / 2 if limit is None else 0.85 * limit, -1, len(upgrades) + 1
        while high - low > 1 and len(tried) < _MOST_TRIALS * (1 + (high > len(upgrades))):
            count = int(np.clip(np.count_nonzero(expected > aim), low + 1, high - 1))
            types = start | {x.name: x.storage for x in upgrades[:count]}
            self.progress(f"trying {count_of(count, 'wider type')}", 0, 1)
            self.write(types, Log())
            seen, _, seconds = self._read(self.staged)
            tried[count] = seen.loss, types, (size := self.staged.stat().st_size)
            log.trade.append(
                trade_of(
                    f"the smallest types, and {count_of(count, 'step')} up", size, seen, seconds
                )
            )
            low, high = (low, count) if seen.loss <= bound else (count, high)
            if _CLOSE * bound <= seen.loss <= bound or self.clock.has_used(0.7):
                break
            aim = expected[count] * (0.97 * bound / seen.loss if seen.loss else 4)
        best = high if high in tried else max(tried)
        is_sound = not self.found.flaws and self._loss_as_given <= bound / _ROOM
        if is_sound and before.size <= tried[best][2]:
            return {}
        log.trade[list(tried).index(best)] = replace(
            log.trade[list(tried).index(best)], is_chosen=True
        )
        log.assumptions.append(_ASSUMED)
        return tried[best][1]

    def write(self, types: Mapping[str, GgmlType], log: Log) -> None:
        found, fresh = self.found, set(types)
        for flaw in found.flaws:
            known = [x for x in flaw.names if x in found.weights.partners]
            fresh.update(known)
            if known or flaw.changes:
                log.record("restored from the original", *(known or flaw.changes))
        for name, kind in types.items():
            log.record(f"quantised from the original as {kind.name}", name)
        tensors = [
            x._replace(storage=types.get(n, x.storage)) for n, x in found.weights.tensors.items()
        ]
        changes = found.changes | (
            {"general.file_type": None, f"{IMPORTANCE}dataset": "text"} if types else {}
        )
        self.staged.unlink(missing_ok=True)  # The worker may have the last one mapped.
        found.file.write(
            self.staged,
            changes,
            tensors,
            lambda x: self._quantiser.raw(x) if x.name in fresh else x.raw(),
        )

    def measure(self, path: Path, size: int) -> Measures:
        seen, unseen, seconds = self._read(path)
        self._loss_as_given = seen.loss
        return measures_of(size, seen, unseen, seconds)

    def _read(self, path: Path) -> tuple[Reading, Reading | None, float | None]:
        audit = self.audit
        model, name = audit.llama.open(path, [], is_encoder=audit.model.is_encoder), audit.output
        with suppress(BackendError):
            model.ask("stops")  # so that loading is not timed
            start, got = time.perf_counter(), model.run(self.tokens)
            seconds = time.perf_counter() - start
            parts = [x for x in (slice(self.seen), slice(self.seen, None)) if len(got[x])]
            seen, *unseen = (
                self.budget.read([({name: got[x]}, {name: self._right[x]})], Program())
                for x in parts
            )
            return seen, next(iter(unseen), None), seconds
        return Reading(), None, None
