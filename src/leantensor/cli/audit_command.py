"""`leantensor audit`: choose the kind of audit, run it, and write what it found."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import typer

from leantensor.auditor.checks.backend import Effort
from leantensor.auditor.driver import Audit, run_audit
from leantensor.auditor.gate import Gate
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.exploration import Replay, with_saved_inputs
from leantensor.auditor.report.for_ci import to_junit, to_markdown
from leantensor.auditor.report.reproducers import check_folder, write_reproducers
from leantensor.auditor.report.screen import lines_of
from leantensor.backends.registry import PHONE_FILES
from leantensor.backends.shell import command_line
from leantensor.backends.specs import name_in
from leantensor.cli.module_builder import ModuleSource, names_function
from leantensor.cli.options import INTERRUPTED, TERMINATED
from leantensor.cli.terminal import progress_bar, say
from leantensor.files.destinations import check_destinations, is_stream, write_text
from leantensor.files.input_paths import files_of_inputs
from leantensor.files.termination import (
    TerminationError,
    interrupted_by_termination,
    unwinding_on_termination,
)
from leantensor.language.request import Request
from leantensor.program.plain_text import count_of

_WRITERS: dict[str, Callable[[AuditReport], str]] = {
    "--json": AuditReport.to_json,
    "--html": AuditReport.to_html,
    "--junit": to_junit,
    "--markdown": to_markdown,
}


@dataclass
class AuditJob:
    model: Path | None
    module: str | None
    original: str | None
    inputs: list[Path] | None
    expected: list[Path] | None
    backend: str | None
    reference: str
    shapes: Mapping[str, Sequence[int]]
    seed: int
    request: Request
    scheduler: str | None = None

    def __post_init__(self) -> None:
        given = {"--module": self.module, "--original": self.original}
        is_for_phones = bool(self.backend) and name_in(self.backend or "") in PHONE_FILES.values()
        self.is_port = is_port = self.model is None and not (self.module and is_for_phones)
        self.builders = {
            option: ModuleSource.parse(option, text)
            for option, text in given.items()
            if text is not None and (is_port or option == "--module" or names_function(text))
        }
        if is_port and len(self.builders) < 2:
            raise ValueError("give MODEL, or both --module FILE.py:F and --original FILE.py:G")
        refused: dict[str, object] = (
            {
                "--shape": self.shapes,
                "a prompt, text, image or audio": self.request,
                "--scheduler": self.scheduler,
            }
            if self.builders
            else {}
        )
        if is_port:
            refused |= {"--backend": self.backend, "--reference": self.reference != "exact"}
        elif self.module:
            refused["--original"] = self.original
        for option in (x for x, value in refused.items() if value):
            beside = "a port" if is_port else next(iter(self.builders))
            raise ValueError(f"{option} cannot be given with {beside}")

    def check_destinations(
        self, files: Mapping[str, Path | None], reproducers: Path | None, accept: Path | None
    ) -> None:
        original = (
            Path(self.original) if self.original and "--original" not in self.builders else None
        )
        sources = {
            "MODEL": lambda: _files_of(self.model),
            "--original": lambda: _files_of(original),
            "--inputs": lambda: files_of_inputs(self.inputs or ()),
            "--expected": lambda: files_of_inputs(self.expected or (), "output"),
            "--text, --image or --audio": self.request.files,
            "--accept": lambda: filter(None, [accept]),
        }
        scripts = {option: [x.file].copy for option, x in self.builders.items()}
        check_destinations(files, {**sources, **scripts})
        if reproducers:
            check_folder(reproducers)
            for file in filter(None, files.values()):
                if reproducers.resolve().is_relative_to(file.resolve()):
                    raise ValueError(f"cannot write {str(file)!r}: --reproducers makes it a folder")

    def run(self, gate: Gate, files: Mapping[str, Path | None]) -> tuple[AuditReport, int]:
        """With the exit status for the signal that cut it short, if one did."""
        with progress_bar(logs=True) as progress, ExitStack() as scripts:
            for builder in self.builders.values():
                scripts.enter_context(builder.running())
            try:
                with interrupted_by_termination():
                    audit = self._audit(gate)
                    audit.effort = Effort(with_drift=bool(files["--json"] or files["--html"]))
                    return run_audit(audit, gate, self.expected, progress), 0
            except KeyboardInterrupt as interrupt:
                status = TERMINATED if isinstance(interrupt, TerminationError) else INTERRUPTED
                if not hasattr(interrupt, "report"):
                    raise typer.Exit(status) from None
                return interrupt.report, status

    def replay(self, argument: str, file: Path) -> str:
        """The same audit, on one file that the search has made."""
        given = {"module": self.module, "original": self.original, "backend": self.backend}
        given["reference"] = None if self.reference == "exact" else self.reference
        given["processor"] = str(self.request.processor or "") if argument == "text" else None
        flags = (
            x for n, value in {**given, argument: file}.items() if value for x in (f"--{n}", value)
        )
        return command_line(["leantensor", "audit", *map(str, filter(None, [self.model, *flags]))])

    def _audit(self, gate: Gate) -> Audit:
        if self.model and not self.builders:
            from leantensor.entry.given import Given

            settings = self.reference, self.shapes, self.seed, self.request, self.scheduler
            given = Given(self.model, self.inputs, self.backend, self.original, *settings)
            return given.audit(gate, self.expected)
        if gate.max_kl is not None:
            raise ValueError("--max-kl needs a language model, with --prompt or --text")
        modules, examples = zip(*(x.build() for x in self.builders.values()), strict=True)
        if (arguments := next(filter(None, examples), None)) is None:
            function = next(iter(self.builders.values())).function
            raise TypeError(f"{function}() returned only a module; it must return (module, args)")
        if not self.is_port:
            from leantensor.torch.audits.exported.audit import ExportAudit
            from leantensor.torch.audits.phones.choice import phone_audit

            parts = modules[0], arguments, self.inputs, self.model, self.backend
            return phone_audit(*parts, {}) or ExportAudit(*parts, self.reference)
        from leantensor.torch.audits.ported.audit import PortAudit

        return PortAudit(modules[0], modules[1], arguments, self.inputs)


def write_and_show(
    report: AuditReport, files: Mapping[str, Path | None], reproducers: Path | None, replay: Replay
) -> None:
    places = (x.parent for x in files.values() if x and not is_stream(x))
    try:  # Files come first, and a failure to write them does not lose the result either.
        report = with_saved_inputs(report, next(places, reproducers or Path()), replay)
        for option, path in files.items():
            if path:
                write_text(path, _WRITERS[option](report))
        with unwinding_on_termination():
            written = write_reproducers(report, reproducers) if reproducers else None
    finally:
        for line in lines_of(report):
            say(*line)
    if written:
        say(f"Wrote {count_of(len(written.folders), 'reproducer')} to {reproducers}")
        for reason in written.skipped:
            say((f"No reproducer for {reason}", "yellow"))


def _files_of(model: Path | None) -> Iterable[Path]:
    if model is None:
        return ()
    from leantensor.formats.onnx.folders import all_files_of  # a port needs no onnx

    return all_files_of(model)
